//! Sends and receives.
//!
//! A message goes in *pieces*, each with its own post. Direct data and small data are one piece; other
//! data is staged in a ring that the sender makes for a peer when it first needs it. A send is complete
//! when its receiver has taken its last piece.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::Relaxed;

use rankwise_core::{Call, Op, Result, Span, Stamp};

use crate::board::{INLINE, PIECES};
use crate::cache::Way;
use crate::group::Group;
use crate::signal::Word;

/// The most bytes of a staged piece.
const PIECE: usize = 64 << 10;
/// Set in a post's source if the piece is the rest of the message, in the sender's own buffer.
const DIRECT: u64 = 1 << 63;

/// This rank's traffic with one peer.
#[derive(Default)]
pub(crate) struct Channel {
    sent: u64,
    taken: u64,
    /// Which of the group's pages is the ring.
    ring: Option<usize>,
}

/// The calls that go one way with one peer, and how far they have come.
struct Flow<'a, 'b> {
    calls: &'a [&'a Call<'b>],
    peer: usize,
    sends: bool,
    /// The bytes of the first call that have moved.
    moved: usize,
}

impl Flow<'_, '_> {
    /// What is left of the first call.
    fn rest(&self) -> Span {
        let whole = self.calls[0].payload();
        whole.slice(self.moved..whole.len)
    }

    fn advance(&mut self, bytes: usize) {
        (self.calls, self.moved) =
            if bytes == self.rest().len { (&self.calls[1..], 0) } else { (self.calls, self.moved + bytes) };
    }
}

impl Group {
    /// How many of the pieces sent to `peer` it has yet to take.
    fn in_flight(&self, peer: usize) -> u64 {
        self.channels[peer].sent.wrapping_sub(self.members[peer].board.taken(self.identity.rank()).posted())
    }

    fn can_move(&self, flow: &Flow<'_, '_>) -> bool {
        let next = self.channels[flow.peer].taken + 1;
        match (flow.sends, flow.calls.is_empty()) {
            (true, true) => self.in_flight(flow.peer) == 0,
            (true, false) => self.in_flight(flow.peer) < PIECES as u64,
            (false, _) => {
                self.members[flow.peer].board.piece(self.identity.rank(), next).0.flag.posted() == next
            }
        }
    }

    fn send_piece(&mut self, flow: &mut Flow<'_, '_>) -> Result<()> {
        let (rest, piece, own) = (flow.rest(), self.channels[flow.peer].sent + 1, self.own);
        let (post, inline) = own.piece(flow.peer, piece);
        let (source, len, target) = match self.host.arena.offset_of(rest) {
            _ if rest.len <= INLINE => (0, rest.len, Some(inline)),
            Some(offset) => (offset as u64 | DIRECT, rest.len, None),
            None => {
                if self.channels[flow.peer].ring.is_none() {
                    self.memory.push(self.host.arena.alloc(PIECES * PIECE)?);
                }
                let ring = &self.memory[*self.channels[flow.peer].ring.get_or_insert(self.memory.len() - 1)];
                let at = piece as usize % PIECES * PIECE;
                ((ring.offset + at) as u64, rest.len.min(PIECE), Some(ring.span().slice(at..at + PIECE).ptr))
            }
        };
        // SAFETY: the bytes are in the borrowed input, and the target, in this rank's region, has room.
        target.into_iter().for_each(|target| unsafe { std::ptr::copy_nonoverlapping(rest.ptr, target, len) });
        post.describe(Stamp::of(flow.calls[0].signature(), 0), source);
        post.flag.post(piece);
        self.channels[flow.peer].sent = piece;
        flow.advance(len);
        Ok(())
    }

    fn take_piece(&mut self, flow: &mut Flow<'_, '_>) -> Result<()> {
        let (rest, piece, call) =
            (flow.rest(), self.channels[flow.peer].taken + 1, flow.calls[0].signature());
        let (post, inline) = self.members[flow.peer].board.piece(self.identity.rank(), piece);
        let mut stamp = Stamp::of(call, 0);
        stamp.merge(post.stamp());
        stamp.verdict(call)?;
        let source = post.source.load(Relaxed);
        let len = if source & DIRECT == 0 { rest.len.min(PIECE) } else { rest.len };
        let from = if rest.len <= INLINE { inline } else { self.host.arena.at(source & !DIRECT, len)? };
        // SAFETY: `from` is readable for `len` bytes, which the borrowed output has.
        unsafe { Way::to_output(len, flow.moved + rest.len).copy(from, rest.slice(0..len)) };
        if source & DIRECT != 0 {
            self.check_stayed(flow.peer, u64::MAX)?;
        }
        self.own.taken(flow.peer).post(piece);
        self.channels[flow.peer].taken = piece;
        flow.advance(len);
        Ok(())
    }

    pub(crate) fn run_transfers(&mut self, calls: &mut [Call<'_>]) -> Result<()> {
        calls.iter().try_for_each(|call| {
            call.require_transfer_of(&self.identity).and_then(|()| call.require_host())
        })?;
        // Sends first, so that peers can start; and each rank starts with the peer after it.
        let (rank, size) = (self.identity.rank(), self.identity.size());
        let way =
            |call: &Call<'_>| (call.signature().op == Op::Recv, (call.signature().peer + size - rank) % size);
        let mut calls: Vec<_> = calls.iter().collect();
        calls.sort_by_key(|call| way(call));
        let flows = calls.chunk_by(|a, b| way(a) == way(b));
        let flows = flows.map(|calls| Flow {
            calls,
            peer: calls[0].signature().peer,
            sends: calls[0].signature().op == Op::Send,
            moved: 0,
        });
        self.run_flows(flows.collect())
    }

    fn run_flows(&mut self, mut flows: Vec<Flow<'_, '_>>) -> Result<()> {
        while let Some(first) = flows.first() {
            let only_peer = Some(first.peer).filter(|&peer| flows.iter().all(|flow| flow.peer == peer));
            self.wait(only_peer, |group| flows.iter().any(|flow| group.can_move(flow)))?;
            for flow in &mut flows {
                // A ring's worth at most, so that the other flows get their turn.
                for _ in 0..PIECES {
                    if flow.calls.is_empty() || !self.can_move(flow) {
                        break;
                    }
                    if flow.sends { self.send_piece(flow) } else { self.take_piece(flow) }?;
                    self.wake(std::iter::once(flow.peer));
                }
            }
            flows.retain(|flow| !flow.calls.is_empty() || flow.sends && self.in_flight(flow.peer) > 0);
        }
        Ok(())
    }
}
