//! Collectives and `split`, made of transfers, for backends that lack them.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;

use crate::call::{Buffers, NO_SPANS};
use crate::device::copy;
use crate::reduce::{Reduction, Threads};
use crate::{
    Call, Communicator, Device, Distance, Error, Fence, HostMemory, Identity, Op, Result, Signature, Span,
    Stamp,
};

/// The bytes of all members' inputs that a rank reduces at a time.
const SCRATCH: usize = 2 << 20;

/// For a collective that only moves data: what goes to each member, and what comes from it. This rank's
/// own pair is a copy, or one span twice.
pub fn routes(call: &Call<'_>, rank: usize) -> impl Iterator<Item = (Span, Span)> + use<> {
    let (Signature { op, root, .. }, (input, output)) = (call.signature(), call.spans());
    let (op, root) = (*op, *root);
    let only = |wanted: bool, span: Span| if wanted { span } else { Span::EMPTY };
    let block = |wanted: bool, span: Span, range| if wanted { span.slice(range) } else { Span::EMPTY };
    call.blocks().enumerate().map(move |(member, (sent, received))| match op {
        Op::Broadcast => (input, only(member == root, output)),
        Op::AllGather | Op::AllGatherV | Op::Split => (input, output.slice(received)),
        Op::Gather => (only(member == root, input), block(rank == root, output, received)),
        Op::Scatter => (block(rank == root, input, sent), only(member == root, output)),
        Op::AllToAll | Op::AllToAllV => (input.slice(sent), output.slice(received)),
        Op::AllReduce | Op::Reduce | Op::ReduceScatter | Op::Barrier | Op::Send | Op::Recv => {
            (Span::EMPTY, Span::EMPTY)
        }
    })
}

/// A collective as rounds of transfers. Run each round that [`Rounds::next`] gives as one group.
///
/// The members must already be known to agree. Each block moves directly to where it is needed. In a
/// reduction each member reduces a share, a segment a round, in rank order: so it has the simulator's bits.
pub struct Rounds<'c, 'a> {
    call: &'c mut Call<'a>,
    identity: &'c Identity,
    device: Option<&'c dyn Device>,
    /// The peers' inputs to the current segment of this rank's share.
    scratch: Vec<u8>,
    round: usize,
}

impl<'c, 'a> Rounds<'c, 'a> {
    /// Plans `call`. `device` copies a rank's own block when that is in device memory.
    pub fn new(
        call: &'c mut Call<'a>,
        identity: &'c Identity,
        device: Option<&'c dyn Device>,
    ) -> Result<Self> {
        call.require_collective_of(identity)?;
        if call.signature().op.reduces() {
            call.require_host()?;
        }
        Ok(Rounds { call, identity, device, scratch: Vec::new(), round: 0 })
    }

    /// The bytes of the input that `member` reduces.
    fn share(&self, member: usize) -> Range<usize> {
        let Signature { op, count, dtype, root, .. } = *self.call.signature();
        let edge = |member: usize| match op {
            Op::ReduceScatter => count * member,
            Op::Reduce => count * usize::from(member > root),
            _ => (count.div_ceil(self.identity.size()) * member).min(count),
        };
        edge(member) * dtype.size()..edge(member + 1) * dtype.size()
    }

    /// The part of that which arrives in `round`.
    fn segment(&self, member: usize, round: usize) -> Range<usize> {
        let (share, step) = (self.share(member), (SCRATCH / self.identity.size()).next_multiple_of(16 << 10));
        (share.start + round * step).min(share.end)..(share.start + (round + 1) * step).min(share.end)
    }

    /// Reduces this rank's segment of `round`, and gives the result.
    fn reduce(&mut self, round: usize) -> Span {
        let (Signature { op, dtype, reduce, .. }, rank) = (self.call.signature(), self.identity.rank());
        let ((input, output), segment) = (self.call.spans(), self.segment(rank, round));
        let of_peer = |member: usize| self.scratch.as_ptr().wrapping_add(member * segment.len());
        let mut inputs: Vec<_> = (0..self.identity.size()).map(of_peer).collect();
        inputs[rank] = input.slice(segment.clone()).ptr;
        let origin = if *op == Op::AllReduce { 0 } else { self.share(rank).start };
        let target = output.slice(segment.start - origin..segment.end - origin);
        // SAFETY: each input is as long as the target, which is this rank's input or apart from all.
        unsafe { Reduction::new(*dtype, *reduce).run_raw(&inputs, target.ptr, target.len, Threads::One) };
        target
    }

    /// The round of a reduction: the results of the last segment, and the inputs of the next.
    fn reduction_routes(&mut self, round: usize) -> Vec<(usize, (Span, Span))> {
        let (input, output) = self.call.spans();
        let mut routes = Vec::new();
        if let Some(last) = round.checked_sub(1) {
            let result = self.reduce(last);
            let peers = self.identity.peers().filter(|_| self.call.signature().op == Op::AllReduce);
            routes.extend(peers.map(|peer| (peer, (result, output.slice(self.segment(peer, last))))));
        }
        let len = self.segment(self.identity.rank(), round).len();
        self.scratch.resize(len * self.identity.size(), 0);
        let scratch = Span::of_mut(&mut self.scratch);
        routes.extend(self.identity.peers().map(|peer| {
            (peer, (input.slice(self.segment(peer, round)), scratch.slice(peer * len..(peer + 1) * len)))
        }));
        routes
    }

    /// The next group of transfers, once the last is complete; `None` when the collective is.
    #[allow(clippy::should_implement_trait, reason = "the items borrow from `self`")]
    pub fn next(&mut self) -> Result<Option<Vec<Call<'_>>>> {
        let (round, rank, signature) = (self.round, self.identity.rank(), self.call.signature());
        self.round += 1;
        let routes = match round.checked_sub(1) {
            // No share is longer than the root's, which is rank 0 where there is no root.
            Some(last) if !signature.op.reduces() || self.segment(signature.root, last).is_empty() => {
                return Ok(None);
            }
            _ if signature.op.reduces() => self.reduction_routes(round),
            _ => {
                let mut routes: Vec<_> = routes(self.call, rank).enumerate().collect();
                let (_, (from, to)) = routes.remove(rank);
                // SAFETY: both are parts of the borrowed call, and are the same block or apart.
                unsafe { copy(self.device, from, to) }?;
                routes
            }
        };
        let moves = routes
            .into_iter()
            .flat_map(|(peer, (send, recv))| [(Op::Recv, recv, peer), (Op::Send, send, peer)]);
        // SAFETY: the spans are borrowed through `self`, and those that are written overlap no other.
        let calls = moves
            .filter(|(_, span, _)| span.len > 0)
            .map(|(op, span, peer)| unsafe { self.call.transfer(op, span, peer) });
        Ok(Some(calls.collect()))
    }
}

/// Fails unless all members make the same call. A barrier too.
async fn agree<C: Communicator + ?Sized>(comm: &C, call: &Call<'_>) -> Result<()> {
    let identity = comm.identity();
    let mut stamp = call.stamp();
    let mut words = vec![stamp.to_words(); identity.size()];
    let all = Span::of_mut(&mut words);
    let of = |member: usize| all.slice(member * 16..(member + 1) * 16);
    let moves =
        identity.peers().flat_map(|peer| [(Op::Recv, of(peer), peer), (Op::Send, of(identity.rank()), peer)]);
    // SAFETY: `words` outlives the transfers, and each receive has its own part of it.
    let mut calls: Vec<_> = moves.map(|(op, span, peer)| unsafe { call.transfer(op, span, peer) }).collect();
    comm.transfer(&mut calls).await?;
    drop(calls);
    identity.peers().for_each(|peer| stamp.merge(Stamp::from_words(words[peer])));
    stamp.verdict(call.signature())
}

/// Runs any collective with `comm`'s transfers.
pub async fn collective<C: Communicator + ?Sized>(comm: &C, call: &mut Call<'_>) -> Result<()> {
    call.require_collective_of(comm.identity())?;
    agree(comm, call).await?;
    let mut rounds = Rounds::new(call, comm.identity(), comm.device().map(|device| &**device))?;
    while let Some(mut calls) = rounds.next()? {
        comm.transfer(&mut calls).await?;
    }
    Ok(())
}

/// A member's arguments to `split`, as they travel.
pub(crate) fn encode_choice(color: Option<usize>, key: usize) -> [u64; 3] {
    [u64::from(color.is_some()), color.unwrap_or(0) as u64, key as u64]
}

/// The all-gather of a split, with room for every member's choice in `table`.
pub fn choices<'b>(call: &'b Call<'_>, identity: &Identity, table: &'b mut Vec<u64>) -> Result<Call<'b>> {
    table.resize(3 * identity.size(), 0);
    let mut all =
        Call::new(call.signature().clone(), (identity.rank(), identity.size()), call.manner, NO_SPANS);
    let buffers = Buffers::apart(call.input::<u64>()?.into(), table.as_mut_slice().into());
    all.fit(buffers, identity.members()).map_err(|fault| Error::Invalid(fault.cause))?;
    Ok(all)
}

/// This rank's child from the gathered `table`, with its members' ranks in the parent.
pub fn child(parent: &Identity, table: &[u64], number: u64) -> Option<(Identity, Vec<usize>)> {
    let table = table.as_chunks::<3>().0;
    let [1, color, _] = table[parent.rank()] else { return None };
    let mut ranks: Vec<_> = (0..table.len()).filter(|&rank| table[rank][..2] == [1, color]).collect();
    ranks.sort_by_key(|&rank| table[rank][2]);
    Some((parent.child(parent.child_name(number, color as usize), &ranks)?, ranks))
}

pub(crate) async fn split<C: Communicator + ?Sized>(
    parent: Arc<C>,
    call: &mut Call<'_>,
    number: u64,
) -> Result<Option<Arc<dyn Communicator>>> {
    let mut table = Vec::new();
    parent.collective(&mut choices(call, parent.identity(), &mut table)?).await?;
    let Some((identity, ranks)) = child(parent.identity(), &table, number) else { return Ok(None) };
    Ok(Some(Arc::new(Subgroup { parent, identity, ranks })))
}

/// A communicator of some of the parent's members. A rank is in one call at a time, so the two can
/// share their transfers.
struct Subgroup<C: ?Sized> {
    parent: Arc<C>,
    identity: Identity,
    /// The members' ranks in the parent.
    ranks: Vec<usize>,
}

#[async_trait]
impl<C: Communicator + ?Sized> Communicator for Subgroup<C> {
    fn identity(&self) -> &Identity {
        &self.identity
    }

    async fn transfer(&self, calls: &mut [Call<'_>]) -> Result<()> {
        let on_parent = calls.iter_mut().map(|call| {
            let peer = self.ranks[call.signature().peer];
            call.on_parent(self.parent.identity(), peer)
        });
        self.parent.transfer(&mut on_parent.collect::<Vec<_>>()).await
    }

    async fn split(
        self: Arc<Self>,
        call: &mut Call<'_>,
        number: u64,
    ) -> Result<Option<Arc<dyn Communicator>>> {
        split::<dyn Communicator>(self, call, number).await
    }

    fn is_blocking(&self) -> bool {
        self.parent.is_blocking()
    }

    fn enqueues(&self) -> bool {
        self.parent.enqueues()
    }

    fn distance(&self, peer: usize) -> Distance {
        self.parent.distance(peer)
    }

    fn recent_calls(&self) -> Option<String> {
        self.parent.recent_calls()
    }

    fn alloc(&self, bytes: usize) -> Result<HostMemory> {
        self.parent.alloc(bytes)
    }

    fn device(&self) -> Option<&Arc<dyn Device>> {
        self.parent.device()
    }

    fn fence(&self) -> Option<Fence> {
        self.parent.fence()
    }

    fn check(&self) -> Result<()> {
        self.parent.check()
    }

    fn abort(&self, error: &Error) {
        self.parent.abort(error);
    }
}
