//! Running a trace through the matcher.

use rankwise_core::Signature;

use super::Trace;
use super::line_up::LineUp;
use crate::{CommId, Matcher, Report, Row, Stuck, Verdict, name_ranks};

/// How far a rank has come.
#[derive(Clone, Copy, Default)]
struct Cursor {
    line: usize,
    /// The collectives of that line that it has entered.
    entered: usize,
    waiting: bool,
    /// Its logical time: one more for each call, and no less than that of a rank it has met.
    clock: u64,
}

/// A trace, run as far as it goes.
pub(super) struct Run<'a> {
    trace: &'a Trace,
    up: LineUp,
    pub(super) matcher: Matcher,
    cursors: Vec<Cursor>,
    ready: Vec<usize>,
    /// For each rank, the logical time at which each of its lines ended; empty unless asked for.
    pub(super) ends: Vec<Vec<u64>>,
}

impl<'a> Run<'a> {
    pub(super) fn new(trace: &'a Trace, timed: bool) -> Run<'a> {
        let size = trace.records.len();
        let (mut matcher, up) = (Matcher::new(size), trace.line_up());
        matcher.mid_job = !trace.positions.is_empty();
        for (name, members) in &trace.comms[1..] {
            matcher.declare(name.clone(), members.clone());
        }
        for (&(comm, _), &reached) in up.reached.iter().filter(|((_, pair), _)| pair.is_none()) {
            matcher.comm_mut(comm).completed = reached.min(u64::MAX / 2);
        }
        let (cursors, ends) = (vec![Cursor::default(); size], vec![Vec::new(); if timed { size } else { 0 }]);
        let mut run = Run { trace, up, matcher, cursors, ready: (0..size).rev().collect(), ends };
        while let Some(rank) = run.ready.pop() {
            run.advance(rank);
        }
        for &seat in &trace.closed {
            // A rank that is stuck has not come to its close.
            if run.matcher.seat(run.matcher.world_rank(seat)).is_none() || !run.up.complete.is_empty() {
                run.matcher.close(seat);
            }
        }
        run
    }

    /// Runs `rank` until it waits or ends.
    fn advance(&mut self, rank: usize) {
        let record = &self.trace.records[rank];
        self.cursors[rank].waiting = false;
        while let Some(line) = record.lines.get(self.cursors[rank].line) {
            let cursor = &mut self.cursors[rank];
            let calls = line.calls.start + cursor.entered..line.calls.end;
            let Some(first) = self.trace.calls[calls.clone()].first() else {
                *cursor = Cursor { line: cursor.line + 1, clock: cursor.clock + 1, ..Cursor::default() };
                self.ends.get_mut(rank).into_iter().for_each(|ends| ends.push(cursor.clock));
                continue;
            };
            let is_open = |at: &usize| self.up.complete.get(*at) != Some(&true);
            let taken = if first.op.is_transfer() { calls.len() } else { 1 };
            cursor.entered += taken;
            let mut open =
                calls.take(taken).filter(is_open).map(|at| self.trace.calls[at].clone()).peekable();
            if open.peek().is_none() {
                self.matcher.ranks[rank].history.visit(first);
                if !first.op.is_transfer() {
                    self.matcher.comm_mut(line.seat.comm).last_agreed = Some(first.clone());
                }
            } else if first.op.is_transfer() {
                let mut pairs = Vec::new();
                cursor.waiting = !self.matcher.enter_transfers(line.seat, open, &mut pairs);
                for pair in pairs {
                    let clock = self.cursors[rank].clock.max(self.cursors[pair.peer].clock);
                    (self.cursors[rank].clock, self.cursors[pair.peer].clock) = (clock, clock);
                    self.ready.extend(pair.peer_done.then_some(pair.peer));
                }
            } else if self.matcher.enter_collective(line.seat, first.clone()).is_some() {
                let members = self.matcher.members(line.seat.comm);
                let clock = members.iter().map(|&member| self.cursors[member].clock).max().unwrap_or(0);
                members.iter().for_each(|&member| self.cursors[member].clock = clock);
                self.ready.extend(members.iter().rev().filter(|&&member| member != rank));
            } else {
                cursor.waiting = true;
            }
            if self.cursors[rank].waiting {
                return;
            }
        }
        if !record.open {
            self.matcher.finish(rank);
        }
    }

    pub(super) fn waiting(&self) -> impl Iterator<Item = Stuck> {
        let waiting = self.cursors.iter().enumerate().filter(|(_, cursor)| cursor.waiting);
        waiting.map(|(rank, cursor)| Stuck { rank, index: cursor.line as u64 })
    }

    fn upcoming(&self, rank: usize) -> Option<&'a Signature> {
        let (cursor, lines) = (self.cursors[rank], &self.trace.records[rank].lines);
        let rest = lines[cursor.line].calls.clone().skip(cursor.entered);
        rest.chain(lines.get(cursor.line + 1).into_iter().flat_map(|line| line.calls.clone()))
            .next()
            .map(|at| &self.trace.calls[at])
    }

    fn report(&mut self) -> Report {
        let stuck: Vec<_> = self.waiting().collect();
        let upcoming =
            stuck.iter().filter_map(|stuck| Some((stuck.rank, self.upcoming(stuck.rank)?.clone())));
        self.matcher.upcoming = upcoming.collect();
        if let Some(report) = self.matcher.report() {
            return Report { stuck, ..report };
        }
        let cut: Vec<_> = (0..self.cursors.len())
            .filter(|&rank| self.trace.records[rank].open && !self.cursors[rank].waiting)
            .collect();
        if cut.is_empty() {
            let calls = self.trace.records.iter().map(|record| record.lines.len()).sum::<usize>();
            let ok = || {
                Report::new(
                    Verdict::Ok,
                    format!("all calls match ({calls} from {})", name_ranks(0..self.cursors.len())),
                )
            };
            return self.matcher.leak().unwrap_or_else(ok);
        }
        let mut report = Report::new(
            Verdict::Incomplete,
            format!("the record of {} stops early", name_ranks(cut.iter().copied())),
        );
        let waiting: Vec<_> = stuck.iter().map(|stuck| stuck.rank).collect();
        report.rows = self.matcher.rows(&waiting, Some(CommId::WORLD));
        let last = self.trace.records[cut[0]]
            .lines
            .last()
            .and_then(|line| self.trace.calls[line.calls.clone()].last());
        report.rows.extend(last.map(|call| Row::call(format!("last on rank {}", cut[0]), call)));
        report.hints.push("the calls that were recorded match: look for what killed the rank, or kept it busy outside the library".into());
        report
    }
}

impl Trace {
    /// The verdict, with its report.
    pub fn judge(&self) -> Report {
        self.invalid.clone().unwrap_or_else(|| Run::new(self, false).report())
    }

    /// The matcher with all ranks as far as they come, unless a line is invalid.
    pub fn end_state(&self) -> Option<Matcher> {
        self.invalid.is_none().then(|| Run::new(self, false).matcher)
    }
}
