//! Reports of calls that wait for ever.

use rankwise_core::Op;
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Diagnosis, verb};
use crate::matcher::State;
use crate::{CommId, Matcher, Report, Verdict, name_ranks};

impl Matcher {
    pub(super) fn deadlock(&self) -> Option<Diagnosis> {
        let stuck = self.stuck();
        let (mut report, origins) = self.deserted(&stuck).or_else(|| self.cycle(&stuck))?;
        report.hints.extend(stuck.iter().find_map(|&rank| self.world_rank_as_peer(rank)));
        Some((report, origins))
    }

    /// The rows of `first`, and then of the other stuck ranks.
    fn rows_with(&self, first: &[usize], stuck: &[usize], about: Option<CommId>) -> Vec<crate::Row> {
        let shown: FxHashSet<_> = first.iter().collect();
        let ranks: Vec<_> =
            first.iter().chain(stuck.iter().filter(|rank| !shown.contains(rank))).copied().collect();
        self.rows(&ranks, about)
    }

    /// A wait for a rank that has finished or closed.
    fn deserted(&self, stuck: &[usize]) -> Option<Diagnosis> {
        let mut seen = FxHashSet::default();
        let (rank, comm, gone) = stuck.iter().find_map(|&rank| {
            let comm = self.seat(rank)?.comm;
            let is_new = self.collective_of(rank).is_none_or(|comm| seen.insert(comm));
            let mut gone = if is_new { self.waits_for(rank) } else { Vec::new() };
            gone.retain(|&other| self.has_left(other, comm));
            gone.dedup();
            (!gone.is_empty()).then_some((rank, comm, gone))
        })?;
        let members = self.members(comm);
        let (waiting, call) = match self.collective_of(rank) {
            Some(_) => (self.present(comm).map(|(rank, _)| members[rank]).collect(), self.call_of(rank)),
            None => (vec![rank], self.open_calls(rank).find(|call| members[call.peer] == gone[0])?),
        };
        let (who, whom) = (name_ranks(waiting.iter().copied()), name_ranks(gone.iter().copied()));
        let how = if matches!(self.ranks[gone[0]].state, State::Finished) { "finished" } else { "closed it" };
        let (wait, have) = (verb(&waiting, "waits", "wait"), verb(&gone, "has", "have"));
        let summary = format!("{who} {wait} on {} for {whom}, which {have} {how}", self.quoted(comm));
        let mut report = Report::new(Verdict::Deadlock, summary);
        report.rows = self.rows_with(&[&waiting[..], &gone].concat(), stuck, Some(comm));
        let hint = match call.op {
            Op::Send => format!("{whom} left without receiving this: does it return early, or expect fewer messages?"),
            Op::Recv => format!("{whom} left without sending this: does it return early, or send fewer messages?"),
            op => self.uneven_loops(&waiting, call, gone[0], &whom).unwrap_or_else(|| {
                format!("{whom} left without this {op}, which every member must make: is it inside a branch on the rank, or after an early return?")
            }),
        };
        report.hints.push(hint);
        Some((report, vec![comm]))
    }

    /// Ranks that wait for each other. With no mismatch and nobody gone, each stuck rank waits for another.
    fn cycle(&self, stuck: &[usize]) -> Option<Diagnosis> {
        let (mut path, mut places, mut next_of) = (Vec::new(), FxHashMap::default(), FxHashMap::default());
        let next = |rank| self.waits_for(rank).into_iter().find(|other| stuck.binary_search(other).is_ok());
        let mut rank = *stuck.first()?;
        while !places.contains_key(&rank) {
            places.insert(rank, path.len());
            path.push(rank);
            rank = match self.collective_of(rank) {
                Some(comm) => *next_of.entry(comm).or_insert_with(|| next(rank)),
                None => next(rank),
            }?;
        }
        let mut cycle = path.split_off(places[&rank]);
        let lowest = (0..cycle.len()).min_by_key(|&place| cycle[place])?;
        cycle.rotate_left(lowest);

        let comm = self.seat(cycle[0])?.comm;
        let about =
            cycle.iter().all(|&rank| self.seat(rank).is_some_and(|seat| seat.comm == comm)).then_some(comm);
        let on = about.map_or(String::new(), |comm| format!(" on {}", self.quoted(comm)));
        let summary = match cycle[..] {
            [a, b] => format!("ranks {a} and {b} wait for each other{on}"),
            _ => {
                let mut steps: Vec<_> = cycle.iter().take(6).map(usize::to_string).collect();
                steps.extend((cycle.len() > 6).then(|| "...".into()));
                format!("{} ranks wait in a cycle{on}: {} -> {}", cycle.len(), steps.join(" -> "), cycle[0])
            }
        };
        let mut report = Report::new(Verdict::Deadlock, summary);
        report.rows = self.rows_with(&cycle, stuck, about);
        report.hints = self.cycle_hints(&cycle, about.is_some());
        let mut origins: Vec<_> = cycle.iter().filter_map(|&rank| Some(self.seat(rank)?.comm)).collect();
        origins.dedup();
        Some((report, origins))
    }

    fn cycle_hints(&self, cycle: &[usize], one_comm: bool) -> Vec<String> {
        let all =
            |test: fn(Op) -> bool| cycle.iter().all(|&rank| self.open_calls(rank).all(|call| test(call.op)));
        let who = if cycle.len() == 2 { "both" } else { "all" };
        let first = |first, then| {
            vec![
                format!("{who} {first} before they {then}; use send_recv, or put both calls in a group"),
                "non-blocking calls need the group too: they run in order, so irecv, isend, waitall hangs here, as on NCCL".into(),
            ]
        };
        let hint = match () {
            () if cycle.iter().all(|&rank| self.open_calls(rank).all(super::mismatch::is_message)) => {
                "no message is buffered: let one side receive first, or use a SparseAllToAll; a share needs its map"
            }
            () if all(|op| op == Op::Send) => return first("send", "receive"),
            () if all(|op| op == Op::Recv) => return first("receive", "send"),
            () if all(|op| !op.is_transfer()) => {
                "the ranks use these communicators in different orders; a rank runs one call at a time, so use one order everywhere"
            }
            () if all(Op::is_transfer) && !one_comm => {
                "a send and its receive must be on the same communicator"
            }
            () if all(Op::is_transfer) => {
                "each transfer waits for one that comes later on its peer; reorder them, or put them in one group"
            }
            () => {
                "a transfer and a collective wait for each other; no send is buffered, so both ranks must make them in the same order"
            }
        };
        vec![hint.into()]
    }

    /// The hint for a transfer on a subgroup whose peer, read as a world rank, is waiting for it.
    fn world_rank_as_peer(&self, rank: usize) -> Option<String> {
        let seat = self.seat(rank).filter(|seat| seat.comm != CommId::WORLD)?;
        let members = self.members(seat.comm);
        self.open_calls(rank).filter(|call| call.op.is_transfer() && members[call.peer] != call.peer).find_map(|call| {
            let meant = self.seat(call.peer).filter(|meant| meant.comm == seat.comm && call.peer != rank)?;
            let mut theirs = self.open_calls(call.peer);
            theirs.any(|other| other.op.is_transfer() && other.op != call.op && [seat.rank, rank].contains(&other.peer)).then(|| {
                format!(
                    "rank {rank} seems to give a world rank as its peer, but a peer is a rank of {}: world rank {} is rank {} there",
                    self.quoted(seat.comm),
                    call.peer,
                    meant.rank
                )
            })
        })
    }
}
