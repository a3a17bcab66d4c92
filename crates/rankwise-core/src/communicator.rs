//! The trait that backends implement.

use std::sync::Arc;

use async_trait::async_trait;

use crate::{Call, Device, Distance, Error, HostMemory, Identity, Reason, Refusal, Result, Span, derive};

/// Waits until the device has done the calls that were issued before the fence was made.
pub type Fence = Box<dyn FnOnce() -> Result<()> + Send>;

/// A peer's memory, and what keeps it mapped.
pub struct Imported(pub(crate) Span, pub(crate) Box<dyn Send + Sync>);

#[allow(unsafe_code)]
impl Imported {
    /// # Safety
    /// `span` is readable while `keep` lives.
    pub unsafe fn new(span: Span, keep: impl Send + Sync + 'static) -> Imported {
        Imported(span, Box::new(keep))
    }

    /// The memory, and what must live as long as that is used.
    pub fn into_parts(self) -> (Span, Box<dyn Send + Sync>) {
        (self.0, self.1)
    }
}

/// What [`Comm`](crate::Comm) tells a backend beside the calls it has to run.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event<'a, 'b> {
    /// A thread is about to give a call or a group its place in the rank's order.
    Issuing(&'a [Call<'b>]),
    /// It is the turn of a call or a group, as the program made it: with its sends to oneself, and before
    /// any wrapper has seen it.
    Starting(&'a [Call<'b>]),
    /// A non-blocking call or group is done, and is about to show as done.
    Completing(&'a [Call<'b>]),
    /// A call was refused.
    Refused(&'a Refusal),
    /// The rank left the communicator with a message to itself still queued.
    Leaked(&'a Error),
}

/// One rank's end of a communicator, over untyped buffers.
///
/// A backend needs [`identity`](Self::identity) and [`transfer`](Self::transfer); the rest is derived.
/// [`Comm`](crate::Comm) has checked all arguments, serves sends to oneself, and runs one call of a rank
/// at a time, across all its communicators.
///
/// A call's buffers are ordinary borrows. A backend that uses their addresses must be done with host
/// memory before its future returns from `poll`, since safe code may forget a future.
#[async_trait]
pub trait Communicator: Send + Sync + 'static {
    /// This rank's place.
    fn identity(&self) -> &Identity;

    /// Runs sends and receives with other ranks, which progress together. Those with one peer keep their
    /// order.
    async fn transfer(&self, calls: &mut [Call<'_>]) -> Result<()>;

    /// Runs one collective. By default it is made of transfers, after a check that all members agree.
    async fn collective(&self, call: &mut Call<'_>) -> Result<()> {
        derive::collective(self, call).await
    }

    /// Runs [`collective`](Self::collective) to its end on this thread. A backend that blocks anyway can
    /// override this to save small calls the making of a future.
    fn collective_now(&self, call: &mut Call<'_>) -> Result<()> {
        crate::wait::block_on(self.collective(call))
    }

    /// Makes the communicator for this rank's colour. `call` has this rank's
    /// [`split_choice`](Call::split_choice), and `number` counts this communicator's earlier splits. By default
    /// the child uses this communicator's transfers.
    async fn split(
        self: Arc<Self>,
        call: &mut Call<'_>,
        number: u64,
    ) -> Result<Option<Arc<dyn Communicator>>> {
        derive::split(self, call, number).await
    }

    /// Makes a communicator of the members that have not failed. Called by all of them.
    async fn shrink(&self) -> Result<Arc<dyn Communicator>> {
        Err(Error::Unsupported("this backend cannot shrink a communicator".into()))
    }

    /// Whether calls on host memory may block the thread that polls them. If so, non-blocking calls run
    /// on a thread of the rank's own. If not, they are polled by whoever wakes them.
    fn is_blocking(&self) -> bool {
        true
    }

    /// Whether a call on device memory returns without waiting for other ranks, so that a non-blocking one can
    /// be issued from the caller's thread.
    fn enqueues(&self) -> bool {
        false
    }

    /// Where the world rank `peer` is.
    fn distance(&self, peer: usize) -> Distance {
        let _ = peer;
        Distance::Remote
    }

    /// What another process of this host needs to [`import`](Self::import) `span`; `None` if all ranks are in
    /// this one after all.
    #[doc(hidden)]
    fn export(&self, span: Span) -> Result<Option<Vec<u8>>, Reason> {
        let _ = span;
        Err(Reason::unexportable())
    }

    /// Maps `len` bytes that a peer has exported.
    #[doc(hidden)]
    fn import(&self, ticket: &[u8], len: usize, on_device: bool) -> Result<Imported> {
        let _ = (ticket, len, on_device);
        Err(Error::Unsupported(Reason::unexportable().cause))
    }

    /// Zeroed host memory of the kind that this backend moves fastest.
    fn alloc(&self, bytes: usize) -> Result<HostMemory> {
        HostMemory::zeroed(bytes)
    }

    /// The device whose memory this backend takes, with the stream that its calls are ordered on.
    fn device(&self) -> Option<&Arc<dyn Device>> {
        None
    }

    /// A wait for the device work issued so far, if there is any.
    fn fence(&self) -> Option<Fence> {
        None
    }

    /// The error so far, if any, without waiting.
    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// Fails the running call and all later ones with `error`, here and on the other members. Called from
    /// any thread, perhaps more than once; it must not wait for another rank.
    fn abort(&self, error: &Error) {
        let _ = error;
    }

    /// This rank will make no more calls here. Dropping the backend means the same.
    fn close(&self) -> Result<()> {
        Ok(())
    }

    /// This rank's recent calls as a trace, if the backend keeps them.
    fn recent_calls(&self) -> Option<String> {
        None
    }

    /// Whether [`observe`](Self::observe) wants the events of every call, and not only the rare ones. Asked once.
    fn observes_calls(&self) -> bool {
        true
    }

    /// Hears of what the program does, for traces and checks.
    fn observe(&self, event: Event<'_, '_>) {
        let _ = event;
    }
}
