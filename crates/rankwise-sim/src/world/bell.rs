//! How a rank waits for its call.

use std::sync::LazyLock;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::task::{Poll, Waker};

use parking_lot::Mutex;
use rankwise_core::wait::block_on;

const WAITING: u8 = 0;
const ASLEEP: u8 = 1;
const SUCCEEDED: u8 = 2;
const FAILED: u8 = 3;

/// A yield costs a fraction of a sleep and a wake, and hands the core to a rank that has yet to call.
const YIELDS: usize = 24;
const SPINS: usize = 300;

static CORES: LazyLock<usize> = LazyLock::new(|| std::thread::available_parallelism().map_or(1, Into::into));

#[derive(Default)]
pub(super) struct Bell {
    state: AtomicU8,
    waker: Mutex<Option<Waker>>,
}

impl Bell {
    pub(super) fn arm(&self) {
        self.state.store(WAITING, Relaxed);
    }

    /// Ends the wait, and gives the waker to wake once no lock is held.
    pub(super) fn ring(&self, success: bool) -> Option<Waker> {
        let before = self.state.swap(if success { SUCCEEDED } else { FAILED }, AcqRel);
        (before == ASLEEP).then(|| self.waker.lock().take()).flatten()
    }

    fn rung(&self) -> Option<bool> {
        Some(self.state.load(Acquire)).filter(|&state| state >= SUCCEEDED).map(|state| state == SUCCEEDED)
    }

    /// Waits as a task, and says whether the call succeeded.
    pub(super) async fn listen(&self) -> bool {
        std::future::poll_fn(|cx| {
            if self.rung().is_none() {
                *self.waker.lock() = Some(cx.waker().clone());
                let _ = self.state.compare_exchange(WAITING, ASLEEP, AcqRel, Acquire);
            }
            self.rung().map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    /// Waits as one of `threads` threads, and says whether the call succeeded.
    pub(super) fn block(&self, threads: usize) -> bool {
        let spins = if threads <= *CORES { SPINS } else { 0 };
        for attempt in 0..spins + YIELDS {
            match self.rung() {
                Some(success) => return success,
                None if attempt < spins => std::hint::spin_loop(),
                None => std::thread::yield_now(),
            }
        }
        block_on(self.listen())
    }
}
