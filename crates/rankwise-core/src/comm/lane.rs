//! The order of one rank's calls, across all its communicators and threads.
//!
//! Every call takes a ticket when it is made, and tickets are served one at a time. A blocking call runs
//! on its caller's thread. A non-blocking one is a job: on a backend that blocks, it is run by a thread
//! that waits for it or else by the lane's worker; on one that does not, by whoever wakes it.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, fence};
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::wait::{BoxFuture, block_on};
use crate::{Error, Result};

/// A non-blocking call. It never panics.
pub(super) type Job = BoxFuture<'static, ()>;

/// How long the worker stays without work.
const WORKER_IDLE: Duration = Duration::from_millis(200);

#[derive(Default)]
struct State {
    jobs: VecDeque<(u32, Job)>,
    /// The job that is being served on a backend that does not block, between polls.
    parked: Option<Job>,
    /// Whether that job was woken while it was being polled.
    woken: bool,
    has_worker: bool,
}

/// What taking a ticket adds to `Lane::tickets`.
const ISSUE: u64 = 1 << 32 | 1;

pub(super) struct Lane {
    /// The next ticket, which wraps, above the number that are not served yet. A blocking call with nothing
    /// before or behind it touches only this.
    tickets: AtomicU64,
    waiters: AtomicU32,
    /// The thread that is running the ticket being served, or 0.
    holder: AtomicUsize,
    state: Mutex<State>,
    served: Condvar,
    work: Condvar,
    blocks: bool,
    /// Lanes whose workers wait for the device.
    helpers: Mutex<Vec<Arc<Lane>>>,
    /// Whether jobs run as soon as they are submitted, on that thread.
    pub(super) eager: bool,
    /// The first error of a non-blocking call that nobody waited for.
    pub(super) unclaimed: Mutex<Option<Error>>,
}

/// A blocking call's turn. Dropping it serves the next ticket.
pub(super) struct Turn<'a>(&'a Arc<Lane>);

impl Drop for Turn<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.holder.store(0, Relaxed);
        self.0.advance(true);
    }
}

thread_local! {
    /// Lanes that this thread has yet to poll. One completion can start a chain through all ranks, which
    /// must not nest on the stack.
    static TO_POLL: RefCell<Option<VecDeque<Arc<Lane>>>> = const { RefCell::new(None) };
}

/// A number that no other live thread has, and that is not 0.
#[inline]
fn this_thread() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| std::ptr::from_ref(mark).addr())
}

impl Lane {
    pub(super) fn new(blocks: bool) -> Arc<Lane> {
        Lane::with(blocks, false)
    }

    /// The lane of calls that are parts of a blocking one.
    pub(super) fn eager() -> Arc<Lane> {
        Lane::with(true, true)
    }

    fn with(blocks: bool, eager: bool) -> Arc<Lane> {
        let (served, work) = (Condvar::new(), Condvar::new());
        Arc::new(Lane {
            tickets: 0.into(),
            waiters: 0.into(),
            holder: 0.into(),
            state: Mutex::default(),
            served,
            work,
            blocks,
            eager,
            helpers: Mutex::default(),
            unclaimed: Mutex::new(None),
        })
    }

    pub(super) fn is_blocking(&self) -> bool {
        self.blocks
    }

    /// Takes a ticket and waits for it.
    #[inline]
    pub(super) fn turn(self: &Arc<Self>) -> Turn<'_> {
        let tickets = self.tickets.fetch_add(ISSUE, AcqRel);
        if tickets as u32 != 0 {
            self.wait_for((tickets >> 32) as u32);
        }
        self.holder.store(this_thread(), Relaxed);
        Turn(self)
    }

    /// Runs `work`, which is a part of the ticket being served.
    fn holding<T>(&self, work: impl FnOnce() -> T) -> T {
        self.holder.store(this_thread(), Relaxed);
        let result = work();
        self.holder.store(0, Relaxed);
        result
    }

    /// Fails if this thread is running a call of the lane, and so would wait for itself.
    #[inline]
    pub(super) fn may_wait(&self) -> Result<()> {
        if self.holder.load(Relaxed) != this_thread() {
            return Ok(());
        }
        Err(Error::Invalid(
            "a call inside another call of the same rank would wait for ever\n\
            hint: in a sequence, use the handle that it gives; in a wrapper, use `inner`"
                .into(),
        ))
    }

    /// The ticket that the next call will get.
    pub(super) fn issued(&self) -> u32 {
        (self.tickets.load(Acquire) >> 32) as u32
    }

    /// The ticket whose turn it is.
    fn serving(&self) -> u32 {
        let tickets = self.tickets.load(Acquire);
        ((tickets >> 32) as u32).wrapping_sub(tickets as u32)
    }

    pub(super) fn is_idle(&self) -> bool {
        self.tickets.load(Acquire) as u32 == 0
    }

    /// How many tickets before `ticket` are yet to be served.
    fn ahead_of(&self, ticket: u32) -> u32 {
        let tickets = self.tickets.load(Acquire);
        (tickets as u32).saturating_sub(((tickets >> 32) as u32).wrapping_sub(ticket))
    }

    /// Waits until all tickets before `ticket` are served.
    pub(super) fn wait_for(self: &Arc<Self>, ticket: u32) {
        let mut state = self.state.lock();
        // A waiter that holds no ticket would go unnoticed by a blocking call that ends.
        self.waiters.fetch_add(1, SeqCst);
        fence(SeqCst);
        while let ahead @ 1.. = self.ahead_of(ticket) {
            // Running the job here saves two switches between threads.
            match self.blocks.then(|| self.take_due(&mut state)).flatten() {
                Some(job) => MutexGuard::unlocked(&mut state, || {
                    self.holding(|| block_on(job));
                    self.advance(ahead == 1);
                }),
                None => self.served.wait(&mut state),
            }
        }
        self.waiters.fetch_sub(1, SeqCst);
    }

    fn take_due(&self, state: &mut State) -> Option<Job> {
        state.jobs.pop_front_if(|(ticket, _)| *ticket == self.serving()).map(|(_, job)| job)
    }

    /// Gives `job` the next ticket, and returns the one after. A `quick` job runs here if nothing is before it.
    pub(super) fn submit(self: &Arc<Self>, job: Job, quick: bool) -> u32 {
        let mut state = self.state.lock();
        let tickets = self.tickets.fetch_add(ISSUE, AcqRel);
        let (ticket, is_due) = ((tickets >> 32) as u32, tickets as u32 == 0);
        if (quick || self.eager) && self.blocks && is_due {
            drop(state);
            self.holding(|| block_on(job));
            self.advance(true);
        } else {
            state.jobs.push_back((ticket, job));
            is_due.then(|| self.dispatch(state));
        }
        ticket.wrapping_add(1)
    }

    /// Runs `wait` on a thread that has nothing else to do. A new one costs more than a small call on a device.
    pub(super) fn aside(&self, wait: impl FnOnce() + Send + 'static) {
        let mut helpers = self.helpers.lock();
        let idle = helpers.iter().position(|helper| helper.is_idle()).unwrap_or_else(|| {
            helpers.push(Lane::new(true));
            helpers.len() - 1
        });
        helpers[idle].submit(Box::pin(async { wait() }), false);
    }

    /// Ends the ticket being served. Without `dispatch`, the caller goes on to the next job itself.
    #[inline]
    fn advance(self: &Arc<Self>, dispatch: bool) {
        if self.tickets.fetch_sub(1, SeqCst) as u32 > 1 || self.waiters.load(SeqCst) > 0 {
            self.hand_over(dispatch);
        }
    }

    fn hand_over(self: &Arc<Self>, dispatch: bool) {
        let state = self.state.lock();
        self.served.notify_all();
        if dispatch && !state.jobs.is_empty() {
            self.dispatch(state);
        }
    }

    fn dispatch(self: &Arc<Self>, mut state: MutexGuard<'_, State>) {
        if !self.blocks {
            if let Some(job) = self.take_due(&mut state) {
                state.parked = Some(job);
                drop(state);
                self.wake_by_ref();
            }
        } else if std::mem::replace(&mut state.has_worker, true) {
            self.work.notify_one();
        } else {
            let lane = self.clone();
            let worker =
                std::thread::Builder::new().name("rankwise-calls".into()).spawn(move || lane.serve());
            // Without a worker the job still runs when somebody waits for it.
            state.has_worker = worker.is_ok();
        }
    }

    fn serve(self: Arc<Self>) {
        let mut state = self.state.lock();
        loop {
            if let Some(job) = self.take_due(&mut state) {
                MutexGuard::unlocked(&mut state, || {
                    self.holding(|| block_on(job));
                    self.advance(false);
                });
            } else if self.work.wait_for(&mut state, WORKER_IDLE).timed_out() && state.jobs.is_empty() {
                state.has_worker = false;
                return;
            }
        }
    }

    fn poll_parked(self: &Arc<Self>) {
        let mut state = self.state.lock();
        state.woken = true;
        let Some(mut job) = state.parked.take() else { return };
        let waker = Waker::from(self.clone());
        while std::mem::take(&mut state.woken) {
            let poll = || job.as_mut().poll(&mut Context::from_waker(&waker));
            if MutexGuard::unlocked(&mut state, || self.holding(poll)).is_ready() {
                drop(state);
                drop(job);
                return self.advance(true);
            }
        }
        state.parked = Some(job);
    }
}

impl Wake for Lane {
    fn wake(self: Arc<Self>) {
        let nested = TO_POLL.with_borrow_mut(|queue| {
            let nested = queue.is_some();
            queue.get_or_insert_default().push_back(self);
            nested
        });
        if !nested {
            while let Some(lane) = TO_POLL.with_borrow_mut(|queue| queue.as_mut()?.pop_front()) {
                lane.poll_parked();
            }
            TO_POLL.set(None);
        }
    }
}
