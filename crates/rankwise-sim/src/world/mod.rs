//! The state that the ranks of one simulation share.
//!
//! One lock guards the matcher and the posted buffers. The rank whose call completes a match moves the
//! data for all parties while it holds the lock, so no party can leave meanwhile.

mod bell;
mod calls;
mod ending;
mod settle;

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::task::Waker;
use std::time::{Duration, Instant};

use bell::Bell;
pub(crate) use ending::End;
use parking_lot::{Condvar, Mutex, MutexGuard};
use rankwise_check::{CommId, Matcher, Pair, Report, Seat};
use rankwise_core::{Error, Identity, Refusal};
use rustc_hash::FxHashMap;

use crate::mover::Engine;
use crate::post::Post;
use crate::schedule::Schedule;
use crate::{Fault, Placement, Step};

/// A rank's end of a new communicator.
pub(crate) type Child = (Seat, Identity);

#[derive(Clone, Copy, Default, PartialEq)]
enum Doing {
    /// Outside the library.
    #[default]
    Running,
    /// In the matcher, since this virtual time.
    Calling(Duration),
    /// Held by a fault until this virtual time.
    Held(Duration),
    Shrinking(CommId),
    Finished,
}

#[derive(Default)]
struct Rank {
    doing: Doing,
    posts: Vec<Post>,
    timeout: Option<Duration>,
    /// The number of the call that it is in, or was stuck in.
    index: u64,
    /// When the watchdog first saw it in this call.
    seen: Option<Instant>,
    choice: Option<(usize, usize)>,
    child: Option<Child>,
    /// Why its last call failed.
    error: Option<Error>,
    /// What all its calls fail with, once it is dead or stuck for good.
    fate: Option<Error>,
    /// The failure of another rank that it has been told of.
    taint: Option<Error>,
    /// Its last call, if that was refused.
    refusal: Option<Box<(Identity, Refusal)>>,
    /// Whether it stays in the matcher only for the report.
    frozen: bool,
    killed: bool,
}

#[derive(Default)]
struct Comm {
    broken: Option<Error>,
    handles: usize,
    /// The identity of a member that is in `shrink`.
    shrinking: Option<Identity>,
}

struct State {
    matcher: Matcher,
    ranks: Vec<Rank>,
    comms: FxHashMap<CommId, Comm>,
    /// How many ranks are outside the library. At zero, what has not happened never will.
    running: usize,
    unfinished: usize,
    /// Counts all that happens, for the wall-clock limit.
    events: u64,
    now: Duration,
    findings: ending::Findings,
    pairs: Vec<Pair>,
    to_wake: Vec<Waker>,
}

/// What belongs to one rank and needs no lock on the whole.
#[derive(Default)]
#[repr(align(64))]
pub(crate) struct Own {
    bell: Bell,
    /// The calls and groups that it has started.
    pub(crate) started: AtomicU64,
    pub(crate) steps: Mutex<Vec<Step>>,
}

pub(crate) struct World {
    state: Mutex<State>,
    all_finished: Condvar,
    pub(crate) own: Box<[Own]>,
    pub(crate) engine: Arc<dyn Engine>,
    pub(crate) schedule: Option<Schedule>,
    /// Each with its world rank and the number of its call.
    pub(crate) faults: Vec<(usize, u64, Fault)>,
    pub(crate) records: bool,
    pub(crate) layout: Vec<Placement>,
    /// Whether other processes can map host memory.
    pub(crate) has_shm: bool,
}

/// The locked state. Ranks that were released are woken after the lock is.
struct Locked<'a> {
    state: Option<MutexGuard<'a, State>>,
    world: &'a World,
}

impl Deref for Locked<'_> {
    type Target = State;

    fn deref(&self) -> &State {
        self.state.as_ref().expect("locked until dropped")
    }
}

impl DerefMut for Locked<'_> {
    fn deref_mut(&mut self) -> &mut State {
        self.state.as_mut().expect("locked until dropped")
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        if self.running == 0 && self.unfinished > 0 && !std::thread::panicking() {
            self.settle();
        }
        let to_wake = std::mem::take(&mut self.to_wake);
        self.state = None;
        to_wake.into_iter().for_each(Waker::wake);
    }
}

impl World {
    pub(crate) fn new(size: usize, engine: Arc<dyn Engine>) -> World {
        let state = State {
            matcher: Matcher::new(size),
            ranks: (0..size).map(|_| Rank::default()).collect(),
            comms: [(CommId::WORLD, Comm { handles: size, ..Comm::default() })].into_iter().collect(),
            running: size,
            unfinished: size,
            events: 0,
            now: Duration::ZERO,
            findings: ending::Findings::default(),
            pairs: Vec::new(),
            to_wake: Vec::new(),
        };
        let own = (0..size).map(|_| Own::default()).collect();
        World {
            state: Mutex::new(state),
            all_finished: Condvar::new(),
            own,
            engine,
            schedule: None,
            faults: Vec::new(),
            records: false,
            layout: Vec::new(),
            has_shm: true,
        }
    }

    fn lock(&self) -> Locked<'_> {
        Locked { state: Some(self.state.lock()), world: self }
    }

    pub(crate) fn members(&self) -> Arc<[usize]> {
        self.lock().matcher.members(CommId::WORLD).clone()
    }
}

impl Locked<'_> {
    fn comm(&mut self, comm: CommId) -> &mut Comm {
        self.comms.get_mut(&comm).expect("a communicator with a handle is known")
    }

    /// A running rank starts to wait.
    fn suspend(&mut self, rank: usize, doing: Doing) {
        self.world.own[rank].bell.arm();
        (self.ranks[rank].doing, self.ranks[rank].seen) = (doing, None);
        self.running -= 1;
        self.events += 1;
    }

    /// A waiting rank runs again.
    fn release(&mut self, rank: usize, outcome: Result<(), Error>) {
        let waker = self.world.own[rank].bell.ring(outcome.is_ok());
        self.to_wake.extend(waker);
        self.running += 1;
        let rank = &mut self.ranks[rank];
        rank.doing = Doing::Running;
        match outcome {
            Ok(()) => rank.refusal = None,
            Err(error) => {
                rank.error = Some(error);
                rank.posts.clear();
            }
        }
    }

    /// Adds a communicator of the members `ranks` of `parent`, and leaves each its end of it.
    fn add_child(&mut self, parent: &Identity, name: Arc<str>, ranks: &[usize]) {
        let members: Arc<[usize]> = ranks.iter().map(|&rank| parent.members()[rank]).collect();
        let comm = self.matcher.declare(name.clone(), members.clone());
        self.comms.insert(comm, Comm { handles: members.len(), ..Comm::default() });
        for (rank, &member) in members.iter().enumerate() {
            self.ranks[member].child =
                Some((Seat { comm, rank }, Identity::new(name.clone(), rank, members.clone())));
        }
    }

    /// The matcher's report, with the ranks that are stuck.
    fn report(&self) -> Option<Report> {
        let mut report = self.matcher.report()?;
        let stuck = (0..self.ranks.len()).filter(|&rank| self.matcher.seat(rank).is_some());
        report.stuck = stuck.map(|rank| rankwise_check::Stuck::new(rank, self.ranks[rank].index)).collect();
        Some(report)
    }
}
