//! Folding ranks that do the same into one row.

use std::hash::Hash;

use rankwise_core::{Op, Signature};
use rustc_hash::FxHashMap;

use crate::matcher::State;
use crate::{CommId, Matcher, Row, name_ranks};

/// With the summary and the hints, this many rows fit one screen.
const MOST_ROWS: usize = 10;

/// Groups `items` by their keys, in the order in which the keys first appear.
pub(crate) fn fold<K: Hash + Eq, T>(items: impl Iterator<Item = (K, T)>) -> Vec<Vec<T>> {
    let (mut places, mut groups) = (FxHashMap::default(), Vec::<Vec<T>>::new());
    for (key, item) in items {
        let place = *places.entry(key).or_insert(groups.len());
        if place == groups.len() {
            groups.push(Vec::new());
        }
        groups[place].push(item);
    }
    groups
}

impl Matcher {
    /// What the world ranks `ranks` are doing, in that order, in at most a screen of rows. Calls on
    /// another communicator than `about` name theirs.
    pub fn rows(&self, ranks: &[usize], about: Option<CommId>) -> Vec<Row> {
        let calls = ranks.iter().flat_map(|&rank| {
            let comm = self.seat(rank).map(|seat| seat.comm);
            self.open_calls(rank).map(move |call| {
                let mut key = call.clone();
                key.peer = 0;
                ((comm, key), (rank, call))
            })
        });
        let mut rows: Vec<(Vec<usize>, Option<Row>)> = Vec::new();
        for group in fold(calls) {
            // Two transfers read best with their own peers.
            let apart = group.len() == 2 && group[0].1.peer != group[1].1.peer;
            for part in group.chunks(if apart { 1 } else { group.len() }) {
                let row = (rows.len() < MOST_ROWS).then(|| self.row(part, about));
                rows.push((part.iter().map(|(rank, _)| *rank).collect(), row));
            }
        }
        let hidden: Vec<_> =
            rows.iter().filter(|(_, row)| row.is_none()).flat_map(|(ranks, _)| ranks.clone()).collect();
        let mut rows: Vec<_> = rows.into_iter().filter_map(|(_, row)| row).collect();
        rows.extend((!hidden.is_empty()).then(|| Row::note(name_ranks(hidden), "in other calls")));
        let idle = ranks.iter().filter(|&&rank| self.seat(rank).is_none()).map(|&rank| {
            let what = match (&self.ranks[rank].state, about) {
                (State::Finished, _) => "finished",
                (_, Some(comm)) if self.has_left(rank, comm) => "closed the communicator",
                _ => "not in a call",
            };
            (what, (rank, what))
        });
        rows.extend(
            fold(idle).iter().map(|group| Row::note(name_ranks(group.iter().map(|idle| idle.0)), group[0].1)),
        );
        rows
    }

    /// One row for calls that differ in their peers at most.
    pub(super) fn row(&self, calls: &[(usize, &Signature)], about: Option<CommId>) -> Row {
        let (first, call) = calls[0];
        let mut row = Row::call(name_ranks(calls.iter().map(|(rank, _)| *rank)), call);
        let Some(seat) = self.seat(first) else { return row };
        let members = self.members(seat.comm);
        if call.op.is_transfer() {
            let step = |&(rank, call): &(usize, &Signature)| {
                self.seat(rank).map(|seat| (call.peer + members.len() - seat.rank) % members.len())
            };
            let peer =
                match step(&calls[0]).filter(|&first| calls.iter().all(|call| step(call) == Some(first))) {
                    _ if calls.iter().all(|(_, other)| other.peer == call.peer) => match members[call.peer] {
                        world if world == call.peer => world.to_string(),
                        world => format!("{} (world rank {world})", call.peer),
                    },
                    Some(step) if step <= members.len() / 2 => format!("rank+{step}"),
                    Some(step) => format!("rank-{}", members.len() - step),
                    None => name_ranks(calls.iter().map(|(_, call)| members[call.peer])),
                };
            let way = if call.op == Op::Send { "to" } else { "from" };
            row.what = row.what.replacen(&format!("{way} {}", call.peer), &format!("{way} {peer}"), 1);
        }
        if about != Some(seat.comm) {
            row.what = format!("{}  on {}", row.what, self.quoted(seat.comm)).trim().into();
        }
        row
    }
}
