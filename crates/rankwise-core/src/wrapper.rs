//! Wrapping a communicator, to log, compress or alter its calls.

use std::sync::Arc;

use async_trait::async_trait;

use crate::{
    Call, Communicator, Device, Distance, Error, Event, Fence, HostMemory, Identity, Imported, Op, Reason,
    Result, Span,
};

macro_rules! wrapper {
    ($($method:ident $op:ident),*) => {
        /// Stands between a program and its backend: see [`Comm::wrap`](crate::Comm::wrap). Override the
        /// calls that you care about; the others pass through.
        ///
        /// A call's method sees all its forms: in place or not, blocking or not, grouped or not. Sends to
        /// oneself never leave the rank, and reach no wrapper.
        #[async_trait]
        pub trait Wrapper: Send + Sync + 'static {
            /// Runs every collective whose own method is not overridden.
            async fn collective(&self, call: &mut Call<'_>, inner: &dyn Communicator) -> Result<()> {
                inner.collective(call).await
            }

            /// Runs a send, a receive, or a group of them. Pass a group on in one piece.
            async fn transfer(&self, calls: &mut [Call<'_>], inner: &dyn Communicator) -> Result<()> {
                inner.transfer(calls).await
            }

            $(#[doc = concat!("Runs [`Comm::", stringify!($method), "`](crate::Comm::", stringify!($method), ").")]
            async fn $method(&self, call: &mut Call<'_>, inner: &dyn Communicator) -> Result<()> {
                self.collective(call, inner).await
            })*
        }

        impl Wrapped {
            async fn dispatch(&self, call: &mut Call<'_>) -> Result<()> {
                match call.signature().op {
                    $(Op::$op => self.wrapper.$method(call, &*self.inner).await,)*
                    Op::Split | Op::Send | Op::Recv => self.inner.collective(call).await,
                }
            }
        }
    };
}

wrapper!(
    all_reduce AllReduce, reduce Reduce, reduce_scatter ReduceScatter, broadcast Broadcast,
    all_gather AllGather, all_gather_v AllGatherV, gather Gather, scatter Scatter,
    all_to_all AllToAll, all_to_all_v AllToAllV, barrier Barrier
);

pub(crate) struct Wrapped {
    pub(crate) wrapper: Arc<dyn Wrapper>,
    pub(crate) inner: Arc<dyn Communicator>,
}

impl Wrapped {
    fn around(&self, inner: Arc<dyn Communicator>) -> Arc<dyn Communicator> {
        Arc::new(Wrapped { wrapper: self.wrapper.clone(), inner })
    }
}

#[async_trait]
#[deny(clippy::missing_trait_methods)]
impl Communicator for Wrapped {
    fn identity(&self) -> &Identity {
        self.inner.identity()
    }

    async fn transfer(&self, calls: &mut [Call<'_>]) -> Result<()> {
        self.wrapper.transfer(calls, &*self.inner).await
    }

    async fn collective(&self, call: &mut Call<'_>) -> Result<()> {
        self.dispatch(call).await
    }

    fn collective_now(&self, call: &mut Call<'_>) -> Result<()> {
        crate::wait::block_on(self.dispatch(call))
    }

    async fn split(
        self: Arc<Self>,
        call: &mut Call<'_>,
        number: u64,
    ) -> Result<Option<Arc<dyn Communicator>>> {
        Ok(self.inner.clone().split(call, number).await?.map(|child| self.around(child)))
    }

    async fn shrink(&self) -> Result<Arc<dyn Communicator>> {
        Ok(self.around(self.inner.shrink().await?))
    }

    fn is_blocking(&self) -> bool {
        self.inner.is_blocking()
    }

    fn enqueues(&self) -> bool {
        self.inner.enqueues()
    }

    fn distance(&self, peer: usize) -> Distance {
        self.inner.distance(peer)
    }

    fn export(&self, span: Span) -> Result<Option<Vec<u8>>, Reason> {
        self.inner.export(span)
    }

    fn import(&self, ticket: &[u8], len: usize, on_device: bool) -> Result<Imported> {
        self.inner.import(ticket, len, on_device)
    }

    fn alloc(&self, bytes: usize) -> Result<HostMemory> {
        self.inner.alloc(bytes)
    }

    fn device(&self) -> Option<&Arc<dyn Device>> {
        self.inner.device()
    }

    fn fence(&self) -> Option<Fence> {
        self.inner.fence()
    }

    fn check(&self) -> Result<()> {
        self.inner.check()
    }

    fn abort(&self, error: &Error) {
        self.inner.abort(error);
    }

    fn close(&self) -> Result<()> {
        self.inner.close()
    }

    fn recent_calls(&self) -> Option<String> {
        self.inner.recent_calls()
    }

    fn observes_calls(&self) -> bool {
        self.inner.observes_calls()
    }

    fn observe(&self, event: Event<'_, '_>) {
        self.inner.observe(event);
    }
}
