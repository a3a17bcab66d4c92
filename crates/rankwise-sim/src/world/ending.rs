//! How ranks and communicators end, and which cause the report leads with.

use std::collections::BTreeMap;
use std::time::Duration;

use rankwise_check::{CommId, Report, Row, Seat, Verdict, name_ranks};
use rankwise_core::{Error, Failure, Identity, Refusal, Signature, Site, printable};

use super::{Doing, Locked, World};

/// How a rank's closure ended.
pub(crate) enum End<'a> {
    Failed(&'a Failure),
    Panicked(&'a Failure),
}

/// What went wrong so far.
#[derive(Default)]
pub(super) struct Findings {
    /// The first thing, of any kind.
    first: Option<Report>,
    /// The first fault that counts even if the program ignores it, and whether the matcher found it.
    verdict: Option<(Report, bool)>,
    leak: Option<Report>,
    any_failed: bool,
    /// The ranks that failed of their own accord, in order, with what they said.
    failures: Vec<(usize, String)>,
    /// The calls that a failure cut short.
    interrupted: BTreeMap<usize, Signature>,
}

impl Findings {
    pub(super) fn first(&self) -> Option<&Report> {
        self.first.as_ref()
    }

    pub(super) fn cause(&mut self, error: &Error) {
        self.first.get_or_insert_with(|| Report::of_error(error));
    }

    pub(super) fn verdict(&mut self, report: Report) {
        self.first.get_or_insert_with(|| report.clone());
        let is_matchers = !report.stuck.is_empty();
        self.verdict.get_or_insert((report, is_matchers));
    }

    pub(super) fn interrupted(&mut self, rank: usize, call: &Signature) {
        self.interrupted.entry(rank).or_insert_with(|| call.clone());
    }
}

impl World {
    pub(super) fn kill(&self, rank: usize, call: &Signature) -> Error {
        let mut state = self.lock();
        let cause = Error::failed(rank, format_args!("was killed by an injected fault, at {call}"));
        state.findings.cause(&cause);
        (state.findings.any_failed, state.ranks[rank].killed) = (true, true);
        state.ranks[rank].fate.get_or_insert(cause).clone()
    }

    pub(crate) fn refused(&self, identity: &Identity, refusal: &Refusal) {
        self.lock().ranks[identity.world_rank()].refusal =
            Some(Box::new((identity.clone(), refusal.clone())));
    }

    pub(crate) fn leaked(&self, rank: usize, leak: &Error) {
        let mut state = self.lock();
        if state.ranks[rank].fate.is_none() && state.ranks[rank].taint.is_none() {
            state.findings.leak.get_or_insert_with(|| Report::of_error(leak));
        }
    }

    pub(crate) fn abort(&self, seat: Seat, rank: usize, error: &Error) {
        let mut state = self.lock();
        if state.comm(seat.comm).broken.is_none() && state.ranks[rank].fate.is_none() {
            let cause = error.seen_from_afar(rank);
            match error {
                Error::Mismatch(_) => state.findings.verdict(Report::of_error(error)),
                _ => state.findings.cause(&cause),
            }
            state.break_comm(seat.comm, &cause);
        }
    }

    pub(crate) fn check(&self, seat: Seat, rank: usize) -> Result<(), Error> {
        let mut state = self.lock();
        let error = state.ranks[rank].fate.clone().or(state.comm(seat.comm).broken.clone());
        error.map_or(Ok(()), |error| {
            state.taint(rank, &error);
            Err(error)
        })
    }

    pub(crate) fn close(&self, seat: Seat, rank: usize) {
        let mut state = self.lock();
        // A rank that goes down takes its handles with it, and that is not why the others are stuck.
        match state.ranks[rank].taint.clone() {
            _ if std::thread::panicking() || state.ranks[rank].fate.is_some() => {}
            Some(cause) => {
                state.matcher.close(seat);
                state.break_comm(seat.comm, &cause);
            }
            None => state.matcher.close(seat),
        }
    }

    pub(crate) fn drop_handle(&self, seat: Seat) {
        let mut state = self.lock();
        state.comm(seat.comm).handles -= 1;
        if state.comm(seat.comm).handles == 0 && seat.comm != CommId::WORLD {
            state.comms.remove(&seat.comm);
            state.matcher.forget(seat.comm);
        }
    }

    /// A rank's closure has ended badly. Its calls fail from now on, and so do those that need it.
    pub(crate) fn fail(&self, rank: usize, end: &End<'_>) {
        let (what, failure) = match end {
            End::Failed(failure) => {
                (format!("returned an error at {}", Site::Code(failure.location())), failure)
            }
            End::Panicked(failure) => ("panicked".into(), failure),
        };
        let mut state = self.lock();
        let me = &state.ranks[rank];
        let cause = me.fate.clone().or(me.taint.clone());
        let text = format!("{what}: {}", failure.message());
        // An error that does not repeat what the library told the rank is news.
        let told = |error: &Error| text.contains(error.to_string().lines().next().unwrap_or_default());
        let is_news = ![&cause, &me.error].into_iter().flatten().any(told);
        let refusal = me
            .refusal
            .as_deref()
            .filter(|(identity, refusal)| text.contains(&refusal.message(identity)))
            .cloned();
        let own = Error::failed(rank, &text);
        if cause.is_none() {
            let report = refusal
                .map_or_else(|| Report::of_error(&own), |(identity, refusal)| invalid(&identity, &refusal));
            let leaked = state.findings.leak.take_if(|leak| text.contains(&leak.summary));
            // That it panicked, which is all that a scope could say, is now known in full.
            state.findings.first.take_if(|first| first.summary.starts_with(&format!("rank {rank} panicked")));
            state.findings.first.get_or_insert(leaked.unwrap_or(report));
        }
        if is_news {
            state.findings.failures.push((rank, text));
        }
        state.findings.any_failed = true;
        state.findings.first.get_or_insert_with(|| Report::of_error(&own));
        let cause = state.ranks[rank].fate.get_or_insert(cause.unwrap_or(own)).clone();
        match state.ranks[rank].doing {
            Doing::Calling(_) => {
                state.matcher.seat(rank).into_iter().for_each(|seat| state.break_comm(seat.comm, &cause))
            }
            Doing::Held(_) | Doing::Shrinking(_) => state.release(rank, Err(cause)),
            Doing::Running | Doing::Finished => {}
        }
    }

    /// A rank will make no more calls. Returns what killed it, if an injected fault did.
    pub(crate) fn finish(&self, rank: usize) -> Option<Error> {
        let mut state = self.lock();
        if state.ranks[rank].doing != Doing::Running {
            // Only a call that a wrapper has abandoned, or one from a thread that outlives its rank, can be open.
            state.matcher.withdraw(rank);
            state.release(rank, Err(Error::Invalid(format!("rank {rank} finished in the middle of a call"))));
        }
        let me = &mut state.ranks[rank];
        let fate = me.fate.clone().filter(|_| me.killed);
        me.doing = Doing::Finished;
        me.fate = me.fate.take().or(me.taint.take());
        if me.fate.is_none() {
            state.matcher.finish(rank);
        }
        (state.running, state.unfinished, state.events) =
            (state.running - 1, state.unfinished - 1, state.events + 1);
        if state.unfinished == 0 {
            self.all_finished.notify_all();
        }
        fate
    }

    /// The report of a simulation whose ranks have all finished, and the virtual time that it took.
    pub(crate) fn conclude(&self) -> (Option<Report>, Duration) {
        let mut state = self.lock();
        (state.conclude(), state.now)
    }
}

impl Locked<'_> {
    /// The error with which `cause` ends `call` on `rank`.
    pub(super) fn interrupt(&mut self, rank: usize, call: &Signature, cause: &Error) -> Error {
        self.taint(rank, cause);
        self.findings.interrupted(rank, call);
        cause.during(rank, call)
    }

    /// Notes that `rank` has been told of a failure that is not its own.
    pub(super) fn taint(&mut self, rank: usize, cause: &Error) {
        if !matches!(cause, Error::Failed { rank: culprit, .. } if *culprit == rank) {
            self.ranks[rank].taint.get_or_insert_with(|| cause.clone());
        }
    }

    /// The matcher's report, unless the ranks are stuck because one of them ignored a refusal; and the
    /// error for those ranks.
    pub(super) fn verdict(&self) -> Option<(Report, Error)> {
        let report = self.report()?;
        let waiting =
            report.stuck.iter().map(|stuck| stuck.rank).find(|&rank| self.ranks[rank].refusal.is_none());
        let ignored = waiting.and_then(|rank| self.matcher.seat(rank)).and_then(|seat| {
            let mut refusals = self
                .matcher
                .members(seat.comm)
                .iter()
                .filter_map(|&member| self.ranks[member].refusal.as_deref());
            refusals.find(|(identity, refusal)| {
                !refusal.call.op.is_transfer() && identity.members() == self.matcher.members(seat.comm)
            })
        });
        let Some((identity, refusal)) = ignored else { return Some((report.clone(), report.to_error())) };
        let mut report = invalid(identity, refusal);
        report.hints.push(format!(
            "rank {} ignored this error, which left the others without it",
            identity.world_rank()
        ));
        Some((report.clone(), report.to_error().seen_from_afar(identity.world_rank())))
    }

    fn conclude(&mut self) -> Option<Report> {
        let findings = std::mem::take(&mut self.findings);
        let first = findings.first.filter(|_| findings.any_failed);
        let mut report = match (first, findings.verdict) {
            (Some(first), verdict) if verdict.as_ref().is_none_or(|verdict| verdict.0 != first) => first,
            // By now the ranks that were still running have come as far as they could.
            (_, Some((verdict, is_matchers))) => {
                is_matchers.then(|| self.verdict()).flatten().map_or(verdict, |(report, _)| report)
            }
            _ => findings.leak?,
        };
        let mut failures = findings.failures;
        if report.verdict == Verdict::Invalid
            && let Some(row) = report.rows.first_mut()
        {
            let alike = |rank: &usize| {
                self.ranks[*rank].refusal.as_deref().is_some_and(|(identity, refusal)| {
                    let other = invalid(identity, refusal);
                    other.summary == report.summary
                        && (&other.rows[0].what, &other.rows[0].site) == (&row.what, &row.site)
                })
            };
            let ranks: Vec<_> = (0..self.ranks.len()).filter(alike).collect();
            failures.retain(|(rank, _)| ranks.binary_search(rank).is_err());
            row.who = name_ranks(ranks);
        }
        if let Some((rank, text)) =
            failures.first().cloned().filter(|(rank, text)| report.summary == format!("rank {rank} {text}"))
        {
            let same = failures.extract_if(.., |(_, other)| *other == text).map(|(rank, _)| rank);
            report.summary = format!("{} {text}", name_ranks(same.chain([rank])));
        }
        let cause = report.summary.split_once(" had an error: ").map_or(&*report.summary, |(_, cause)| cause);
        failures.retain(|(_, text)| !text.contains(cause));
        failures.sort();
        report
            .add_notes(failures.iter().map(|(rank, text)| (*rank, text.lines().next().unwrap_or_default())));
        if matches!(report.verdict, Verdict::Failed | Verdict::Invalid)
            && !report.summary.starts_with("time-out")
        {
            report.add_calls(findings.interrupted.iter().map(|(&rank, call)| (rank, call)));
        }
        report.seed = self.world.schedule.as_ref().map(|schedule| schedule.seed);
        Some(report)
    }
}

/// The report of a refused call.
fn invalid(identity: &Identity, refusal: &Refusal) -> Report {
    let mut report = Report::new(
        Verdict::Invalid,
        format!("{}, on \"{}\"", refusal.reason.cause, printable(identity.name())),
    );
    report.rows.push(Row::call(name_ranks([identity.world_rank()]), &refusal.call));
    report.hints.push(refusal.reason.hint.clone());
    report
}
