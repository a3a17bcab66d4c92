//! A rank's end of a simulated communicator.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rankwise_check::{CommId, Seat};
use rankwise_core::{
    Call, Communicator, Device, Distance, Error, Event, Failure, Fence, Identity, Memory, Reason, Result,
    Span, async_trait,
};

use crate::Step;
use crate::world::{Child, End, World};

/// What all communicators of one rank share.
pub(crate) struct Member {
    pub(crate) world: Arc<World>,
    pub(crate) rank: usize,
    pub(crate) device: Option<Arc<dyn Device>>,
    /// Whether the test drives the rank itself, so that it has finished when its last handle is dropped.
    pub(crate) loose: bool,
}

impl Drop for Member {
    fn drop(&mut self) {
        if self.loose {
            if std::thread::panicking() {
                self.world.fail(self.rank, &End::Panicked(&Failure::from("see its thread's message")));
            }
            self.world.finish(self.rank);
        }
    }
}

pub(crate) struct Simulated {
    member: Arc<Member>,
    seat: Seat,
    identity: Identity,
}

impl Simulated {
    pub(crate) fn world(member: Member, members: Arc<[usize]>) -> Simulated {
        let (seat, identity) = (
            Seat { comm: CommId::WORLD, rank: member.rank },
            Identity::new("world".into(), member.rank, members),
        );
        Simulated { member: Arc::new(member), seat, identity }
    }

    fn child(&self, (seat, identity): Child) -> Arc<dyn Communicator> {
        Arc::new(Simulated { member: self.member.clone(), seat, identity })
    }

    fn record(&self, calls: impl Iterator<Item = rankwise_core::Signature>) {
        let Member { world, rank, .. } = &*self.member;
        if world.records {
            world.own[*rank].steps.lock().push(Step { comm: self.identity.clone(), calls: calls.collect() });
        }
    }
}

#[async_trait]
impl Communicator for Simulated {
    fn identity(&self) -> &Identity {
        &self.identity
    }

    async fn transfer(&self, calls: &mut [Call<'_>]) -> Result<()> {
        calls.iter().try_for_each(|call| call.require_transfer_of(&self.identity))?;
        self.member.world.run(self.seat, &self.identity, calls, 0).await
    }

    async fn collective(&self, call: &mut Call<'_>) -> Result<()> {
        call.require_collective_of(&self.identity)?;
        self.member.world.run(self.seat, &self.identity, std::slice::from_mut(call), 0).await
    }

    async fn split(
        self: Arc<Self>,
        call: &mut Call<'_>,
        number: u64,
    ) -> Result<Option<Arc<dyn Communicator>>> {
        call.require_split()?;
        Ok(self
            .member
            .world
            .split(self.seat, &self.identity, call, number)
            .await?
            .map(|child| self.child(child)))
    }

    async fn shrink(&self) -> Result<Arc<dyn Communicator>> {
        Ok(self.child(self.member.world.shrink(self.seat, &self.identity).await?))
    }

    fn is_blocking(&self) -> bool {
        self.member.world.engine.is_real()
    }

    fn distance(&self, peer: usize) -> Distance {
        self.member.world.layout[self.member.rank].distance(self.member.world.layout[peer])
    }

    fn export(&self, span: Span) -> Result<Option<Vec<u8>>, Reason> {
        (span.memory != Memory::Host || self.member.world.has_shm)
            .then_some(None)
            .ok_or_else(Reason::unexportable)
    }

    fn device(&self) -> Option<&Arc<dyn Device>> {
        self.member.device.as_ref()
    }

    fn fence(&self) -> Option<Fence> {
        self.member.world.engine.fence(self.member.rank)
    }

    fn check(&self) -> Result<()> {
        self.member.world.check(self.seat, self.member.rank)
    }

    fn abort(&self, error: &Error) {
        self.member.world.abort(self.seat, self.member.rank, error);
    }

    fn close(&self) -> Result<()> {
        self.member.world.close(self.seat, self.member.rank);
        Ok(())
    }

    fn observe(&self, event: Event<'_, '_>) {
        let Member { world, rank, .. } = &*self.member;
        match (event, &world.schedule) {
            (Event::Issuing(calls), Some(schedule)) => schedule.delay(*rank, "issue", calls),
            (Event::Completing(calls), Some(schedule)) => schedule.delay(*rank, "complete", calls),
            (Event::Starting(calls), _) => {
                world.own[*rank].started.fetch_add(1, Relaxed);
                self.record(calls.iter().map(|call| call.signature().clone()));
            }
            (Event::Refused(refusal), _) => {
                world.refused(&self.identity, refusal);
                if refusal.shows_in_a_trace(&self.identity) {
                    self.record([refusal.call.clone()].into_iter());
                }
            }
            (Event::Leaked(leak), _) => world.leaked(*rank, leak),
            _ => {}
        }
    }
}

impl Drop for Simulated {
    fn drop(&mut self) {
        self.member.world.close(self.seat, self.member.rank);
        self.member.world.drop_handle(self.seat);
    }
}
