//! Lining up records that start in the middle of a job.
//!
//! The calls that match each other form a stream: the collectives of a communicator, or the transfers from
//! one member to another. Positions give each call its number in its stream, and a call that any party
//! has completed is complete, whether or not the others' records reach back to it.

use rankwise_core::{Op, Signature};
use rustc_hash::FxHashMap;

use super::Trace;
use crate::{CommId, Seat};

/// A communicator, and for transfers the sender and the receiver.
pub(super) type Stream = (CommId, Option<(usize, usize)>);

fn stream(seat: Seat, call: &Signature) -> Stream {
    match call.op {
        Op::Send => (seat.comm, Some((seat.rank, call.peer))),
        Op::Recv => (seat.comm, Some((call.peer, seat.rank))),
        _ => (seat.comm, None),
    }
}

#[derive(Default)]
pub(super) struct LineUp {
    /// For each of `Trace::calls`, whether it is known to be complete. Empty without positions.
    pub(super) complete: Vec<bool>,
    /// How many calls of each stream are.
    pub(super) reached: FxHashMap<Stream, u64>,
}

impl Trace {
    pub(super) fn line_up(&self) -> LineUp {
        let mut up = LineUp::default();
        if self.positions.is_empty() {
            return up;
        }
        // The number of each member's next call in each stream.
        let mut next: FxHashMap<(usize, Stream), u64> = FxHashMap::default();
        for (seat, (_, position)) in &self.positions {
            let sent = position.sent.iter().map(|(&peer, &count)| (Some((seat.rank, peer)), count));
            let received = position.received.iter().map(|(&peer, &count)| (Some((peer, seat.rank)), count));
            for (pair, count) in sent.chain(received).chain([(None, position.collectives)]) {
                next.insert((seat.rank, (seat.comm, pair)), count);
                let reached = up.reached.entry((seat.comm, pair)).or_default();
                *reached = count.max(*reached);
            }
        }
        up.complete = vec![false; self.calls.len()];
        for (index, line) in self.records.iter().flat_map(|record| record.lines.iter().enumerate()) {
            let position = self.positions.get(&line.seat);
            for at in line.calls.clone() {
                let stream = stream(line.seat, &self.calls[at]);
                let is_own = stream.1.is_some_and(|(from, to)| from == to);
                up.complete[at] = position.is_some_and(|(before, _)| index < *before || is_own)
                    || !is_own && {
                        let number = next.entry((line.seat.rank, stream)).or_default();
                        *number = number.saturating_add(1);
                        *number <= up.reached.get(&stream).copied().unwrap_or(0)
                    };
            }
        }
        up
    }
}
