//! Whole jobs of nodes, with a queue for a network and a counter for a clock.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rankwise_core::{Error, Identity, Op, Signature};

use super::{Node, SharedLog, TICK};
use crate::Monitor;
use crate::log::Channel;

struct Idle;

impl Monitor for Idle {
    fn interrupt(&self) {}
}

struct Job {
    nodes: Vec<Option<Node>>,
    channels: Vec<Arc<Channel>>,
    now: Instant,
    /// The messages that each rank has sent and received.
    traffic: Vec<usize>,
}

impl Job {
    fn new(size: usize) -> Job {
        let (now, members): (_, Arc<[usize]>) = (Instant::now(), (0..size).collect());
        let channel =
            |rank| Channel::new(Identity::new("world".into(), rank, members.clone()), Arc::new(Idle));
        let channels: Vec<_> = (0..size).map(channel).collect();
        let node = |rank: usize| {
            let log = Arc::new(SharedLog::default());
            log.lock().open(channels[rank].clone());
            Some(Node::new(rank, size, log, Duration::from_secs(30), now))
        };
        Job { nodes: (0..size).map(node).collect(), channels, now, traffic: vec![0; size] }
    }

    fn enter(&mut self, rank: usize, call: Signature) {
        self.nodes[rank]
            .iter()
            .for_each(|node| _ = node.log.lock().begin_with(1, crate::log::Calls::One(call.clone()), None));
    }

    /// A rank that is `None` is dead if `refuses`, and frozen if not.
    fn run(&mut self, time: Duration, refuses: bool) {
        for _ in 0..time.as_millis() / TICK.as_millis() {
            self.now += TICK;
            let mut due: VecDeque<_> = (0..self.nodes.len()).collect();
            while let Some(from) = due.pop_front() {
                let Some(node) = &mut self.nodes[from] else { continue };
                node.step(self.now);
                for (to, message) in std::mem::take(&mut node.outbox) {
                    self.traffic[from] += 1;
                    self.traffic[to] += 1;
                    match &mut self.nodes[to] {
                        Some(node) => node.receive(from, message, self.now),
                        None => self.nodes[from]
                            .iter_mut()
                            .filter(|_| refuses)
                            .for_each(|node| node.unlink(to, self.now)),
                    }
                    if due.back() != Some(&to) {
                        due.push_back(to);
                    }
                }
            }
        }
    }

    fn errors(&self) -> impl Iterator<Item = Option<&Error>> {
        self.channels
            .iter()
            .zip(&self.nodes)
            .filter(|(_, node)| node.is_some())
            .map(|(channel, _)| channel.failed.get())
    }
}

#[test]
fn watching_costs_a_rank_no_more_at_1024_ranks_than_at_64() {
    let busiest = |size| {
        let mut job = Job::new(size);
        job.run(Duration::from_secs(10), true);
        job.traffic.into_iter().max().unwrap()
    };
    // Seventeen neighbours, each with a beat a second both ways and one at the start.
    assert_eq!(busiest(1024), busiest(512));
    assert!(
        busiest(1024) <= 17 * 2 * 11 && busiest(64) >= 16 * 2 * 10,
        "{} against {}",
        busiest(1024),
        busiest(64)
    );
}

#[test]
fn a_cycle_through_1024_ranks_is_reported_to_all_within_two_seconds() {
    let mut job = Job::new(1024);
    for rank in 0..1024 {
        let mut send = Signature::new(Op::Send);
        send.peer = (rank + 1) % 1024;
        job.enter(rank, send);
    }
    job.run(Duration::from_secs(2), true);
    assert!(job.errors().all(|error| {
        error.is_some_and(|error| error.to_string().starts_with("deadlock: 1024 ranks wait in a cycle"))
    }));
}

#[test]
fn a_slow_rank_is_never_failed() {
    let mut job = Job::new(40);
    (0..39).for_each(|rank| job.enter(rank, Signature::new(Op::Barrier)));
    job.run(Duration::from_secs(9), true);
    assert!(job.errors().all(|error| error.is_none()));
}

#[test]
fn the_loss_of_the_root_or_an_inner_rank_reaches_all() {
    for (lost, refuses, within, text) in
        [(0, true, 2, "died"), (1, true, 2, "died"), (0, false, 32, "frozen"), (299, false, 32, "frozen")]
    {
        let mut job = Job::new(300);
        job.nodes[lost] = None;
        (0..300).for_each(|rank| job.enter(rank, Signature::new(Op::Barrier)));
        job.run(Duration::from_secs(within), refuses);
        let names_it = |error: &Error| matches!(error, Error::Failed { rank, message, .. } if *rank == lost && message.contains(text));
        assert!(job.errors().all(|error| error.is_some_and(names_it)), "{:?}", job.errors().next());
    }
}
