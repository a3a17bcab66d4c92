//! Collectives. Each is one or more *pulls*: the members expose their inputs, and each reads what it needs.
//!
//! An input is one block, or a block for each member. A pull goes through the blocks a chunk at a time,
//! one step a chunk, and takes them whole if no member has to stage. Staged data stays valid by itself for
//! a step. Direct data is its owner's buffer, so one more step holds the owner until all have read it.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use rankwise_core::derive::Rounds;
use rankwise_core::reduce::{Reduction, STREAM_BYTES};
use rankwise_core::{Call, Op, Result, Span, Stamp};

use crate::cache::{self, Way};
use crate::group::Group;
use crate::signal::Word;

/// A post's source, unless it is the offset of direct data.
const STAGED: u64 = u64::MAX;
const NOTHING: u64 = u64::MAX - 1;
/// Set beside an offset if the data stays as it is for the whole call.
const STAYS: u64 = 1 << 62;

/// Up to this many bytes, copying is quicker than the step that direct data adds.
const COPY_UP_TO: usize = 2048;
/// Up to this many bytes from all peers, every member of an all-reduce reduces the whole buffer. Above,
/// each reduces a share and then fetches the others'.
const WHOLE_UP_TO: usize = 16 << 10;
/// Up to this many bytes, two members whose inputs stay reduce each other's shares too. That reads no more of
/// the peer than fetching its result, and leaves the outputs in their owners' caches alone.
const BOTH_SHARES_UP_TO: usize = 4 << 20;

/// What a member puts up for a pull.
#[derive(Clone, Copy)]
struct Offer {
    /// This member's input; empty if it has none.
    input: Span,
    /// The length of the longest block of any member, which is also the distance between two.
    block: usize,
    /// Whether inputs have a block for each member. The last blocks may be short.
    by_member: bool,
    exposure: Exposure,
}

/// For how long peers may read an input where it is.
#[derive(Clone, Copy, PartialEq)]
enum Exposure {
    Never,
    /// In this pull.
    Pull,
    /// For the rest of the call.
    Call,
}

/// What one collective keeps over its steps.
struct Run<'a> {
    call: &'a Call<'a>,
    /// Called while the first post travels.
    note: Option<&'a mut dyn FnMut(&Call<'_>)>,
    stamp: Stamp,
    /// That of all members together.
    merged: Stamp,
    /// The bytes that a member stages in the coming step, if it does.
    staged: usize,
    /// Whether a member's buffer may have been read since the last step.
    must_close: bool,
    /// Whether one has been during this call.
    was_direct: bool,
}

impl Run<'_> {
    #[inline(always)]
    fn reduction(&self) -> Reduction {
        Reduction::new(self.call.signature().dtype, self.call.signature().reduce)
    }
}

/// The part of `range` that lies below `len`.
#[inline]
fn clip(range: &Range<usize>, len: usize) -> Range<usize> {
    range.start.min(len)..range.end.min(len)
}

impl Group {
    /// Posts the next step, whose staged data is in place.
    #[inline(always)]
    fn post(&mut self, run: &Run<'_>, source: u64) {
        self.step += 1;
        let post = self.own.post(self.step);
        post.describe(run.stamp, source);
        post.flag.post(self.step);
    }

    /// Waits for all posts of the step, and checks that they agree. Says whether any member stages.
    #[inline(always)]
    fn meet(&mut self, run: &mut Run<'_>) -> Result<bool> {
        let (step, mut stamp) = (self.step, run.stamp);
        let has_come = |group: &Group, peer: usize| {
            let post = group.members[peer].board.post(step);
            // Small data may reach into the next line, which would otherwise be asked for only after the flag.
            (run.staged > 32).then(|| cache::fetch(std::ptr::from_ref(post).wrapping_add(1).cast()));
            post.flag.posted() == step
        };
        // These loads travel while this rank's own post does; the fence in `wake` would hold them back.
        let all_have_come = self.identity.peers().fold(true, |all, peer| all & has_come(self, peer));
        self.wake(self.identity.peers());
        if let Some(note) = run.note.take() {
            note(run.call);
        }
        let own = self.own.post(step).source.load(Relaxed);
        let (mut staged, mut direct) = (own == STAGED, own < NOTHING);
        for peer in self.identity.peers() {
            if !all_have_come {
                self.wait(Some(peer), |group| has_come(group, peer))?;
            }
            let post = self.members[peer].board.post(step);
            stamp.merge(post.stamp());
            let source = post.source.load(Relaxed);
            (staged, direct) = (staged | (source == STAGED), direct | (source < NOTHING));
        }
        (run.must_close, run.was_direct) = (direct, run.was_direct | direct);
        run.staged = 0;
        run.merged = stamp;
        stamp.verdict(run.call.signature()).map(|()| staged)
    }

    /// A step without data.
    #[inline(always)]
    fn pause(&mut self, run: &mut Run<'_>, source: u64) -> Result<bool> {
        self.post(run, source);
        self.meet(run)
    }

    /// The address of `len` bytes from `start` of the direct data at `source`.
    #[inline(always)]
    fn locate(&self, source: u64, start: usize, len: usize) -> Result<*const u8> {
        self.host.arena.at((source & !STAYS).saturating_add(start as u64), len)
    }

    /// Exposes `offer`, and calls `take` with each chunk: its range within a block, and for each member the
    /// address of that range in the block for this rank. Those are readable for the range's length, but
    /// hold nothing of use for a member without an input or past the end of a short block.
    #[inline(always)]
    fn pull(
        &mut self,
        run: &mut Run<'_>,
        offer: Offer,
        mut take: impl FnMut(&[*const u8], Range<usize>),
    ) -> Result<()> {
        let Offer { input, block, by_member, exposure } = offer;
        let (rank, blocks) = (self.identity.rank(), if by_member { self.identity.size() } else { 1 });
        let mine = if by_member { rank } else { 0 };
        let chunk =
            if block * blocks <= self.layout.room { block } else { self.layout.room / blocks / 64 * 64 };
        let source = match self.host.arena.offset_of(input) {
            _ if input.len == 0 => NOTHING,
            Some(offset) if exposure != Exposure::Never && block * blocks > COPY_UP_TO => {
                offset as u64 | if exposure == Exposure::Call { STAYS } else { 0 }
            }
            _ => STAGED,
        };
        if source == STAGED {
            self.make_room(chunk * blocks)?;
        }
        let mut start = 0;
        while start < block {
            let mut range = start..block.min(start + chunk);
            let stage = self.own.staged(self.step + 1, chunk * blocks);
            for index in (0..blocks).filter(|&index| source == STAGED && (index != rank || !by_member)) {
                let part =
                    input.slice(clip(&(index * block + range.start..index * block + range.end), input.len));
                // SAFETY: the part is in the borrowed input, and at most a chunk, of which the stage has `blocks`.
                unsafe { std::ptr::copy_nonoverlapping(part.ptr, stage.add(index * chunk), part.len) };
            }
            run.staged = if source < NOTHING { 0 } else { chunk * blocks };
            if !self.pause(run, source)? {
                range.end = block;
            }
            for peer in self.identity.peers() {
                let board = &self.members[peer].board;
                self.sources.0[peer] = match board.post(self.step).source.load(Relaxed) {
                    // A peer that changes its post must not send this rank past the end of its stage.
                    STAGED if range.len() <= chunk => {
                        board.staged(self.step, chunk * blocks).wrapping_add(mine * chunk)
                    }
                    STAGED | NOTHING => self.host.arena.at(0, range.len())?,
                    offset => self.locate(offset, mine * block + start, range.len())?,
                };
            }
            self.sources.0[rank] = input.ptr.wrapping_add(mine * block + start);
            start = range.end;
            take(&self.sources.0, range);
        }
        Ok(())
    }

    /// Pulls `offer` and reduces this rank's block of all inputs into `output`, which may be short or empty.
    #[inline(always)]
    fn pull_reduced(&mut self, run: &mut Run<'_>, offer: Offer, output: Span) -> Result<()> {
        let (reduction, threads) = (run.reduction().streaming(output.len >= STREAM_BYTES), self.host.threads);
        self.pull(run, offer, |sources, range| {
            let part = output.slice(clip(&range, output.len));
            // SAFETY: the sources are readable for the part, which is this rank's own input or apart from all.
            unsafe { reduction.run_raw(sources, part.ptr, part.len, threads) };
        })
    }

    /// Pulls `offer` and copies this rank's block of each member's input to where `place` says.
    #[inline(always)]
    fn pull_copied(
        &mut self,
        run: &mut Run<'_>,
        offer: Offer,
        way: Way,
        place: impl Fn(usize) -> Span,
    ) -> Result<()> {
        let rank = self.identity.rank();
        self.pull(run, offer, |sources, range| {
            // Each starts at its own rank, so that not all read one member at once.
            for turn in rank..rank + sources.len() {
                let member = if turn < sources.len() { turn } else { turn - sources.len() };
                let place = place(member);
                // SAFETY: the source is readable for the part, which is this rank's own input or apart from all.
                unsafe { way.copy(sources[member], place.slice(clip(&range, place.len))) };
            }
        })
    }

    #[inline(always)]
    fn all_reduce(&mut self, run: &mut Run<'_>, input: Span, output: Span) -> Result<()> {
        if input.len * (self.identity.size() - 1) > WHOLE_UP_TO {
            return self.all_reduce_in_shares(run, input, output);
        }
        // In place, this rank would overwrite what its peers still read.
        let exposure = if input.ptr == output.ptr { Exposure::Never } else { Exposure::Pull };
        self.pull_reduced(run, Offer { input, block: input.len, by_member: false, exposure }, output)
    }

    fn all_reduce_in_shares(&mut self, run: &mut Run<'_>, input: Span, output: Span) -> Result<()> {
        let (rank, size) = (self.identity.rank(), self.identity.size());
        let stays = size == 2 && input.ptr != output.ptr && input.len <= BOTH_SHARES_UP_TO;
        let exposure = if stays { Exposure::Call } else { Exposure::Pull };

        // A segment's shares are still in their owners' caches when the others fetch them.
        let segment = self.layout.room * size;
        for range in (0..input.len).step_by(segment).map(|start| start..input.len.min(start + segment)) {
            let (input, output) = (input.slice(range.clone()), output.slice(range));
            let block = input.len.div_ceil(size).next_multiple_of(64);
            let range_of = |member: usize| clip(&(member * block..(member + 1) * block), output.len);
            let share = |member: usize| output.slice(range_of(member));
            self.pull_reduced(run, Offer { input, block, by_member: true, exposure }, share(rank))?;
            if !(stays && self.reduce_peers_share(run, input, output, range_of(1 - rank))?) {
                let result = Offer { input: share(rank), block, by_member: false, exposure: Exposure::Pull };
                self.pull_copied(run, result, Way::System, share)?;
            }
        }
        Ok(())
    }

    /// Reduces `range` of the inputs of two members, if both have just posted that those stay. Says whether.
    fn reduce_peers_share(
        &self,
        run: &Run<'_>,
        input: Span,
        output: Span,
        range: Range<usize>,
    ) -> Result<bool> {
        let posted = [0, 1].map(|member| self.members[member].board.post(self.step).source.load(Relaxed));
        if !posted.iter().all(|source| (STAYS..NOTHING).contains(source)) {
            return Ok(false);
        }
        let (peer, part) = (1 - self.identity.rank(), output.slice(range.clone()));
        let mut sources = [input.slice(range.clone()).ptr.cast_const(); 2];
        sources[peer] = self.locate(posted[peer], range.start, part.len)?;
        let reduction = run.reduction();
        // SAFETY: both sources are readable for the part, and the call is not in place.
        unsafe { reduction.run_raw(&sources, part.ptr, part.len, self.host.threads) };
        Ok(true)
    }

    #[inline]
    pub(crate) fn run_collective(
        &mut self,
        call: &mut Call<'_>,
        note: &mut dyn FnMut(&Call<'_>),
    ) -> Result<()> {
        call.require_host()?;
        let ((input, output), signature) = (call.spans(), call.signature());
        let (op, root, block) = (signature.op, signature.root, signature.count * signature.dtype.size());
        let mut run = Run {
            call,
            note: Some(note),
            stamp: call.stamp(),
            merged: Stamp::default(),
            staged: 0,
            must_close: false,
            was_direct: false,
        };
        let by_member = matches!(op, Op::ReduceScatter | Op::Scatter | Op::AllToAll);
        let offer = Offer { input, block, by_member, exposure: Exposure::Pull };
        let way = Way::to_output(block, output.len);
        let block_of =
            |member: usize| output.slice(clip(&(member * block..(member + 1) * block), output.len));
        match op {
            Op::AllToAllV => {
                self.pause(&mut run, NOTHING)?;
                let identity = self.identity.clone();
                let mut rounds = Rounds::new(call, &identity, None)?;
                return rounds.next()?.map_or(Ok(()), |mut transfers| self.run_transfers(&mut transfers));
            }
            Op::AllGatherV if output.len > 0 => {
                let places: Vec<_> = call.blocks().map(|(_, place)| output.slice(place)).collect();
                let block = places.iter().map(|place| place.len).max().unwrap_or(0);
                self.pull_copied(&mut run, Offer { block, ..offer }, way, |member| places[member])?;
            }
            _ if block == 0 => _ = self.pause(&mut run, NOTHING)?,
            Op::AllReduce => self.all_reduce(&mut run, input, output)?,
            Op::Reduce | Op::ReduceScatter => self.pull_reduced(&mut run, offer, output)?,
            Op::Broadcast | Op::Scatter => {
                self.pull_copied(
                    &mut run,
                    offer,
                    way,
                    |member| if member == root { output } else { Span::EMPTY },
                )?
            }
            _ => self.pull_copied(&mut run, offer, way, block_of)?,
        }
        if run.must_close {
            self.pause(&mut run, NOTHING)?;
        }
        self.identity
            .peers()
            .filter(|_| run.was_direct)
            .try_for_each(|peer| self.check_stayed(peer, self.step))?;
        let merged = run.merged;
        call.agree(merged)
    }
}
