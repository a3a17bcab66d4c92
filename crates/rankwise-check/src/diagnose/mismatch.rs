//! Reports of calls that disagree.

use rankwise_core::{Op, Signature, Site};

use super::{Diagnosis, verb};
use crate::history::place;
use crate::matcher::{Progress, State};
use crate::{CommId, Matcher, Report, Row, Verdict, agree, name_ranks};

const SWAPPED: &str =
    "make the calls in one order on every rank; a HashMap, threads or completions can shuffle it";

/// Whether the call is the first of a message's.
pub(super) fn is_message(call: &Signature) -> bool {
    call.label.as_deref() == Some(crate::MESSAGE_LABEL)
}

/// The hint for two calls that are meant to be the same one.
fn field_hint(a: &Signature, b: &Signature) -> String {
    let elements = |call: &Signature| format!("{} elements of {}", call.count, call.dtype);
    match () {
        () if is_message(a) != is_message(b) => "one side moves a message and the other plain data: pair send_message with recv_message, and share with map".into(),
        () if a.label.is_some() && b.label.is_some() && a.label != b.label => {
            format!("the labels differ, so two calls are probably swapped: {SWAPPED}")
        }
        () if a.dtype != b.dtype => {
            format!("one side has {} and the other {}: convert to one type first", a.dtype, b.dtype)
        }
        () if a.count != b.count => format!(
            "one side has {} and the other {}: pad to one length, or exchange the lengths first",
            elements(a),
            b.count
        ),
        () if a.reduce != b.reduce => format!(
            "one side reduces by {} and the other by {}: all must use one operator",
            a.reduce, b.reduce
        ),
        () if a.root != b.root => {
            "the root is one rank that all members name alike, not each one's own rank".into()
        }
        () if a.two_way != b.two_way => {
            "only one side groups the exchange, which NCCL leaves undefined: use send_recv or a group on both"
                .into()
        }
        () if a.group != b.group => {
            "the groups differ in length: group the collectives alike on all members".into()
        }
        () => "the lists of counts differ: all members pass the same list".into(),
    }
}

impl Matcher {
    pub(super) fn collective_mismatch(&self) -> Option<Diagnosis> {
        let mut open = self.open_collectives().into_iter();
        let (comm, (a, b)) =
            open.find_map(|(comm, _)| Some((comm, agree::disagreement(self.present(comm))?)))?;
        let (members, state) = (self.members(comm), &self.comms[&comm]);
        let summary = format!("ranks disagree on call {} of {}", state.completed + 1, self.quoted(comm));
        let mut report = Report::new(Verdict::Mismatch, summary);
        // The two that prove it come first, so that they are never among the rows left out.
        let (low, high) = (members[a.min(b)], members[a.max(b)]);
        let others = members.iter().copied().filter(|&member| member != low && member != high);
        let ranks: Vec<_> = [low].into_iter().chain((low != high).then_some(high)).chain(others).collect();
        report.rows = self.rows(&ranks, Some(comm));
        report.rows.extend(state.last_agreed.as_ref().map(|call| Row::call("last agreed".into(), call)));
        report.hints.push(self.collective_hint(comm, a, b));
        Some((report, vec![comm]))
    }

    fn collective_hint(&self, comm: CommId, a: usize, b: usize) -> String {
        let members = self.members(comm);
        let (first, second) = (self.call_of(members[a]), self.call_of(members[b]));
        if let (true, Some(sent), Some(received)) =
            (agree::collectives(first, second), &first.counts, &second.counts)
        {
            return format!(
                "rank {} sends {} to rank {}, which expects {}: exchange the counts with all_to_all first",
                members[a], sent.send[b], members[b], received.recv[a]
            );
        }
        let like = |model: &Signature| -> Vec<usize> {
            let same = self
                .present(comm)
                .filter(|(_, call)| agree::collectives(model, call) && place(model) == place(call));
            same.map(|(rank, _)| members[rank]).collect()
        };
        let mut sides = [(like(first), first), (like(second), second)];
        // The smaller side is the likelier culprit.
        sides.sort_by_key(|(ranks, _)| ranks.len());
        let [few, many] = &sides;
        let named = |ranks: &[usize]| name_ranks(ranks.iter().copied());
        if first.refused != second.refused {
            let ranks = if few.1.refused > many.1.refused { &few.0 } else { &many.0 };
            return format!(
                "{} went on after a collective was refused there, and so skipped it: handle that error",
                named(ranks)
            );
        }
        let comes_next = |ranks: &[usize], call| {
            self.upcoming.get(&ranks[0]).is_some_and(|next| agree::collectives(next, call))
        };
        if comes_next(&few.0, many.1) && comes_next(&many.0, few.1) {
            return format!("two calls are swapped, for each side makes the other's call next: {SWAPPED}");
        }
        let unknown = first.site == Site::Unknown || second.site == Site::Unknown;
        let one_line = first.op == second.op && (unknown || first.site == second.site);
        let visits = |(ranks, call): &(Vec<usize>, &Signature)| self.ranks[ranks[0]].history.visits(call);
        // The line that has been passed more often is the one in the loop.
        let (looping, left) = if visits(few) >= visits(many) { (few, many) } else { (many, few) };
        if !one_line
            && visits(looping) > visits(left)
            && let Some(hint) =
                self.uneven_loops(&looping.0, looping.1, left.0[0], verb(&left.0, "the other", "the others"))
        {
            return hint;
        }
        if let Some((extra, _)) = [(few, many), (many, few)]
            .into_iter()
            .find(|(side, other)| !one_line && comes_next(&side.0, other.1))
        {
            let makes = verb(&extra.0, "makes", "make");
            return format!(
                "only {} {makes} this {}: every member must, or none",
                named(&extra.0),
                extra.1.op
            );
        }
        let labelled = first.label.is_some() && second.label.is_some();
        match first.op == second.op && (one_line || labelled || first.group != second.group) {
            true => field_hint(few.1, many.1),
            false if first.op == second.op && first.op != Op::Barrier => {
                format!("{}; if these are two different calls, they are swapped or one is missing", field_hint(few.1, many.1))
            }
            false => "the ranks are at different calls: are two calls swapped, or is one inside a branch that only some ranks take?".into(),
        }
    }

    pub(super) fn transfer_mismatch(&self) -> Option<Diagnosis> {
        let (seat, call, other) = self.ranks.iter().find_map(|rank| {
            let State::Transfers(seat, transfers, _) = &rank.state else { return None };
            transfers.iter().find_map(|transfer| match &transfer.progress {
                Progress::Clash(other) => Some((*seat, &transfer.call, &**other)),
                _ => None,
            })
        })?;
        let (rank, peer, on) =
            (self.world_rank(seat), self.members(seat.comm)[call.peer], self.quoted(seat.comm));
        let summary = match rank == peer {
            true => format!("rank {rank} disagrees with itself on {on}"),
            false => format!("ranks {rank} and {peer} disagree on a transfer on {on}"),
        };
        let mut report = Report::new(Verdict::Mismatch, summary);
        report.rows = [(rank, call), (peer, other)].map(|side| self.row(&[side], Some(seat.comm))).into();
        report.hints.push(field_hint(call, other));
        Some((report, vec![seat.comm]))
    }
}
