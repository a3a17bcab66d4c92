//! The handle that programs call.

mod calls;
mod group;
mod lane;
mod memory;
mod own;
mod pending;
mod run;
mod sequence;
mod start;

use std::fmt;
use std::panic::Location;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

pub use group::Group;
use lane::Lane;
use own::OwnQueue;
use parking_lot::Mutex;
pub use pending::Pending;
pub use start::Start;

use crate::settings::DEFAULT_TIMEOUT;
use crate::wait::{block_on, may_block};
use crate::wrapper::Wrapped;
use crate::{Communicator, Device, Error, Event, Identity, Op, Result, Signature, Wrapper, derive};

/// What all handles of one rank to one communicator share.
struct Shared {
    identity: Identity,
    /// The backend, without wrappers.
    base: Arc<dyn Communicator>,
    device: Option<Arc<dyn Device>>,
    observed: bool,
    own: Mutex<OwnQueue>,
    /// What every call returns from now on.
    ended: OnceLock<Error>,
    closed: AtomicBool,
    shrunk: AtomicBool,
    /// In nanoseconds; `u64::MAX` for none.
    timeout: AtomicU64,
    refused: AtomicU32,
    splits: AtomicU64,
    /// Whether calls are only checked and shown to the backend.
    rehearses: AtomicBool,
}

impl Drop for Shared {
    fn drop(&mut self) {
        if let (None, Err(leak)) = (self.ended.get(), self.own.get_mut().drain(&self.identity)) {
            self.base.observe(Event::Leaked(&leak));
        }
    }
}

/// One rank's handle to a communicator. Clones are cheap, and are the same communicator.
///
/// A rank's calls run one at a time, in the order in which they were made, across all its communicators
/// and threads. A call on host memory is complete when it returns. A call on device memory is ordered on
/// the communicator's stream, and its result counts once [`synchronize`](Self::synchronize) has succeeded.
///
/// # Errors
/// Every call fails before anything moves if its arguments are wrong: a root or peer out of range, buffers
/// of the wrong length, `Avg` on integers. It fails with a report if ranks disagree, if it can never
/// complete, if a rank that it needs has failed, or at the time-out; the communicator then fails fast.
#[derive(Clone)]
pub struct Comm {
    shared: Arc<Shared>,
    backend: Arc<dyn Communicator>,
    lane: Arc<Lane>,
    label: Option<Arc<str>>,
    direct: bool,
    /// The line that stands for all calls of a sequence.
    site: Option<&'static Location<'static>>,
}

impl Comm {
    /// The handle to one rank's end of a backend.
    pub fn new(backend: impl Communicator) -> Comm {
        let lane = Lane::new(backend.is_blocking());
        Comm::on_lane(Arc::new(backend), lane, DEFAULT_TIMEOUT.as_nanos() as u64)
    }

    /// A handle whose calls are checked and shown to [`Communicator::observe`], and move nothing.
    #[doc(hidden)]
    pub fn rehearsal(backend: impl Communicator) -> Comm {
        let comm = Comm::on_lane(Arc::new(backend), Lane::eager(), u64::MAX);
        comm.shared.rehearses.store(true, Relaxed);
        comm
    }

    fn on_lane(backend: Arc<dyn Communicator>, lane: Arc<Lane>, timeout: u64) -> Comm {
        let shared = Arc::new(Shared {
            identity: backend.identity().clone(),
            base: backend.clone(),
            device: backend.device().cloned(),
            observed: backend.observes_calls(),
            own: Mutex::default(),
            ended: OnceLock::new(),
            closed: AtomicBool::new(false),
            shrunk: AtomicBool::new(false),
            timeout: timeout.into(),
            refused: 0.into(),
            splits: 0.into(),
            rehearses: false.into(),
        });
        Comm { shared, backend, lane, label: None, direct: false, site: None }
    }

    /// This rank's place, as backends see it.
    pub fn identity(&self) -> &Identity {
        &self.shared.identity
    }

    /// This rank's number among the members, from 0.
    #[inline]
    pub fn rank(&self) -> usize {
        self.shared.identity.rank()
    }

    /// The number of members.
    #[inline]
    pub fn size(&self) -> usize {
        self.shared.identity.size()
    }

    /// This rank's number in the whole job, which reports use.
    pub fn world_rank(&self) -> usize {
        self.shared.identity.world_rank()
    }

    /// The world rank of each member.
    pub fn members(&self) -> &[usize] {
        self.shared.identity.members()
    }

    /// The name in reports and traces: "world", or "world/0.3" for colour 3 of its first split.
    pub fn name(&self) -> &str {
        self.shared.identity.name()
    }

    /// A handle whose calls carry `label`. Matching calls that both have a label must agree on it, which
    /// catches two swapped calls of the same shape.
    #[must_use = "only the calls on the returned handle are labelled"]
    pub fn label(&self, label: &str) -> Comm {
        Comm { label: Some(label.into()), ..self.clone() }
    }

    /// A handle whose calls pass through `wrapper`, as do those of the communicators split from it.
    #[must_use = "only the calls on the returned handle are wrapped"]
    pub fn wrap(&self, wrapper: impl Wrapper) -> Comm {
        Comm {
            backend: Arc::new(Wrapped { wrapper: Arc::new(wrapper), inner: self.backend.clone() }),
            ..self.clone()
        }
    }

    /// Sets how long this rank's later calls may wait, here and on communicators split from here later.
    /// `None` lifts the limit, for a server that idles in a receive; a dead peer is noticed all the same.
    pub fn set_timeout(&self, timeout: Option<Duration>) {
        let nanos = timeout.and_then(|timeout| timeout.as_nanos().try_into().ok());
        self.shared.timeout.store(nanos.unwrap_or(u64::MAX), Relaxed);
    }

    /// Makes a communicator of the members that give the same `color`, ranked by `key` and then by their
    /// rank here. A member that gives no colour gets none.
    ///
    /// Every member must make this call.
    ///
    /// # Examples
    /// ```
    /// rankwise::testing::ranks(4, |comm| {
    ///     let pair = comm.split(Some(comm.rank() % 2), 0)?.expect("this rank has a colour");
    ///     assert_eq!(pair.members(), [comm.rank() % 2, comm.rank() % 2 + 2]);
    ///     Ok(())
    /// });
    /// ```
    #[track_caller]
    pub fn split(&self, color: Option<usize>, key: usize) -> Result<Option<Comm>> {
        let site = Location::caller();
        self.in_turn(|| block_on(self.clone().run_split(color, key, site, true)))
    }

    async fn run_split(
        self,
        color: Option<usize>,
        key: usize,
        site: &'static Location<'static>,
        may_block: bool,
    ) -> Result<Option<Comm>> {
        self.usable().and_then(|()| self.outside_a_sequence())?;
        let choice = derive::encode_choice(color, key);
        let mut call = self.draft(Signature::new(Op::Split), site).of_choice(&choice);
        call.manner.may_block = may_block;
        self.backend.observe(Event::Starting(std::slice::from_ref(&call)));
        let child = self.backend.clone().split(&mut call, self.shared.splits.fetch_add(1, Relaxed)).await;
        Ok(child.map_err(|error| self.fail(error))?.map(|child| self.child(child)))
    }

    fn child(&self, backend: Arc<dyn Communicator>) -> Comm {
        Comm::on_lane(backend, self.lane.clone(), self.shared.timeout.load(Relaxed))
    }

    /// Makes a communicator of the members that are still there, in their order here, after a call has
    /// given [`Error::Failed`]. All get the same [`members`](Self::members).
    ///
    /// Every surviving member must make this call. This communicator fails from then on.
    pub fn shrink(&self) -> Result<Comm> {
        self.in_turn(|| block_on(self.clone().run_shrink()))
    }

    async fn run_shrink(self) -> Result<Comm> {
        self.outside_a_sequence()?;
        self.fail(Error::failed(self.world_rank(), format!("called shrink on \"{}\"", self.name())));
        let child = self.child(self.backend.shrink().await?);
        self.shared.shrunk.store(true, Relaxed);
        Ok(child)
    }

    /// The error so far, if any. It does not wait.
    pub fn check(&self) -> Result<()> {
        match self.shared.closed.load(Relaxed) {
            true => Ok(()),
            false => self.usable().and_then(|()| self.backend.check()),
        }
    }

    fn wait_for_lane(&self) -> Result<()> {
        if !self.lane.is_idle() {
            may_block().and_then(|()| self.lane.may_wait())?;
            self.lane.wait_for(self.lane.issued());
        }
        Ok(())
    }

    fn claim(&self) -> Result<()> {
        self.lane.unclaimed.lock().take().map_or(Ok(()), Err)
    }

    /// Waits until all of this rank's calls so far are complete, on the device too.
    ///
    /// # Errors
    /// If this communicator has failed, or a non-blocking call that nobody waited for.
    pub fn synchronize(&self) -> Result<()> {
        self.wait_for_lane()?;
        self.claim()?;
        self.backend.fence().map_or(Ok(()), |fence| fence()).map_err(|error| self.fail(error))?;
        self.check()
    }

    /// Waits for this rank's calls, then leaves the communicator. It does not wait for other ranks to
    /// close. Dropping the last handle leaves it too, but cannot report an error.
    ///
    /// # Errors
    /// As for [`synchronize`](Self::synchronize), and if a message to oneself was never received.
    pub fn close(&self) -> Result<()> {
        self.wait_for_lane()?;
        // A shrink has dealt with the failure.
        let synchronized = if self.shared.shrunk.load(Relaxed) { Ok(()) } else { self.synchronize() };
        if self.shared.closed.swap(true, Relaxed) {
            return synchronized;
        }
        let leaked = self.shared.own.lock().drain(&self.shared.identity);
        if let (Ok(()), Err(leak)) = (&synchronized, &leaked) {
            self.backend.observe(Event::Leaked(leak));
        }
        let (rank, name) = (self.world_rank(), self.name());
        let _ = self.shared.ended.set(Error::Invalid(format!(
            "rank {rank} has closed \"{name}\", and can make no more calls on it"
        )));
        synchronized.and(leaked).and(self.backend.close())
    }

    /// This rank's recent calls on all its communicators, as a trace. `rankwise check` lines up those of a
    /// job's ranks. The simulator keeps none: see `Sim::record`.
    pub fn recent_calls(&self) -> Option<String> {
        self.backend.recent_calls()
    }

    /// Fails this communicator on all members, with an error that names this rank and gives `reason`.
    /// Calls that are waiting return, on other threads too.
    pub fn abort(&self, reason: impl fmt::Display) {
        self.fail(Error::failed(self.world_rank(), format_args!("aborted \"{}\": {reason}", self.name())));
    }
}

impl fmt::Debug for Comm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Comm(rank {} of {} in {:?})", self.rank(), self.size(), self.name())
    }
}
