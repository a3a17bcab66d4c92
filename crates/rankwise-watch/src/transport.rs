//! What a real backend implements.

use std::sync::Arc;

use rankwise_core::{Call, Device, Error, HostMemory, Imported, Memory, Reason, Result, Span};

use crate::Setup;

/// How far a call had come when its transport returned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flight {
    /// It is complete.
    Done,
    /// It is on the device, and complete once [`Monitor::finished`] has reached this ticket.
    Enqueued(u64),
}

/// One rank's end of a communicator, which moves data and may block.
///
/// It needs no time-outs and need not notice dead peers: it may wait for ever, provided that
/// [`Monitor::interrupt`] gets it out. Its errors need no detail about other ranks either. After any
/// error it gets no more calls.
pub trait Transport: Send + 'static {
    /// Runs one collective. It must not complete on any rank before all have come to it.
    fn collective(&mut self, call: &mut Call<'_>) -> Result<Flight>;

    /// Runs [`collective`](Self::collective), and calls `note` before it first waits. A transport whose small calls
    /// are quick calls it while its first message travels.
    fn collective_noted(&mut self, call: &mut Call<'_>, note: &mut dyn FnMut(&Call<'_>)) -> Result<Flight> {
        note(call);
        self.collective(call)
    }

    /// Runs transfers with other ranks, which progress together.
    fn transfer(&mut self, calls: &mut [Call<'_>]) -> Result<Flight>;

    /// Whether `calls` must wait until all their parties are known to agree, where the connector does not
    /// [compare](Connector::compares). Those on host memory must.
    fn needs_agreement(&mut self, calls: &[Call<'_>]) -> bool {
        calls.iter().any(|call| call.memory() == Memory::Host)
    }

    /// What other threads use while a call runs.
    fn monitor(&self) -> Arc<dyn Monitor>;

    /// Splits the communicator the backend's own way, if it has one; all members call this. `child` is this
    /// rank's colour and new place. Without a result, the child is made by [`Connector::connect`].
    fn split(&mut self, child: Option<(usize, &Setup<'_>)>) -> Result<Option<Box<dyn Transport>>> {
        let _ = child;
        Ok(None)
    }
}

/// The part of a [`Transport`] that any thread may use at any time. Nothing here waits for another rank.
pub trait Monitor: Send + Sync {
    /// Makes the running call and all later ones return an error.
    fn interrupt(&self);

    /// Whether the transport's errors come from lost peers, so that the watch will learn their cause.
    fn errors_are_losses(&self) -> bool {
        false
    }

    /// The last ticket that the device has finished, or the fault that it has run into.
    fn finished(&self) -> Result<u64> {
        Ok(u64::MAX)
    }

    /// A ticket for all work that is on the stream now.
    fn ticket(&self) -> Result<u64> {
        Ok(0)
    }
}

/// A backend's state in one rank, from which its communicators are made.
pub trait Connector: Send + Sync + 'static {
    /// Makes this rank's end of a communicator: the world first, and then those of `split` and `shrink`.
    fn connect(&self, setup: &Setup<'_>) -> Result<Box<dyn Transport>>;

    /// Whether its transports compare the ranks' [`Stamp`](rankwise_core::Stamp)s, and fail with a mismatch
    /// if they differ. If not, stamps are compared over the watch's own links: before a call on host memory
    /// runs, and beside one on device memory.
    fn compares(&self) -> bool {
        true
    }

    /// Zeroed host memory of the kind that this backend moves fastest.
    fn alloc(&self, bytes: usize) -> Result<HostMemory> {
        HostMemory::zeroed(bytes)
    }

    /// What another process of this host needs to [`import`](Self::import) `span`, if it can.
    fn export(&self, span: Span) -> Option<Vec<u8>> {
        let _ = span;
        None
    }

    /// Maps `len` bytes that a peer has exported.
    fn import(&self, ticket: &[u8], len: usize, on_device: bool) -> Result<Imported> {
        let _ = (ticket, len, on_device);
        Err(Error::Unsupported(Reason::unexportable().cause))
    }

    /// The device whose memory this backend takes.
    fn device(&self) -> Option<&Arc<dyn Device>> {
        None
    }
}
