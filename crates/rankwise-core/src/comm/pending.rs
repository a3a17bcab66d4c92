//! The result of a non-blocking call.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use parking_lot::Mutex;

use super::lane::Lane;
use crate::wait::{block_on, may_block};
use crate::{Error, Fence, Result};

struct Contents<T> {
    result: Option<Result<T>>,
    /// What is left to wait for on the device.
    fence: Option<Fence>,
    /// How that wait ended, once a thread has taken it on.
    fenced: Option<Arc<Slot<()>>>,
    waker: Option<Waker>,
}

/// Where a job leaves its result.
pub(super) struct Slot<T> {
    contents: Mutex<Contents<T>>,
    lane: Arc<Lane>,
}

impl<T> Slot<T> {
    pub(super) fn new(lane: &Arc<Lane>) -> Arc<Self> {
        let contents = Mutex::new(Contents { result: None, fence: None, fenced: None, waker: None });
        Arc::new(Slot { contents, lane: lane.clone() })
    }

    pub(super) fn fill(&self, result: Result<T>, fence: Option<Fence>) {
        let mut contents = self.contents.lock();
        contents.fence = fence.filter(|_| result.is_ok());
        contents.result = Some(result);
        let waker = contents.waker.take();
        drop(contents);
        waker.into_iter().for_each(Waker::wake);
    }

    /// Whether the result is there and the device is done. If not, `waker` is woken when that may change.
    fn is_done(&self, waker: Option<&Waker>) -> bool {
        let mut contents = self.contents.lock();
        if let Some(fence) = contents.fence.take() {
            let fenced = contents.fenced.insert(Slot::new(&self.lane)).clone();
            let wait = move || fenced.fill(fence(), None);
            if self.lane.eager { wait() } else { self.lane.aside(wait) }
        }
        if let Some(fenced) = &contents.fenced {
            return fenced.is_done(waker);
        }
        if let (None, Some(waker)) = (&contents.result, waker) {
            contents.waker = Some(waker.clone());
        }
        contents.result.is_some()
    }

    fn take(&self) -> Result<T> {
        let mut contents = self.contents.lock();
        let result = contents.result.take();
        contents.fenced.take().map_or(Ok(()), |fenced| fenced.take())?;
        result.unwrap_or_else(|| Err(Error::Invalid("a finished call was polled again".into())))
    }
}

impl<T> Drop for Slot<T> {
    fn drop(&mut self) {
        if let Some(Err(error)) = self.contents.get_mut().result.take() {
            self.lane.unclaimed.lock().get_or_insert(error);
        }
    }
}

/// A non-blocking call. [`wait`](Self::wait) for it or await it, on any runtime, to get its buffers back.
///
/// Dropping it does not cancel the call. If that then fails, the next
/// [`synchronize`](crate::Comm::synchronize) or [`close`](crate::Comm::close) gives the error.
pub struct Pending<T> {
    slot: Arc<Slot<T>>,
    /// The ticket after the call's own, unless it was refused.
    after: Option<u32>,
}

impl<T> Pending<T> {
    pub(super) fn new(slot: Arc<Slot<T>>, after: Option<u32>) -> Self {
        Pending { slot, after }
    }

    /// Blocks until the call is complete, on the device too.
    pub fn wait(self) -> Result<T> {
        may_block()?;
        if let Some(after) = self.after.filter(|_| self.slot.contents.lock().result.is_none()) {
            self.slot.lane.may_wait()?;
            self.slot.lane.wait_for(after);
        }
        let fence = self.slot.contents.lock().fence.take();
        fence.map_or(Ok(()), |fence| fence())?;
        block_on(self)
    }

    /// Whether the call is complete, so that [`wait`](Self::wait) would not block.
    pub fn is_done(&self) -> bool {
        self.slot.is_done(None)
    }
}

impl<T> Future for Pending<T> {
    type Output = Result<T>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<T>> {
        if self.slot.is_done(Some(cx.waker())) {
            return Poll::Ready(self.slot.take());
        }
        // A call that has run waits for the device alone.
        if self.slot.contents.lock().result.is_none() {
            self.slot.lane.may_wait()?;
        }
        Poll::Pending
    }
}

impl<T> std::fmt::Debug for Pending<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Pending").finish_non_exhaustive()
    }
}
