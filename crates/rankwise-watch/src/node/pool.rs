//! Pooling the ranks' rings at the root, which runs the matcher on them.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rankwise_check::trace::{Reader, Trace, Writer};
use rankwise_check::{Matcher, name_ranks};
use rankwise_core::Error;

use super::waits::NOTEWORTHY;
use super::{Node, TICK};
use crate::message::{Answer, Departure, Message, News};

/// How long the root waits for answers, beside an allowance for each rank.
const ANSWER_TIME: Duration = Duration::from_millis(400);
const ANSWER_TIME_PER_RANK: Duration = Duration::from_micros(500);

/// The root's state.
#[derive(Default)]
pub(super) struct Pools {
    /// Whether this rank has yet to pass a request up, or as the root to start a pool; and if it is needed.
    asked: Option<bool>,
    number: u64,
    running: Option<(Instant, BTreeMap<usize, Answer>)>,
    /// No pool starts before this, so that pooling takes a bounded share of the root's time.
    rests_until: Option<Instant>,
    saw_waiters: bool,
    /// The longest wait that the log has been told of.
    logged: Duration,
}

impl Node {
    pub(crate) fn ask(&mut self, needed: bool) {
        self.pools.asked = self.pools.asked.max(Some(needed));
    }

    pub(super) fn answer(&mut self, pool: u64, now: Instant) {
        self.outbox.extend(self.tree.children.iter().map(|&child| (child, Message::Pool(pool))));
        let log = self.log.lock();
        let waited = self.waiting.as_ref().map_or(Duration::ZERO, |waiting| now - waiting.since);
        let overdue = log
            .oldest_open()
            .filter(|entry| self.waiting.as_ref().is_some_and(|waiting| waiting.number == entry.number))
            .and_then(|entry| {
                let timeout = entry.timeout.filter(|&timeout| waited >= timeout)?;
                Some((
                    log.comms.get(&entry.comm)?.identity.name().clone(),
                    log.position(entry.comm).collectives,
                    timeout,
                ))
            });
        let (record, comms) = (
            log.record(self.rank, self.size, false),
            log.comms.values().map(|comm| comm.identity.name().clone()).collect(),
        );
        let holds = log
            .channels()
            .filter(|(_, channel)| channel.shrunk.get().is_none())
            .map(|(_, channel)| channel.identity.name().clone())
            .collect();
        drop(log);
        self.collect(Answer {
            holds,
            pool,
            rank: self.rank,
            record,
            comms,
            waited,
            overdue,
            recovering: self.recovering.clone(),
        });
    }

    pub(super) fn collect(&mut self, answer: Answer) {
        match (self.tree.parent, &mut self.pools.running) {
            (Some(parent), _) => self.outbox.push((parent, Message::Answer(Box::new(answer)))),
            (None, Some((_, answers))) if answer.pool == self.pools.number && answer.rank < self.size => {
                drop(answers.insert(answer.rank, answer))
            }
            (None, _) => {}
        }
    }

    pub(super) fn run_pools(&mut self, now: Instant) {
        if let Some(parent) = self.tree.parent {
            return self
                .outbox
                .extend(self.pools.asked.take().map(|needed| (parent, Message::Ask { needed })));
        }
        if self.pools.running.is_none() && self.pools.rests_until.is_none_or(|until| now >= until) {
            // A new root has seen no pool, and so cannot know that nobody waits.
            let may_matter = self.pools.saw_waiters || self.rank > 0 && self.pools.number == 0;
            if self.pools.asked.take().is_some_and(|needed| needed || may_matter) {
                self.pools.number += 1;
                self.pools.running = Some((now, BTreeMap::new()));
                self.answer(self.pools.number, now);
            }
        }
        let (patience, expected) =
            (ANSWER_TIME + ANSWER_TIME_PER_RANK * self.size as u32, self.size - self.gone.len());
        if let Some((started, answers)) = self
            .pools
            .running
            .take_if(|(started, answers)| answers.len() >= expected || now - *started >= patience)
        {
            let settled = self.conclude(&answers, now);
            self.pools.rests_until =
                Some(now + 2 * (now - started) + if settled { Duration::ZERO } else { TICK });
            if !settled || answers.len() < expected && self.pools.saw_waiters {
                self.ask(true);
            }
        }
    }

    fn trace(&self, answers: &BTreeMap<usize, Answer>) -> Option<Trace> {
        let (mut reader, mut absent) = (Reader::default(), Writer::new(self.size));
        let declared: HashSet<&Arc<str>> = answers.values().flat_map(|answer| &answer.comms).collect();
        for answer in answers.values() {
            reader.read("a ring", answer.record.as_bytes()).ok()?;
        }
        for rank in (0..self.size).filter(|rank| !answers.contains_key(rank)) {
            match self.gone.get(&rank) {
                Some((Departure::Left { positions, .. }, _)) => {
                    positions
                        .iter()
                        .filter(|(comm, _)| declared.contains(comm))
                        .for_each(|(comm, position)| absent.position(rank, comm, position));
                }
                _ => absent.open(rank, true),
            }
        }
        reader.read("the absent", absent.take().as_bytes()).ok()?;
        reader.finish().ok()
    }

    /// Breaks the communicators on which calls can never complete. Says whether it found none: one
    /// fault may hide another, which the next pool shows.
    fn conclude(&mut self, answers: &BTreeMap<usize, Answer>, now: Instant) -> bool {
        let Some(trace) = self.trace(answers) else { return true };
        let Some(matcher) = trace.end_state() else { return true };
        let waiters: Vec<_> =
            answers.keys().filter_map(|&rank| Some((rank, matcher.seat(rank)?.comm))).collect();
        self.pools.saw_waiters = !waiters.is_empty();
        let verdict = |comm, cause: &Error| {
            let (comm, completed) = matcher.progress(comm);
            News::Broken { comm: comm.clone(), cause: cause.clone(), completed }
        };
        // A shrink ends by itself, unless a member that it needs is waiting in a call that has not failed.
        let held: HashSet<_> = waiters
            .iter()
            .filter(|&&(_, comm)| !self.broken.contains_key(matcher.progress(comm).0))
            .flat_map(|(rank, _)| &answers[rank].holds)
            .collect();
        let excuse = |rank: usize| match self.gone.get(&rank) {
            Some((Departure::Left { cause, .. }, _)) => cause.as_ref(),
            _ => answers
                .get(&rank)?
                .recovering
                .as_ref()
                .filter(|(comm, _)| held.contains(comm))
                .map(|(_, cause)| cause),
        };
        let mut seen = HashSet::new();
        let distinct = waiters
            .iter()
            .filter(|(rank, _)| matcher.collective_of(*rank).is_none_or(|comm| seen.insert(comm)));
        let mut news: Vec<_> = distinct
            .filter_map(|&(rank, comm)| {
                Some(verdict(comm, matcher.waits_for(rank).into_iter().find_map(excuse)?))
            })
            .collect();
        // Ranks that only wait for a faulty communicator are left waiting: its members may deal with the error.
        let fault = matcher.diagnose();
        let is_new = |comm: &_| !self.broken.contains_key(matcher.progress(*comm).0);
        if let Some((report, origins)) =
            fault.as_ref().filter(|(_, origins)| news.is_empty() && origins.iter().all(is_new))
        {
            let cause = report.to_error();
            news.extend(origins.iter().map(|&comm| verdict(comm, &cause)));
        }
        let settled = fault.is_none();
        let overdue: BTreeMap<_, _> =
            answers.values().rev().filter_map(|answer| Some((&answer.overdue.as_ref()?.0, answer))).collect();
        for (rank, (comm, completed, timeout)) in
            overdue.into_values().filter_map(|answer| Some((answer.rank, answer.overdue.clone()?)))
        {
            news.push(News::Broken {
                comm,
                cause: Error::Timeout(matcher.time_out(rank, timeout).body()),
                completed,
            });
        }
        if news.is_empty() {
            self.log_waits(&matcher, answers);
        }
        news.into_iter().for_each(|news| self.learn(news, None, now));
        self.watch_calls(now);
        settled
    }

    fn log_waits(&mut self, matcher: &Matcher, answers: &BTreeMap<usize, Answer>) {
        let Some(longest) = answers.values().max_by_key(|answer| answer.waited) else { return };
        let (rank, waited) = (longest.rank, longest.waited);
        if waited < self.pools.logged {
            self.pools.logged = Duration::ZERO;
        }
        if let Some(call) =
            matcher.open_calls(rank).next().filter(|_| waited >= NOTEWORTHY.max(self.pools.logged * 3 / 2))
        {
            self.pools.logged = waited;
            let text = format!(
                "rank {rank} has waited {waited:.0?} for {}, in {call}",
                name_ranks(matcher.waited_for(rank))
            );
            match tracing::dispatcher::has_been_set() {
                true => tracing::warn!("{text}"),
                false => eprintln!("rankwise: {text}"),
            }
        }
    }
}
