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
use rankwise_core::{Call, Op, Result, Signature, Span, Stamp};

use crate::group::Group;
use crate::signal::Word;

/// A post's source, unless it is the offset of direct data.
const STAGED: u64 = u64::MAX;
const NOTHING: u64 = u64::MAX - 1;

/// Up to this many bytes, copying is quicker than the step that direct data adds.
const COPY_UP_TO: usize = 2048;
/// Up to this many bytes from all peers, every member of an all-reduce reduces the whole buffer. Above,
/// each reduces a share and then fetches the others'.
const WHOLE_UP_TO: usize = 16 << 10;

/// What a member puts up for a pull.
#[derive(Clone, Copy)]
struct Offer {
    /// This member's input; empty if it has none.
    input: Span,
    /// The length of the longest block of any member, which is also the distance between two.
    block: usize,
    /// Whether inputs have a block for each member. The last blocks may be short.
    by_member: bool,
    /// Whether peers may read `input` where it is.
    direct: bool,
}

/// What one collective keeps over its steps.
struct Run<'a> {
    call: &'a Signature,
    stamp: Stamp,
    /// That of all members together.
    merged: Stamp,
    /// Whether a member's buffer may have been read since the last step.
    must_close: bool,
    /// Whether one has been during this call.
    was_direct: bool,
}

/// The part of `range` that lies below `len`.
#[inline]
fn clip(range: &Range<usize>, len: usize) -> Range<usize> {
    range.start.min(len)..range.end.min(len)
}

/// # Safety
/// `from` is readable for the length of `to`, which is writable, and the two are the same or apart.
#[inline]
unsafe fn copy(from: *const u8, to: Span) {
    if from != to.ptr {
        // SAFETY: by the caller's promise.
        unsafe { std::ptr::copy_nonoverlapping(from, to.ptr, to.len) };
    }
}

impl Group {
    /// Posts the next step, whose staged data is in place.
    #[inline]
    fn post(&mut self, run: &Run<'_>, source: u64) {
        self.step += 1;
        let post = self.own.post(self.step);
        post.describe(run.stamp, source);
        post.flag.post(self.step);
    }

    /// Waits for all posts of the step, and checks that they agree. Says whether any member stages.
    #[inline]
    fn meet(&mut self, run: &mut Run<'_>) -> Result<bool> {
        let (step, mut stamp) = (self.step, run.stamp);
        let has_come =
            |group: &Group, peer: usize| group.members[peer].board.post(step).flag.posted() == step;
        // These loads travel while this rank's own post does; the fence in `wake` would hold them back.
        let all_have_come = self.identity.peers().fold(true, |all, peer| all & has_come(self, peer));
        self.wake(self.identity.peers());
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
        run.merged = stamp;
        stamp.verdict(run.call).map(|()| staged)
    }

    /// A step without data.
    #[inline]
    fn pause(&mut self, run: &mut Run<'_>, source: u64) -> Result<bool> {
        self.post(run, source);
        self.meet(run)
    }

    /// Exposes `offer`, and calls `take` with each chunk: its range within a block, and for each member the
    /// address of that range in the block for this rank. Those are readable for the range's length, but
    /// hold nothing of use for a member without an input or past the end of a short block.
    #[inline]
    fn pull(
        &mut self,
        run: &mut Run<'_>,
        offer: Offer,
        mut take: impl FnMut(&[*const u8], Range<usize>),
    ) -> Result<()> {
        let Offer { input, block, by_member, direct } = offer;
        let (rank, blocks) = (self.identity.rank(), if by_member { self.identity.size() } else { 1 });
        let mine = if by_member { rank } else { 0 };
        let chunk =
            if block * blocks <= self.layout.room { block } else { self.layout.room / blocks / 64 * 64 };
        let source = match self.host.arena.offset_of(input) {
            _ if input.len == 0 => NOTHING,
            Some(offset) if direct && block * blocks > COPY_UP_TO => offset as u64,
            _ => STAGED,
        };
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
                    offset => self
                        .host
                        .arena
                        .at(offset.saturating_add((mine * block + start) as u64), range.len())?,
                };
            }
            self.sources.0[rank] = input.ptr.wrapping_add(mine * block + start);
            start = range.end;
            take(&self.sources.0, range);
        }
        Ok(())
    }

    /// Pulls `offer` and reduces this rank's block of all inputs into `output`, which may be short or empty.
    #[inline]
    fn pull_reduced(&mut self, run: &mut Run<'_>, offer: Offer, output: Span, stream: bool) -> Result<()> {
        let (reduction, threads) =
            (Reduction::new(run.call.dtype, run.call.reduce).streaming(stream), self.host.threads);
        self.pull(run, offer, |sources, range| {
            let part = output.slice(clip(&range, output.len));
            // SAFETY: the sources are readable for the part, which is this rank's own input or apart from all.
            unsafe { reduction.run_raw(sources, part.ptr, part.len, threads) };
        })
    }

    /// Pulls `offer` and copies this rank's block of each member's input to where `place` says.
    #[inline]
    fn pull_copied(&mut self, run: &mut Run<'_>, offer: Offer, place: impl Fn(usize) -> Span) -> Result<()> {
        let rank = self.identity.rank();
        self.pull(run, offer, |sources, range| {
            // Each starts at its own rank, so that not all read one member at once.
            for member in (rank..sources.len()).chain(0..rank) {
                let place = place(member);
                // SAFETY: the source is readable for the part, which is this rank's own input or apart from all.
                unsafe { copy(sources[member], place.slice(clip(&range, place.len))) };
            }
        })
    }

    fn all_reduce(&mut self, run: &mut Run<'_>, input: Span, output: Span) -> Result<()> {
        let (rank, size, bytes) = (self.identity.rank(), self.identity.size(), input.len);
        // In place, this rank would overwrite what its peers still read.
        let whole = Offer { input, block: bytes, by_member: false, direct: input.ptr != output.ptr };
        let is_direct = whole.direct && self.host.arena.offset_of(input).is_some();
        let stream = bytes >= STREAM_BYTES;
        // Two ranks read as much either way, and one pass writes each output line once.
        if bytes * (size - 1) <= WHOLE_UP_TO
            || size == 2 && stream && !self.pause(run, if is_direct { NOTHING } else { STAGED })?
        {
            return self.pull_reduced(run, whole, output, stream);
        }
        // A segment's shares are still in their owners' caches when the others fetch them.
        let segment = self.layout.room * size;
        for start in (0..bytes).step_by(segment) {
            let range = start..bytes.min(start + segment);
            let (input, output) = (input.slice(range.clone()), output.slice(range));
            let block = input.len.div_ceil(size).next_multiple_of(64);
            let share =
                |member: usize| output.slice(clip(&(member * block..(member + 1) * block), output.len));
            self.pull_reduced(
                run,
                Offer { input, block, by_member: true, direct: true },
                share(rank),
                false,
            )?;
            self.pull_copied(
                run,
                Offer { input: share(rank), block, by_member: false, direct: true },
                share,
            )?;
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn run_collective(&mut self, call: &mut Call<'_>) -> Result<()> {
        call.is_on_host()?;
        let ((input, output), signature) = (call.spans(), call.signature());
        let (op, root, block) = (signature.op, signature.root, signature.count * signature.dtype.size());
        let mut run = Run {
            call: signature,
            stamp: call.stamp(),
            merged: Stamp::default(),
            must_close: false,
            was_direct: false,
        };
        let by_member = matches!(op, Op::ReduceScatter | Op::Scatter | Op::AllToAll);
        let offer = Offer { input, block, by_member, direct: true };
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
                self.pull_copied(&mut run, Offer { block, ..offer }, |member| places[member])?;
            }
            _ if block == 0 => _ = self.pause(&mut run, NOTHING)?,
            Op::AllReduce => self.all_reduce(&mut run, input, output)?,
            Op::Reduce | Op::ReduceScatter => {
                self.pull_reduced(&mut run, offer, output, output.len >= STREAM_BYTES)?
            }
            Op::Broadcast | Op::Scatter => {
                self.pull_copied(&mut run, offer, |member| if member == root { output } else { Span::EMPTY })?
            }
            _ => self.pull_copied(&mut run, offer, block_of)?,
        }
        if run.must_close {
            self.pause(&mut run, NOTHING)?;
        }
        self.identity
            .peers()
            .filter(|_| run.was_direct)
            .try_for_each(|peer| self.check_stayed(peer, self.step))?;
        call.agree(run.merged)
    }
}
