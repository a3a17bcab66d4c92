//! An all-to-all in which each rank names the few that it talks to.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::panic::Location;
use std::sync::Arc;

use parking_lot::Mutex;
use rankwise_core::{Comm, Error, Pending, ReduceOp, Result};

use crate::Message;
use crate::wire::{self, ABANDONED, HEAVIEST_BATCH, LAST, Route};

#[derive(Default)]
struct Neighbour {
    /// `None` unless it is a destination.
    outbox: Option<VecDeque<Message>>,
    /// `None` unless it is a source.
    inbox: Option<Vec<Message>>,
    /// Whether the last batch has yet to leave, and to come.
    sending: bool,
    receiving: bool,
}

#[derive(Default)]
struct State {
    neighbours: BTreeMap<usize, Neighbour>,
    queued: usize,
    finished: bool,
    complete: bool,
    /// The first neighbour that has dropped its end.
    failure: Option<Error>,
}

impl State {
    /// The next batches, of about `budget` bytes together. A neighbour with which either way is open gets a
    /// header and sends one, so that it hears if this rank drops out.
    fn depart(&mut self, budget: usize, abandons: bool) -> Vec<Route> {
        let busy = self
            .neighbours
            .values()
            .filter(|neighbour| neighbour.outbox.as_ref().is_some_and(|outbox| !outbox.is_empty()));
        let share = (budget / busy.count().max(1)).min(HEAVIEST_BATCH);
        let open =
            self.neighbours.iter_mut().filter(|(_, neighbour)| neighbour.sending || neighbour.receiving);
        let route = |(&peer, neighbour): (&usize, &mut Neighbour)| {
            let (mut outgoing, mut weight) = (Vec::new(), 0);
            while let Some(message) = neighbour.outbox.as_mut().and_then(|outbox| {
                outbox.pop_front_if(|next| !abandons && (weight == 0 || weight + next.weight() <= share))
            }) {
                weight += message.weight();
                outgoing.push(message);
            }
            self.queued -= weight;
            neighbour.sending =
                neighbour.outbox.as_ref().is_some_and(|outbox| !self.finished || !outbox.is_empty());
            let says = if abandons {
                ABANDONED
            } else if neighbour.sending {
                0
            } else {
                LAST
            };
            Route { peer, says: Some(says), outgoing, hears: Some(0), incoming: Vec::new() }
        };
        open.map(route).collect()
    }

    fn arrive(&mut self, comm: &Comm, routes: Vec<Route>) {
        for Route { peer, hears, mut incoming, .. } in routes {
            let (Some(neighbour), Some(hears)) = (self.neighbours.get_mut(&peer), hears) else { continue };
            neighbour.inbox.iter_mut().for_each(|inbox| inbox.append(&mut incoming));
            neighbour.receiving = hears & (LAST | ABANDONED) == 0;
            if hears & ABANDONED != 0 {
                neighbour.sending = false;
                self.failure.get_or_insert(Error::failed(
                    comm.members()[peer],
                    "dropped a SparseAllToAll before it had waited for it",
                ));
            }
        }
        self.complete = self.finished
            && self.neighbours.values().all(|neighbour| !neighbour.sending && !neighbour.receiving);
    }
}

/// Runs one round, or all that are left, and says whether the exchange is complete.
async fn rounds(comm: Comm, state: Arc<Mutex<State>>, budget: Option<usize>) -> Result<bool> {
    if budget.is_none() && !state.lock().finished {
        return Err(Error::Invalid("wait would never return before insert_finished; call that first".into()));
    }
    loop {
        let routes = state.lock().depart(budget.unwrap_or(usize::MAX), false);
        let routes = wire::exchange(&comm, routes).await?;
        let mut state = state.lock();
        state.arrive(&comm, routes);
        if state.complete || budget.is_some() {
            return state.failure.clone().map_or(Ok(state.complete), Err);
        }
    }
}

/// Fails on every member if any two lists disagree, or one is out of range.
async fn compare_lists(comm: &Comm, sources: &[usize], destinations: &[usize]) -> Result<()> {
    let (size, rank) = (comm.size(), comm.rank());
    // If the lists agree, every pair is hashed once at each end. Only otherwise does the cost grow with the size.
    let total = |peers: &[usize], pair: &dyn Fn(usize) -> (usize, usize)| {
        let hash = |&peer| BuildHasherDefault::<DefaultHasher>::new().hash_one(pair(peer));
        BTreeSet::from_iter(peers).into_iter().map(hash).fold(0, u64::wrapping_add)
    };
    let balance = total(destinations, &|to| (rank, to)).wrapping_sub(total(sources, &|from| (from, rank)));
    if comm.start().all_reduce_in_place([balance], ReduceOp::Sum).await? == [0] {
        return Ok(());
    }
    let (mut sends, mut expects) = (vec![0u8; size], vec![0u8; size]);
    let mark = |flags: &mut [u8], peers: &[usize]| {
        peers.iter().filter(|&&peer| flags.get_mut(peer).map(|flag| *flag = 1).is_none()).min().copied()
    };
    let stray = mark(&mut sends, destinations).into_iter().chain(mark(&mut expects, sources)).next();
    let (_, comes) = comm.start().all_to_all(sends, vec![0u8; size]).await?;
    // The least of these codes wins: a stray neighbour, or else the lowest pair, with whether it is unexpected.
    let odd = (0..size).find(|&source| comes[source] != expects[source]);
    let code =
        stray.map(|_| rank as u64).or(
            odd.map(|source| 1 << 63 | (source as u64) << 32 | (rank as u64) << 1 | u64::from(comes[source]))
        );
    let [code] = comm.start().all_reduce_in_place([code.unwrap_or(u64::MAX)], ReduceOp::Min).await?;
    let (from, to) = (code << 1 >> 33, code as u32 >> 1);
    let text = match (code, stray) {
        (u64::MAX, _) => return Ok(()),
        (_, Some(peer)) => {
            return Err(Error::Invalid(format!(
                "rank {rank} lists neighbour {peer}, which is out of range for {size} members"
            )));
        }
        _ if code >> 63 == 0 => {
            return Err(Error::failed(
                comm.members()[code as usize % size],
                "lists a neighbour that is out of range",
            ));
        }
        _ if code & 1 == 1 => format!(
            "rank {from} has rank {to} as a destination, but rank {to} does not have rank {from} as a source"
        ),
        _ => format!(
            "rank {to} has rank {from} as a source, but rank {from} does not have rank {to} as a destination"
        ),
    };
    Err(Error::Mismatch(format!(
        "the neighbours of a SparseAllToAll on \"{}\" disagree: {text}",
        comm.name()
    )))
}

/// Each rank names its sources and destinations, inserts messages, says that it has finished, waits, and
/// extracts by source. What a source sent comes out in the order in which it was inserted.
///
/// Inserting only queues, and any number of threads may do it at once. Data moves in [`wait`](Self::wait)
/// and [`round`](Self::round), which have their place in the rank's order and involve its neighbours alone.
/// Dropping an unfinished exchange fails those two calls on the neighbours.
pub struct SparseAllToAll {
    comm: Comm,
    /// Where it was made, which stands for its drop in reports.
    site: &'static Location<'static>,
    state: Arc<Mutex<State>>,
}

impl SparseAllToAll {
    /// Every member must make this call. A rank may be its own neighbour, and may have none.
    ///
    /// # Errors
    /// On every member, if a rank lists a destination that does not list it as a source, or the reverse.
    #[track_caller]
    pub fn new(comm: &Comm, sources: &[usize], destinations: &[usize]) -> Result<SparseAllToAll> {
        comm.sequence(async |comm| compare_lists(&comm, sources, destinations).await)?;
        Ok(SparseAllToAll::agreed(comm.clone(), Location::caller(), sources, destinations))
    }

    /// Starts [`new`](Self::new).
    #[track_caller]
    pub fn start_new(comm: &Comm, sources: &[usize], destinations: &[usize]) -> Pending<SparseAllToAll> {
        let (outer, site, sources, destinations) =
            (comm.clone(), Location::caller(), sources.to_vec(), destinations.to_vec());
        comm.start().sequence(async move |comm| {
            compare_lists(&comm, &sources, &destinations).await?;
            Ok(SparseAllToAll::agreed(outer, site, &sources, &destinations))
        })
    }

    fn agreed(
        comm: Comm,
        site: &'static Location<'static>,
        sources: &[usize],
        destinations: &[usize],
    ) -> SparseAllToAll {
        let mut state = State::default();
        for &peer in destinations {
            let neighbour = state.neighbours.entry(peer).or_default();
            (neighbour.outbox, neighbour.sending) = (Some(VecDeque::new()), peer != comm.rank());
        }
        for &peer in sources {
            let neighbour = state.neighbours.entry(peer).or_default();
            (neighbour.inbox, neighbour.receiving) = (Some(Vec::new()), peer != comm.rank());
        }
        SparseAllToAll { comm, site, state: Arc::new(Mutex::new(state)) }
    }

    /// Queues `message` for the destination `peer`. One for this rank itself is handed over as it is.
    ///
    /// # Errors
    /// After [`insert_finished`](Self::insert_finished), or if `peer` is no destination.
    pub fn insert(&self, peer: usize, message: Message) -> Result<()> {
        let (is_own, weight) = (peer == self.comm.rank(), message.weight());
        if !is_own {
            wire::check(&self.comm, &message)?;
        }
        let state = &mut *self.state.lock();
        match state.neighbours.get_mut(&peer) {
            _ if state.finished => {
                return Err(Error::Invalid("insert was called after insert_finished".into()));
            }
            Some(Neighbour { outbox: Some(_), inbox: Some(inbox), .. }) if is_own => inbox.push(message),
            Some(Neighbour { outbox: Some(outbox), .. }) => {
                outbox.push_back(message);
                state.queued += weight;
            }
            _ => return Err(Error::Invalid(format!("rank {peer} is no destination of this exchange"))),
        }
        Ok(())
    }

    /// Says that this rank will insert no more.
    ///
    /// # Errors
    /// If it has said so before.
    pub fn insert_finished(&self) -> Result<()> {
        match std::mem::replace(&mut self.state.lock().finished, true) {
            false => Ok(()),
            true => Err(Error::Invalid("insert_finished was called twice".into())),
        }
    }

    /// Sends all that is queued, and returns once all sources have finished and their messages have come.
    ///
    /// # Errors
    /// Before [`insert_finished`](Self::insert_finished), or if a neighbour has dropped its end.
    #[track_caller]
    pub fn wait(&self) -> Result<()> {
        self.comm.sequence(|comm| rounds(comm, self.state.clone(), None)).map(drop)
    }

    /// Starts [`wait`](Self::wait).
    #[track_caller]
    pub fn start_wait(&self) -> Pending<()> {
        let state = self.state.clone();
        self.comm.start().sequence(async |comm| rounds(comm, state, None).await.map(drop))
    }

    /// Sends about `budget` bytes of what is queued, and receives what the sources send in the same round.
    /// Each destination gets its share, and at least one message. Says whether the exchange is complete.
    ///
    /// Neighbours run their rounds together, so between two rounds they must make the same other calls.
    /// Once it is complete, a round does nothing.
    #[track_caller]
    pub fn round(&self, budget: usize) -> Result<bool> {
        self.comm.sequence(|comm| rounds(comm, self.state.clone(), Some(budget)))
    }

    /// Starts [`round`](Self::round).
    #[track_caller]
    pub fn start_round(&self, budget: usize) -> Pending<bool> {
        let state = self.state.clone();
        self.comm.start().sequence(move |comm| rounds(comm, state, Some(budget)))
    }

    /// About how many bytes are queued and have not left, for a producer to pace itself by.
    pub fn queued_bytes(&self) -> usize {
        self.state.lock().queued
    }

    /// Takes the messages that have come from the source `peer` so far.
    pub fn extract_arrived(&self, peer: usize) -> Result<Vec<Message>> {
        let inbox = self
            .state
            .lock()
            .neighbours
            .get_mut(&peer)
            .and_then(|neighbour| neighbour.inbox.as_mut().map(std::mem::take));
        inbox.ok_or_else(|| Error::Invalid(format!("rank {peer} is no source of this exchange")))
    }

    /// Takes all messages from the source `peer` that have not been taken yet.
    ///
    /// # Errors
    /// Unless the exchange is complete, or if `peer` is no source.
    pub fn extract(&self, peer: usize) -> Result<Vec<Message>> {
        match &*self.state.lock() {
            State { failure: Some(failure), .. } => return Err(failure.clone()),
            State { complete: false, .. } => {
                return Err(Error::Invalid(
                    "extract was called before the exchange was complete; call wait first".into(),
                ));
            }
            State { .. } => {}
        }
        self.extract_arrived(peer)
    }
}

impl Drop for SparseAllToAll {
    fn drop(&mut self) {
        if self.state.lock().neighbours.values().all(|neighbour| !neighbour.sending && !neighbour.receiving) {
            return;
        }
        if std::thread::panicking() {
            return self.comm.abort("it panicked, and dropped an unfinished SparseAllToAll");
        }
        let state = self.state.clone();
        // This last round meets the neighbours' next, whether that is a wait or their own drop. If it fails,
        // the communicator has, and says so.
        self.comm.at(self.site).start().sequence(async move |comm| {
            let routes = state.lock().depart(0, true);
            wire::exchange(&comm, routes).await.map(drop).or(Ok(()))
        });
    }
}

impl std::fmt::Debug for SparseAllToAll {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("SparseAllToAll").field("comm", &self.comm).finish_non_exhaustive()
    }
}
