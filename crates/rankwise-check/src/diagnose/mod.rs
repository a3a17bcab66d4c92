//! From the matcher's state to a report.

mod deadlock;
mod mismatch;
mod rows;

use std::time::Duration;

use rankwise_core::{Reason, Signature, printable};
pub(crate) use rows::fold;

use crate::{CommId, Matcher, Report, Row, Verdict, name_ranks};

type Diagnosis = (Report, Vec<CommId>);

/// `one` or `many`, by the number of `ranks`.
fn verb<'a>(ranks: &[usize], one: &'a str, many: &'a str) -> &'a str {
    if ranks.len() == 1 { one } else { many }
}

fn number(count: u64) -> String {
    let words = ["none", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"];
    words.get(count as usize).map_or_else(|| count.to_string(), |word| (*word).into())
}

impl Matcher {
    /// The mismatch or deadlock that is certain by now, if there is one. `Report::stuck` is left to the
    /// caller, who knows how to count calls.
    pub fn report(&self) -> Option<Report> {
        self.diagnose().map(|(report, _)| report)
    }

    /// That report, with the communicators that its fault is on. Other stuck ranks only wait for those.
    pub fn diagnose(&self) -> Option<Diagnosis> {
        self.collective_mismatch().or_else(|| self.transfer_mismatch()).or_else(|| self.deadlock())
    }

    /// The report for the world rank `rank`, whose call has waited for `waited` though it could complete.
    pub fn time_out(&self, rank: usize, waited: Duration) -> Report {
        let (late, comm) = (self.waited_for(rank), self.seat(rank).map(|seat| seat.comm));
        let on = comm.map_or(String::new(), |comm| format!(" on {}", self.quoted(comm)));
        let whom = if late.is_empty() {
            "a call that all have come to".into()
        } else {
            name_ranks(late.iter().copied())
        };
        let mut report =
            Report::new(Verdict::Failed, format!("rank {rank} has waited {waited:.1?}{on} for {whom}"));
        let waiting = (0..self.ranks.len()).filter(|&other| self.seat(other).is_some());
        report.rows = self.rows(&waiting.chain(late).collect::<Vec<_>>(), comm);
        report.hints.push("if that is only slow, raise RANKWISE_TIMEOUT or call set_timeout".into());
        report
    }

    /// A message to oneself that is still queued.
    pub(crate) fn leak(&self) -> Option<Report> {
        let mut left: Vec<_> = self
            .own
            .iter()
            .filter_map(|(&seat, queue)| Some((self.world_rank(seat), seat.comm, queue.front()?)))
            .collect();
        left.sort_unstable_by_key(|&(rank, comm, _)| (rank, comm));
        let &(rank, comm, call) = left.first()?;
        let Reason { cause, hint } = Reason::leak();
        let summary = format!("rank {rank} {cause} on {}", self.quoted(comm));
        let mut report = Report::new(Verdict::Leak, summary);
        report.rows.push(Row::call(name_ranks([rank]), call));
        let others: Vec<_> = left.iter().map(|left| left.0).filter(|&other| other != rank).collect();
        report.rows.extend((!others.is_empty()).then(|| Row::note(name_ranks(others), "left a message too")));
        report.hints.push(hint);
        Some(report)
    }

    fn quoted(&self, comm: CommId) -> String {
        format!("\"{}\"", printable(&self.comms[&comm].name))
    }

    fn call_of(&self, rank: usize) -> &Signature {
        self.open_calls(rank).next().expect("the rank is in a call")
    }

    /// The hint for `ranks`, which are at `call` once more than `other` has been there.
    fn uneven_loops(&self, ranks: &[usize], call: &Signature, other: usize, others: &str) -> Option<String> {
        let visits = |rank: usize| self.ranks[rank].history.visits(call);
        let (more, fewer) = (visits(ranks[0]), visits(other));
        let site = Some(call.site.to_string()).filter(|site| !site.is_empty());
        let site = site.unwrap_or_else(|| format!("{} {}", call.op, call.cells()[1]).trim().into());
        let often = match self.mid_job {
            true => format!("once more than {others}"),
            false => format!("{} times, {others} {}", number(more), number(fewer)),
        };
        let (who, have) = (name_ranks(ranks.iter().copied()), verb(ranks, "has", "have"));
        ((more > fewer || self.mid_job) && fewer > 0)
            .then(|| format!("{who} {have} been at {site} {often}: do the ranks have equally many batches?"))
    }
}
