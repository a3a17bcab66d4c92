//! A call's way through the simulation.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rankwise_check::Seat;
use rankwise_core::{Call, Error, Identity, Op, Result};

use super::{Child, Doing, Locked, World};
use crate::post::Post;
use crate::{Fault, mover};

impl World {
    /// Runs one collective, or one group of transfers.
    pub(crate) async fn run(
        &self,
        seat: Seat,
        identity: &Identity,
        calls: &mut [Call<'_>],
        split: u64,
    ) -> Result<()> {
        let rank = identity.world_rank();
        let Some(first) = calls.first() else { return Ok(()) };
        if !self.faults.is_empty() {
            self.suffer(rank, first).await?;
        }
        if first.may_block() {
            // SAFETY: this thread stays here until the rank is released, and nobody reads its posts after that.
            self.lock().enter(seat, identity, calls, split, |call| unsafe { Post::lend(call) })?;
            return self.outcome(rank, self.own[rank].bell.block(self.own.len()));
        }
        self.lock().enter(seat, identity, calls, split, |call| Post::copy(call))?;
        self.outcome(rank, self.own[rank].bell.listen().await)?;
        let posts = std::mem::take(&mut self.lock().ranks[rank].posts);
        posts.iter().zip(calls).for_each(|(post, call)| post.deliver(call));
        Ok(())
    }

    fn outcome(&self, rank: usize, success: bool) -> Result<()> {
        if success {
            Ok(())
        } else {
            Err(self.lock().ranks[rank].error.clone().expect("a failed call has an error"))
        }
    }

    /// Lets the faults that are due at this rank's current call happen.
    async fn suffer(&self, rank: usize, call: &Call<'_>) -> Result<()> {
        let index = self.own[rank].started.load(Relaxed).saturating_sub(1);
        let mut delay = Duration::ZERO;
        for &(_, at, fault) in self.faults.iter().filter(|fault| fault.0 == rank) {
            match fault {
                Fault::Kill if at <= index => return Err(self.kill(rank, call.signature())),
                Fault::Fail if at == index => {
                    return Err(Error::Backend(format!("an injected fault failed {}", call.signature())));
                }
                Fault::Stall(time) if at == index => delay = delay.saturating_add(time),
                Fault::Slow(time) if at <= index => delay = delay.saturating_add(time),
                _ => {}
            }
        }
        if delay.is_zero() {
            return Ok(());
        }
        {
            let mut state = self.lock();
            state.may_call(rank)?;
            let until = state.now.saturating_add(delay);
            state.suspend(rank, Doing::Held(until));
        }
        self.outcome(rank, self.own[rank].bell.listen().await)
    }

    pub(crate) async fn split(
        &self,
        seat: Seat,
        identity: &Identity,
        call: &mut Call<'_>,
        number: u64,
    ) -> Result<Option<Child>> {
        self.lock().ranks[identity.world_rank()].choice = call.split_choice();
        self.run(seat, identity, std::slice::from_mut(call), number).await?;
        Ok(self.lock().ranks[identity.world_rank()].child.take())
    }

    pub(crate) async fn shrink(&self, seat: Seat, identity: &Identity) -> Result<Child> {
        let rank = identity.world_rank();
        {
            let mut state = self.lock();
            state.may_call(rank)?;
            state.comm(seat.comm).shrinking = Some(identity.clone());
            state.suspend(rank, Doing::Shrinking(seat.comm));
        }
        self.outcome(rank, self.own[rank].bell.listen().await)?;
        Ok(self.lock().ranks[rank].child.take().expect("a rank that has shrunk has a child"))
    }
}

impl Locked<'_> {
    fn may_call(&self, rank: usize) -> Result<()> {
        match (&self.ranks[rank].fate, self.ranks[rank].doing) {
            (Some(fate), _) => Err(fate.clone()),
            (None, Doing::Running) => Ok(()),
            (None, Doing::Finished) => {
                Err(Error::Invalid(format!("rank {rank} made a call after its closure had returned")))
            }
            (None, _) => Err(Error::Invalid(format!(
                "a wrapper on rank {rank} made a call before its last had completed"
            ))),
        }
    }

    fn enter(
        &mut self,
        seat: Seat,
        identity: &Identity,
        calls: &mut [Call<'_>],
        split: u64,
        post: fn(&mut Call<'_>) -> Post,
    ) -> Result<()> {
        let rank = identity.world_rank();
        self.may_call(rank)?;
        if let Some(cause) = self.comm(seat.comm).broken.clone() {
            return Err(self.interrupt(rank, calls[0].signature(), &cause));
        }
        self.suspend(rank, Doing::Calling(self.now));
        let index = self.world.own[rank].started.load(Relaxed).saturating_sub(1);
        let me = &mut self.ranks[rank];
        (me.timeout, me.index) = (calls[0].timeout(), index);
        me.posts.clear();
        me.posts.extend(calls.iter_mut().map(post));
        match calls[0].signature().op.is_transfer() {
            true => self.enter_transfers(seat, rank, calls),
            false => self.enter_collective(seat, identity, &calls[0], split),
        }
        Ok(())
    }

    fn enter_transfers(&mut self, seat: Seat, rank: usize, calls: &[Call<'_>]) {
        let mut pairs = std::mem::take(&mut self.pairs);
        let done =
            self.matcher.enter_transfers(seat, calls.iter().map(|call| call.signature().clone()), &mut pairs);
        let mut outcome = Ok(());
        for pair in pairs.drain(..) {
            let (me, peer, engine) = (&self.ranks[rank], &self.ranks[pair.peer], &*self.world.engine);
            // A rank that is stuck for good has taken its buffers back.
            let moved = match &peer.fate {
                Some(fate) => Err(fate.clone()),
                None => engine.between(&[rank, pair.peer], &mut || {
                    mover::transfer(engine, &me.posts[pair.index], &peer.posts[pair.peer_index])
                }),
            };
            if pair.peer_done && !peer.frozen {
                self.release(pair.peer, moved.clone());
            }
            outcome = outcome.and(moved);
        }
        self.pairs = pairs;
        if done {
            self.release(rank, outcome.clone());
        }
        if let Err(cause) = outcome {
            self.taint(rank, &cause);
            self.break_comm(seat.comm, &cause);
        }
    }

    fn enter_collective(&mut self, seat: Seat, identity: &Identity, call: &Call<'_>, split: u64) {
        let call = call.signature();
        if self.matcher.enter_collective(seat, call.clone()).is_none() {
            return;
        }
        let (members, engine) = (identity.members(), &*self.world.engine);
        let shuffled = self.world.schedule.as_ref().filter(|_| call.op.reduces());
        let order = shuffled.map(|schedule| schedule.order(identity.name(), members.len()));
        let posts: Vec<_> = members.iter().map(|&member| &self.ranks[member].posts[0]).collect();
        let outcome =
            engine.between(members, &mut || mover::collective(engine, call, &posts, order.as_deref()));
        if call.op == Op::Split {
            self.add_children(identity, split);
        }
        members.iter().for_each(|&member| self.release(member, outcome.clone()));
    }

    fn add_children(&mut self, parent: &Identity, split: u64) {
        let mut colors: BTreeMap<usize, Vec<(usize, usize)>> = BTreeMap::new();
        for (rank, &member) in parent.members().iter().enumerate() {
            if let Some((color, key)) = self.ranks[member].choice {
                colors.entry(color).or_default().push((key, rank));
            }
        }
        for (color, mut keys) in colors {
            keys.sort_unstable();
            let ranks: Vec<_> = keys.into_iter().map(|(_, rank)| rank).collect();
            self.add_child(parent, parent.child_name(split, color), &ranks);
        }
    }
}
