//! One rank's part in the watch, apart from all sockets and clocks: messages and ticks go in, and messages
//! come out.

mod compare;
mod pool;
#[cfg(test)]
mod tests;
mod waits;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Acquire};
use std::time::{Duration, Instant};

use rankwise_core::Error;

use crate::log::Log;
use crate::message::{Departure, Message, News, Parts};
use crate::tree::Tree;

pub(crate) const TICK: Duration = Duration::from_millis(50);
/// A call that a lost peer had done its part of gets this long to complete all the same.
pub(crate) const GRACE: Duration = Duration::from_millis(250);

/// A lock that is seldom contended. Releasing it is a plain store, which saves a small call several percent.
pub(crate) type QuickLock<T> = spin::mutex::SpinMutex<T, spin::Yield>;

/// The log, which the calling thread writes on every call.
#[derive(Default)]
pub(crate) struct SharedLog {
    log: QuickLock<Log>,
    /// The last call that has returned: a store is cheaper than a second lock.
    pub(crate) returned: AtomicU64,
}

impl SharedLog {
    #[inline]
    pub(crate) fn lock(&self) -> impl std::ops::DerefMut<Target = Log> {
        let mut log = self.log.lock();
        log.reached.returned = self.returned.load(Acquire);
        log
    }
}

pub(crate) struct Broken {
    pub(crate) cause: Error,
    completed: u64,
    heard: Instant,
}

pub(crate) struct Node {
    pub(crate) rank: usize,
    size: usize,
    log: Arc<SharedLog>,
    /// How long a neighbour may be silent.
    pub(crate) silence: Duration,
    tree: Tree,
    tree_is_stale: bool,
    heard: HashMap<usize, Instant>,
    last_tick: Instant,
    last_beat: Option<Instant>,
    /// Ranks whose links have ended. Their goodbye may yet come another way.
    unlinked: BTreeMap<usize, Instant>,
    pub(crate) gone: BTreeMap<usize, (Departure, Instant)>,
    pub(crate) broken: HashMap<Arc<str>, Broken>,
    pub(crate) withdrawn: HashSet<(usize, Arc<str>)>,
    pub(crate) recovering: Option<(Arc<str>, Error)>,
    /// Whether this rank has closed a communicator since the last tick.
    pub(crate) has_closed: bool,
    waiting: Option<waits::Waiting>,
    pools: pool::Pools,
    comparisons: Option<compare::Comparisons>,
    /// The parts of gathers that this rank leads, and the results of those that it does not.
    pub(crate) parts: HashMap<String, BTreeMap<usize, Vec<u8>>>,
    pub(crate) gathered: HashMap<String, Parts>,
    pub(crate) outbox: Vec<(usize, Message)>,
}

impl Node {
    pub(crate) fn new(
        rank: usize,
        size: usize,
        log: Arc<SharedLog>,
        silence: Duration,
        now: Instant,
    ) -> Node {
        log.lock().reached.agreed = u64::MAX;
        let tree = Tree::of(rank, size, |_| true);
        Node {
            rank,
            size,
            log,
            silence,
            heard: tree.neighbours().map(|neighbour| (neighbour, now)).collect(),
            outbox: tree.parent.map(|parent| (parent, Message::Beat)).into_iter().collect(),
            tree,
            tree_is_stale: false,
            last_tick: now,
            last_beat: None,
            unlinked: BTreeMap::new(),
            gone: BTreeMap::new(),
            broken: HashMap::new(),
            withdrawn: HashSet::new(),
            recovering: None,
            has_closed: false,
            waiting: None,
            pools: pool::Pools::default(),
            comparisons: None,
            parts: HashMap::new(),
            gathered: HashMap::new(),
        }
    }

    pub(crate) fn receive(&mut self, from: usize, message: Message, now: Instant) {
        self.heard.entry(from).and_modify(|heard| *heard = now);
        if let Some((lost @ Departure::Lost(_), _)) = self
            .gone
            .get(&from)
            .filter(|_| !matches!(message, Message::News(News::Gone(rank, _)) if rank == from))
        {
            // A rank that was given up stays out, and is told so. What it thinks of the others counts no more.
            let news = Message::News(News::Gone(from, lost.clone()));
            return self.outbox.extend(matches!(message, Message::Beat).then_some((from, news)));
        }
        match message {
            Message::Beat => {}
            Message::News(news) => self.learn(news, Some(from), now),
            Message::Ask { needed } => self.ask(needed),
            Message::Pool(pool) => self.answer(pool, now),
            Message::Answer(answer) => self.collect(*answer),
            Message::Part { key, bytes } => drop(self.parts.entry(key).or_default().insert(from, bytes)),
            Message::Parts { key, parts } => drop(self.gathered.insert(key, parts)),
            Message::Stamps { stream, parties, stamps } => self.judge(from, stream, parties, stamps),
            Message::Agreed { stream, calls } => self.note_agreed(stream, calls),
        }
    }

    /// Takes in news, and passes on what was not known.
    pub(crate) fn learn(&mut self, news: News, from: Option<usize>, now: Instant) {
        match news.clone() {
            News::Gone(rank, departure) => {
                // A goodbye says more than a lost link, and may overtake it.
                let is_new = |known: &(Departure, _)| {
                    matches!((&known.0, &departure), (Departure::Lost(_), Departure::Left { .. }))
                };
                if rank >= self.size || !self.gone.get(&rank).is_none_or(is_new) {
                    return;
                }
                self.gone.insert(rank, (departure, now));
                self.tree_is_stale = true;
            }
            News::Withdrawn(rank, comm) => {
                if !self.withdrawn.insert((rank, comm)) {
                    return;
                }
            }
            News::Broken { comm, .. } if self.broken.contains_key(&comm) => return,
            News::Broken { comm, cause, completed } => {
                self.note_broken(comm, Broken { cause, completed, heard: now }, now)
            }
        }
        let others = self
            .tree
            .neighbours()
            .filter(|&neighbour| Some(neighbour) != from && !self.unlinked.contains_key(&neighbour));
        self.outbox.extend(others.map(|neighbour| (neighbour, Message::News(news.clone()))));
    }

    fn note_broken(&mut self, comm: Arc<str>, broken: Broken, now: Instant) {
        self.broken.insert(comm.clone(), broken);
        self.withdraw_if_closed(&comm, now);
    }

    /// Tells the survivors of a failure not to wait for this rank in `shrink`, if it has closed `comm`.
    pub(crate) fn withdraw_if_closed(&mut self, comm: &Arc<str>, now: Instant) {
        let has_closed = self
            .log
            .lock()
            .comms
            .values()
            .any(|known| known.channel.is_none() && known.identity.name() == comm);
        if has_closed && self.broken.contains_key(comm) {
            self.learn(News::Withdrawn(self.rank, comm.clone()), None, now);
        }
    }

    /// The link to `rank` has ended, or could not be made.
    pub(crate) fn unlink(&mut self, rank: usize, now: Instant) {
        self.unlinked.entry(rank).or_insert(now);
        self.tree_is_stale = true;
    }

    /// Why `rank` counts as lost, and since when.
    pub(crate) fn loss(&self, rank: usize) -> Option<(&Error, Instant)> {
        match self.gone.get(&rank)? {
            (Departure::Lost(cause), since) => Some((cause, *since)),
            (Departure::Left { .. }, _) => None,
        }
    }

    /// Does what is due. Call it after each batch of messages, and at least once a [`TICK`].
    pub(crate) fn step(&mut self, now: Instant) {
        if now - self.last_tick >= TICK {
            self.tick(now);
        }
        if std::mem::take(&mut self.tree_is_stale) {
            self.regrow(now);
        }
        self.ship_stamps();
        self.watch_calls(now);
        self.run_pools(now);
    }

    fn tick(&mut self, now: Instant) {
        // If this process was stopped, the silence was its own.
        let gap = now - std::mem::replace(&mut self.last_tick, now);
        self.heard.values_mut().filter(|_| gap > 4 * TICK).for_each(|heard| *heard = now.min(*heard + gap));
        let unlinked = self
            .unlinked
            .iter()
            .filter(|(rank, since)| !self.gone.contains_key(rank) && now - **since >= TICK);
        let mut lost: Vec<_> = unlinked
            .map(|(&rank, _)| (rank, Error::failed(rank, "died: it was killed, or exited without closing")))
            .collect();
        for (&rank, _) in self.heard.iter().filter(|(_, heard)| now - **heard >= self.silence) {
            let (silence, witness) = (self.silence, self.rank);
            lost.push((rank, Error::failed(rank, format_args!("is frozen or cut off: rank {witness} has heard nothing of it for {silence:?} (RANKWISE_HEARTBEAT)"))));
        }
        for (rank, cause) in lost {
            self.learn(News::Gone(rank, Departure::Lost(cause)), None, now);
        }
        if self.last_beat.is_none_or(|last| now - last >= (self.silence / 8).min(Duration::from_secs(1))) {
            self.last_beat = Some(now);
            self.outbox.extend(self.tree.neighbours().map(|neighbour| (neighbour, Message::Beat)));
        }
        if std::mem::take(&mut self.has_closed) {
            self.ask(false);
        }
        self.poll_device(now);
    }

    /// Finds new neighbours for those that have gone, and tells them all that is known.
    fn regrow(&mut self, now: Instant) {
        let is_there =
            |rank| rank == self.rank || !self.gone.contains_key(&rank) && !self.unlinked.contains_key(&rank);
        self.tree = Tree::of(self.rank, self.size, is_there);
        let before = std::mem::take(&mut self.heard);
        for neighbour in self.tree.neighbours() {
            self.heard.insert(neighbour, before.get(&neighbour).copied().unwrap_or(now));
            if !before.contains_key(&neighbour) {
                let gone =
                    self.gone.iter().map(|(&rank, (departure, _))| News::Gone(rank, departure.clone()));
                let broken = self.broken.iter().map(|(comm, broken)| News::Broken {
                    comm: comm.clone(),
                    cause: broken.cause.clone(),
                    completed: broken.completed,
                });
                let withdrawn =
                    self.withdrawn.iter().map(|(rank, comm)| News::Withdrawn(*rank, comm.clone()));
                self.outbox.extend(
                    broken
                        .chain(withdrawn)
                        .chain(gone)
                        .map(Message::News)
                        .chain([Message::Beat])
                        .map(|message| (neighbour, message)),
                );
            }
        }
        // What was asked of a root that has gone, or is now to be judged differently, is asked again.
        self.ask_again();
    }

    /// What this rank says when it has closed its last communicator.
    pub(crate) fn goodbye(&self, cause: Option<Error>) -> Message {
        let log = self.log.lock();
        let positions =
            log.comms.iter().map(|(&id, comm)| (comm.identity.name().clone(), log.position(id))).collect();
        Message::News(News::Gone(self.rank, Departure::Left { cause, positions }))
    }

    /// Whether a link to `rank` is worth making.
    pub(crate) fn is_reachable(&self, rank: usize) -> bool {
        rank < self.size && !self.gone.contains_key(&rank) && !self.unlinked.contains_key(&rank)
    }
}
