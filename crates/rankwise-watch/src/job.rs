//! One rank's membership of a job, from its start to its goodbye.

use std::net::IpAddr;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use rankwise_core::{Comm, Error, Identity, Result, seconds_from};
use rankwise_rendezvous::Roster;

use crate::node::{Node, SharedLog};
use crate::thread::Desk;
use crate::trace_file::TraceFile;
use crate::watched::Watched;
use crate::{Connector, Setup};

/// How long a rank may be silent before it counts as frozen or cut off.
const DEFAULT_SILENCE: Duration = Duration::from_secs(30);

pub(crate) struct Job {
    pub(crate) rank: usize,
    pub(crate) hosts: Vec<u32>,
    pub(crate) processes: Vec<u128>,
    pub(crate) ip: Option<IpAddr>,
    pub(crate) timeout: Duration,
    pub(crate) desk: Arc<Desk>,
    pub(crate) log: Arc<SharedLog>,
    pub(crate) connector: Box<dyn Connector>,
    pub(crate) compares: bool,
    pub(crate) trace: Option<TraceFile>,
    /// Why this rank would be leaving if it left now, with the number of its last call then.
    cause: Mutex<Option<(Error, u64)>>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

/// Starts to watch over this rank of the job that `roster` describes, and connects the world.
///
/// `connector` may be the reason why this rank has no backend, which the others are then told.
pub fn start(roster: Roster, connector: Result<Box<dyn Connector>>, timeout: Duration) -> Result<Comm> {
    let (rank, size, log) = (roster.rank, roster.hosts.len(), Arc::new(SharedLog::default()));
    let (hosts, ip) = (roster.hosts.clone(), roster.contacts[rank].tcp.map(|address| address.ip()));
    let processes = roster.contacts.iter().map(|contact| contact.process).collect();
    let silence = seconds_from("RANKWISE_HEARTBEAT")?.unwrap_or(DEFAULT_SILENCE);
    let mut node = Node::new(rank, size, log.clone(), silence, Instant::now());
    let (connector, trace) =
        match connector.and_then(|connector| Ok((connector, TraceFile::from_environment(rank, size)?))) {
            Ok(parts) => parts,
            Err(error) => (Box::new(Unusable(error)) as _, None),
        };
    let compares = connector.compares();
    if !compares {
        node.compare_stamps();
    }
    let desk = Arc::new(Desk {
        node: Mutex::new(node),
        changed: Condvar::new(),
        waker: roster.hub.waker(),
        goodbye: Mutex::new(None),
    });
    let shared = desk.clone();
    let thread = std::thread::Builder::new()
        .name("rankwise-watch".into())
        .spawn(move || crate::thread::run(&shared, roster));
    let thread =
        Mutex::new(Some(thread.map_err(|error| Error::Setup(format!("cannot start a thread: {error}")))?));
    let job = Arc::new(Job {
        rank,
        hosts,
        processes,
        ip,
        timeout,
        desk,
        log,
        connector,
        compares,
        trace,
        cause: Mutex::new(None),
        thread,
    });
    let comm = Comm::new(Watched::connect(&job, Identity::world(rank, size), |_| Ok(None))?);
    comm.set_timeout(Some(timeout));
    Ok(comm)
}

/// Fails to connect, and so tells the others why.
struct Unusable(Error);

impl Connector for Unusable {
    fn connect(&self, _: &Setup<'_>) -> Result<Box<dyn crate::Transport>> {
        Err(self.0.clone())
    }
}

impl Job {
    /// Changes the node, and has the watch thread act on it.
    pub(crate) fn tell<T>(&self, change: impl FnOnce(&mut Node) -> T) -> T {
        let result = change(&mut self.desk.node.lock());
        self.desk.waker.wake();
        result
    }

    /// Waits until `ready` gives a result, or until `deadline`.
    pub(crate) fn wait<T>(
        &self,
        deadline: Option<Instant>,
        mut ready: impl FnMut(&mut Node) -> Option<T>,
    ) -> Option<T> {
        let mut node = self.desk.node.lock();
        loop {
            let result = ready(&mut node);
            if result.is_some() || deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return result;
            }
            self.desk.changed.wait_for(&mut node, 2 * crate::node::TICK);
        }
    }

    /// Notes what this rank has run into. It is the cause of its leaving unless it makes another call.
    pub(crate) fn note_cause(&self, cause: Error) {
        let started = self.log.lock().started;
        let mut noted = self.cause.lock();
        noted.take_if(|(_, at)| *at < started);
        noted.get_or_insert((cause, started));
    }

    pub(crate) fn cause(&self) -> Option<Error> {
        let started = self.log.lock().started;
        let noted = self.cause.lock().clone().filter(|(_, at)| *at == started).map(|(cause, _)| cause);
        noted.or_else(|| std::thread::panicking().then(|| Error::failed(self.rank, "panicked")))
    }

    pub(crate) fn forget_cause(&self) {
        *self.cause.lock() = None;
    }

    /// Says goodbye, and ends the watch thread.
    pub(crate) fn leave(&self) {
        let Some(thread) = self.thread.lock().take() else { return };
        self.trace
            .iter()
            .filter(|_| !std::thread::panicking())
            .for_each(|trace| trace.write(|lines| lines.open(self.rank, false)));
        let cause = self.cause();
        if let Some(Error::Failed { rank, .. }) = cause {
            rankwise_rendezvous::blame(rank);
        }
        let goodbye = self.desk.node.lock().goodbye(cause);
        *self.desk.goodbye.lock() = Some(goodbye);
        self.desk.waker.wake();
        // If it has panicked, the others have seen its links end.
        let _ = thread.join();
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.leave();
    }
}
