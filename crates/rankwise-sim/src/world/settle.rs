//! Ending the waits that no call will end.
//!
//! This runs the moment that no rank is outside the library. The watchdog runs it too, so that ranks which
//! are stuck for good need not wait for one that is slow or idle. Either way the verdict is the matcher's,
//! and never a timer's.

use std::io::Write;
use std::time::{Duration, Instant};

use rankwise_check::{CommId, Report, Verdict, name_ranks};
use rankwise_core::Error;
use rustc_hash::FxHashSet;

use super::{Doing, Locked, World};

impl World {
    /// Watches until all ranks have finished. If nothing happens for `limit`, while a rank waits or
    /// `owns_ranks`, this prints what the ranks do and ends the process, since a thread cannot be stopped.
    pub(crate) fn watch(&self, limit: Duration, owns_ranks: bool) {
        let tick = Duration::from_millis(25) + Duration::from_micros(2) * self.own.len() as u32;
        let mut quiet = (0, Instant::now());
        loop {
            let mut guard = self.state.lock();
            if guard.unfinished > 0 {
                self.all_finished.wait_for(&mut guard, tick);
            }
            let mut state = Locked { state: Some(guard), world: self };
            if state.unfinished == 0 {
                return;
            }
            let now = Instant::now();
            if state.events != quiet.0 || !(owns_ranks || state.running < state.unfinished) {
                quiet = (state.events, now);
            }
            if now - quiet.1 >= limit {
                // Not `eprintln`, whose text a test harness would keep until a later that never comes.
                let _ = writeln!(std::io::stderr(), "{}", state.overdue(limit));
                std::process::exit(101);
            }
            state.tick(now);
        }
    }
}

impl Locked<'_> {
    fn callers(&self) -> Vec<usize> {
        (0..self.ranks.len()).filter(|&rank| matches!(self.ranks[rank].doing, Doing::Calling(_))).collect()
    }

    fn tick(&mut self, now: Instant) {
        let waiting =
            self.ranks.iter_mut().filter(|rank| !matches!(rank.doing, Doing::Running | Doing::Finished));
        let lingering = waiting.map(|rank| *rank.seen.get_or_insert(now)).filter(|&seen| seen < now).count();
        if lingering > 0 && !self.settle_certain() {
            for rank in self.callers() {
                let waited = self.ranks[rank].seen.map(|seen| now - seen);
                if self.ranks[rank].timeout.zip(waited).is_some_and(|(timeout, waited)| waited >= timeout) {
                    self.time_out(rank);
                }
            }
        }
    }

    /// With no rank running, lets at least one run again.
    pub(super) fn settle(&mut self) {
        if self.settle_certain() || self.advance_time() {
            return;
        }
        for rank in 0..self.ranks.len() {
            if let Doing::Shrinking(_) = self.ranks[rank].doing {
                let text = "ranks wait for each other in shrink\nhint: survivors shrink the same communicators in the same order";
                self.findings.verdict(Report::new(Verdict::Deadlock, text));
                self.release(rank, Err(Error::Deadlock(text.into())));
            }
        }
    }

    /// Does what no running rank can change any more, and says whether there was any such thing.
    fn settle_certain(&mut self) -> bool {
        self.fail_the_bereft() || self.finish_shrinks() || self.freeze_the_stuck()
    }

    /// Why the world rank `rank` will not come to any call, if it has failed or is in one of the `held` shrinks.
    fn absence(&self, rank: usize, held: &FxHashSet<CommId>) -> Option<&Error> {
        let rank = &self.ranks[rank];
        match rank.doing {
            Doing::Shrinking(comm) => self.comms[&comm].broken.as_ref().filter(|_| held.contains(&comm)),
            _ if rank.frozen => None,
            _ => rank.fate.as_ref(),
        }
    }

    fn fail_the_bereft(&mut self) -> bool {
        let (mut seen, before) = (FxHashSet::default(), self.running);
        // A shrink ends by itself, unless a member that it needs is waiting in a call.
        let holds = |comm, rank: usize| {
            matches!(self.ranks[rank].doing, Doing::Calling(_)) && !self.matcher.has_left(rank, comm)
        };
        let held = self
            .comms
            .iter()
            .filter_map(|(&comm, state)| {
                state.shrinking.as_ref()?.members().iter().any(|&rank| holds(comm, rank)).then_some(comm)
            })
            .collect();
        for rank in self.callers() {
            let Some(seat) = self.matcher.seat(rank) else { continue };
            if self.matcher.collective_of(rank).is_none_or(|comm| seen.insert(comm))
                && let Some(cause) = self
                    .matcher
                    .waits_for(rank)
                    .into_iter()
                    .find_map(|other| self.absence(other, &held))
                    .cloned()
            {
                self.break_comm(seat.comm, &cause);
            }
        }
        self.running > before
    }

    /// Fails the calls that wait on `comm`, and all later ones.
    pub(super) fn break_comm(&mut self, comm: CommId, cause: &Error) {
        if self.comm(comm).broken.is_some() {
            return;
        }
        self.comm(comm).broken = Some(cause.clone());
        for &rank in self.matcher.members(comm).clone().iter() {
            if self.matcher.seat(rank).is_some_and(|seat| seat.comm == comm) && !self.ranks[rank].frozen {
                let call = self.matcher.open_calls(rank).next().expect("the rank is in a call").clone();
                self.matcher.withdraw(rank);
                let error = self.interrupt(rank, &call, cause);
                self.release(rank, Err(error));
            }
        }
    }

    fn finish_shrinks(&mut self) -> bool {
        let before = self.running;
        let shrinking: Vec<_> =
            self.comms.iter().filter_map(|(&comm, state)| Some((comm, state.shrinking.clone()?))).collect();
        for (comm, parent) in shrinking {
            let members = parent.members();
            let is_there = |rank: usize| self.ranks[rank].doing == Doing::Shrinking(comm);
            let is_gone = |rank: usize| self.ranks[rank].fate.is_some() || self.matcher.has_left(rank, comm);
            if members.iter().all(|&rank| is_there(rank) || is_gone(rank)) {
                let survivors: Vec<_> = (0..members.len()).filter(|&rank| is_there(members[rank])).collect();
                self.comm(comm).shrinking = None;
                self.add_child(&parent, parent.shrunk_name(), &survivors);
                for rank in survivors {
                    self.ranks[members[rank]].taint = None;
                    self.release(members[rank], Ok(()));
                }
            }
        }
        self.running > before
    }

    fn freeze_the_stuck(&mut self) -> bool {
        let mut stuck = self.matcher.stuck();
        stuck.retain(|&rank| !self.ranks[rank].frozen);
        let Some((report, error)) = (!stuck.is_empty()).then(|| self.verdict()).flatten() else {
            return false;
        };
        self.findings.verdict(report);
        for rank in stuck {
            (self.ranks[rank].frozen, self.ranks[rank].fate) = (true, Some(error.clone()));
            self.release(rank, Err(error.clone()));
        }
        true
    }

    /// If a fault holds a rank, moves virtual time on to the next release or time-out.
    fn advance_time(&mut self) -> bool {
        let due = |rank: &super::Rank| match rank.doing {
            Doing::Held(until) => Some(until),
            Doing::Calling(since) => rank.timeout.map(|timeout| since.saturating_add(timeout)),
            _ => None,
        };
        if !self.ranks.iter().any(|rank| matches!(rank.doing, Doing::Held(_))) {
            return false;
        }
        let next =
            self.ranks.iter().enumerate().filter_map(|(number, rank)| {
                Some((due(rank)?, rank.doing != Doing::Held(due(rank)?), number))
            });
        let Some((time, is_timeout, rank)) = next.min() else { return false };
        self.now = time.max(self.now);
        if is_timeout {
            self.time_out(rank)
        } else {
            self.release(rank, Ok(()))
        }
        true
    }

    fn time_out(&mut self, rank: usize) {
        let (Some(seat), Some(timeout)) = (self.matcher.seat(rank), self.ranks[rank].timeout) else { return };
        let cause = Error::Timeout(self.matcher.time_out(rank, timeout).body());
        self.findings.cause(&cause);
        self.break_comm(seat.comm, &cause);
    }

    fn overdue(&self, limit: Duration) -> Report {
        if let Some(report) = self.findings.first() {
            let mut report = report.clone();
            report.hints.push(format!(
                "a rank then stayed outside the library for {limit:?}, so the process ends here"
            ));
            return report;
        }
        let outside = (0..self.ranks.len()).filter(|&rank| self.ranks[rank].doing == Doing::Running);
        let mut report =
            Report::new(Verdict::Deadlock, format!("{} made no call for {limit:?}", name_ranks(outside)));
        report.rows = self.matcher.rows(&(0..self.ranks.len()).collect::<Vec<_>>(), Some(CommId::WORLD));
        report.hints.push("look for a lock, a channel or a loop outside the library; if the work is just long, raise Sim::wall_limit".into());
        report
    }
}
