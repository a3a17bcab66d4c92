//! Watching this rank's own calls, and failing those that cannot complete.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rankwise_core::Error;

use super::{GRACE, Node, TICK};
use crate::log::{Channel, Entry};
use crate::message::News;

/// How long a call waits before the rings are pooled.
const PATIENCE: Duration = Duration::from_millis(500);
/// From this wait on, and whenever it has doubled, the log says who is waited for.
pub(super) const NOTEWORTHY: Duration = Duration::from_secs(10);
/// How long after a time-out the root may take to say who was waited for.
const OVERTIME: Duration = Duration::from_millis(1500);

/// The oldest call that is not complete.
pub(super) struct Waiting {
    pub(super) number: u64,
    /// When it was first seen.
    pub(super) since: Instant,
    /// The wait at which to ask for a pool next.
    ask_at: Duration,
    overdue: bool,
}

impl Node {
    pub(super) fn ask_again(&mut self) {
        self.waiting.iter_mut().for_each(|waiting| waiting.ask_at = TICK);
    }

    /// Fails the communicator `comm` here and everywhere, with the first cause that is known.
    pub(crate) fn fail(&mut self, comm: u64, cause: &Error, now: Instant) {
        let mut log = self.log.lock();
        let Some(channel) = log.comms.get(&comm).and_then(|comm| comm.channel.clone()) else { return };
        let completed = log.position(comm).collectives;
        let is_first = channel.failed.set(cause.clone()).is_ok();
        log.fail(comm);
        drop(log);
        if is_first {
            let news = News::Broken {
                comm: channel.identity.name().clone(),
                cause: cause.seen_from_afar(self.rank),
                completed,
            };
            self.learn(news, None, now);
            channel.monitor.interrupt();
        }
    }

    fn healthy(&self) -> Vec<(u64, Arc<Channel>)> {
        self.log
            .lock()
            .channels()
            .filter(|(_, channel)| channel.failed.get().is_none())
            .map(|(id, channel)| (id, channel.clone()))
            .collect()
    }

    pub(super) fn poll_device(&mut self, now: Instant) {
        if self.comparisons.is_none() {
            return;
        }
        for (id, channel) in self.healthy() {
            match channel.monitor.finished() {
                Ok(ticket) => self.log.lock().reached.ticket = ticket,
                // A fault of the network mostly follows a death or an abort, whose news gets a moment to come.
                Err(error) => {
                    let loss = channel
                        .identity
                        .members()
                        .iter()
                        .find_map(|&member| Some(self.loss(member)?.0.clone()));
                    let since = *channel.faulty_since.get_or_init(|| now);
                    loss.or((now - since >= 2 * GRACE).then_some(error))
                        .into_iter()
                        .for_each(|cause| self.fail(id, &cause, now));
                }
            }
        }
    }

    pub(super) fn watch_calls(&mut self, now: Instant) {
        if !self.broken.is_empty() || self.loss(self.rank).is_some() {
            self.fail_the_broken(now);
        }
        let log = self.log.clone();
        let log = log.lock();
        let Some(entry) = log.oldest_open() else { return self.waiting = None };
        self.waiting.take_if(|waiting| waiting.number != entry.number);
        let ask_at = if self.gone.is_empty() { PATIENCE } else { TICK };
        let waiting =
            self.waiting.get_or_insert(Waiting { number: entry.number, since: now, ask_at, overdue: false });
        let (waited, timeout) = (now - waiting.since, entry.timeout.unwrap_or(Duration::MAX));
        let newly_overdue = waited >= timeout && !std::mem::replace(&mut waiting.overdue, true);
        let asks = waited >= waiting.ask_at || newly_overdue;
        if asks {
            waiting.ask_at = if waited < PATIENCE { PATIENCE } else { NOTEWORTHY.max(2 * waited) };
        }
        let members = log.comms.get(&entry.comm).map(|comm| comm.identity.members());
        let mut cause =
            members.filter(|_| waited >= GRACE).and_then(|members| self.needed_loss(entry, members, now));
        if waited >= timeout.saturating_add(OVERTIME) {
            let (rank, call) = (self.rank, &entry.calls()[0]);
            cause.get_or_insert(Error::Timeout(format!(
                "rank {rank} has waited {timeout:.1?}, and the others do not answer\n  rank {rank}  {call}"
            )));
        }
        let comm = entry.comm;
        drop(log);
        match cause {
            Some(cause) => self.fail(comm, &cause, now),
            None if asks => self.ask(true),
            None => {}
        }
    }

    /// The earliest loss of a rank that `entry` needs, once its grace has passed.
    fn needed_loss(&self, entry: &Entry, members: &[usize], now: Instant) -> Option<Error> {
        let needs = |rank: usize| {
            entry.calls().iter().any(|call| {
                if call.op.is_transfer() { members[call.peer] == rank } else { members.contains(&rank) }
            })
        };
        let losses = self
            .gone
            .keys()
            .filter_map(|&rank| self.loss(rank).filter(|(_, since)| now - *since >= GRACE && needs(rank)));
        losses.min_by_key(|(_, since)| *since).map(|(cause, _)| cause.clone())
    }

    /// Fails the communicators that others have given up, unless this rank may still complete a call there
    /// that they have completed.
    fn fail_the_broken(&mut self, now: Instant) {
        for (id, channel) in self.healthy() {
            let broken = self.broken.get(channel.identity.name()).filter(|broken| {
                let log = self.log.lock();
                let Some(entry) = log.open_on(id) else { return true };
                let is_hopeless =
                    !entry.calls()[0].op.is_transfer() && log.position(id).collectives >= broken.completed;
                is_hopeless || now - broken.heard >= GRACE
            });
            let outcast = self.loss(self.rank).map(|(cause, _)| cause);
            if let Some(cause) = outcast.or(broken.map(|broken| &broken.cause)).cloned() {
                self.fail(id, &cause, now);
            }
        }
    }
}
