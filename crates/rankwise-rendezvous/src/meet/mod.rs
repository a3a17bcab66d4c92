//! The meeting at rank 0 that starts a job.
//!
//! Each rank says [`Hello`]. Once all have, rank 0 welcomes them with the job's secret and says whether it
//! spans hosts. Each then opens its own listener, on TCP only if it does, and sends its [`Contact`]; and
//! rank 0 sends all contacts to all.
//!
//! Rank 0 always listens on a local socket that is named after the job, which goes when the process does:
//! so there is no address that could be stale. Where a store holds the address, a rank that finds nobody
//! there, or the wrong key, reads it again.

mod guest;
mod host;
mod lobby;

use std::hash::BuildHasher;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::MetadataExt;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

pub use lobby::Lobby;
use rankwise_core::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::{Hub, Place, random};

/// Starts a hello, and is followed by the version, so that all versions can read both.
const MAGIC: [u8; 8] = *b"rankwise";
/// The version of all that ranks say to each other, here and on every backend.
const PROTOCOL: u8 = 1;

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Hello {
    job: String,
    rank: usize,
    size: usize,
    backend: String,
    host: String,
    /// How much longer this rank will wait.
    patience: Duration,
}

/// The first variant is the same in all versions.
#[derive(Debug, Serialize, Deserialize)]
enum Reply {
    Failed(Error),
    /// The hello is for another job.
    Stranger,
    Welcome {
        secret: u128,
        hosts: Vec<u32>,
        first_host: Option<IpAddr>,
    },
    Contacts(Vec<Contact>),
}

/// What rank 0 publishes in a store.
#[derive(Serialize, Deserialize)]
struct Invitation {
    job: String,
    host: String,
    /// Opened only once a rank on another host has asked.
    tcp: Option<(String, u16)>,
}

/// Where a rank listens for the others.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Contact {
    /// For the ranks of its host.
    pub local: String,
    /// For the others, if there are any.
    pub tcp: Option<SocketAddr>,
    /// The same for the ranks of one process, and for no others.
    pub process: u128,
}

/// A job whose ranks have all come.
pub struct Roster {
    /// This rank's world rank.
    pub rank: usize,
    /// What the members know each other by.
    pub secret: u128,
    /// Each rank's host, numbered from 0.
    pub hosts: Vec<u32>,
    /// Each rank's listeners.
    pub contacts: Vec<Contact>,
    /// This rank's listeners.
    pub hub: Hub,
}

impl Roster {
    /// Opens this rank's listeners: one on `ip` too, if the job spans hosts.
    fn listen(ip: Option<IpAddr>) -> Result<(Hub, Contact)> {
        let local = format!("rankwise-{:x}", random()?);
        let open = || {
            let mut hub = Hub::new()?;
            hub.listen_locally(&local)?;
            let tcp = ip.map(|ip| hub.listen_on_tcp(SocketAddr::new(ip, 0))).transpose()?;
            Ok((hub, tcp))
        };
        let (hub, tcp) = open().map_err(system("listen for the other ranks"))?;
        static PROCESS: LazyLock<Result<u128>> = LazyLock::new(random);
        Ok((hub, Contact { local, tcp, process: PROCESS.clone()? ^ u128::from(std::process::id()) }))
    }
}

fn system(what: &str) -> impl Fn(std::io::Error) -> Error {
    move |error| Error::Setup(format!("cannot {what}: {error}"))
}

fn local_name(job: &str) -> String {
    format!("rankwise-{}-{:x}", rustix::process::geteuid().as_raw(), rustc_hash::FxBuildHasher.hash_one(job))
}

/// The same for two processes that can reach each other's local sockets, and so can share memory.
fn host_identity() -> String {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_else(|_| host_name());
    format!(
        "{} {}",
        boot.trim(),
        std::fs::metadata("/proc/thread-self/ns/net").map_or(0, |namespace| namespace.ino())
    )
}

fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

fn store_key(place: &Place, name: &str) -> String {
    format!("rankwise/{name}/{}", place.job.trim())
}

/// Waits up to `timeout` for all ranks of the job. `backend` names the one that this rank will use.
///
/// # Errors
/// If a rank is missing or repeated, or if ranks disagree on the size, the backend or the protocol.
pub fn meet(place: &Place, backend: &str, timeout: Duration) -> Result<Roster> {
    let Place { rank, size, .. } = *place;
    let hello = Hello {
        job: place.job.clone(),
        rank,
        size,
        backend: backend.into(),
        host: host_identity(),
        patience: timeout,
    };
    if size == 1 {
        let (hub, contact) = Roster::listen(None)?;
        return Ok(Roster { rank, secret: random()?, hosts: vec![0], contacts: vec![contact], hub });
    }
    let deadline = Instant::now() + timeout;
    if rank == 0 { host::host(place, hello, deadline) } else { guest::visit(place, hello, deadline) }
}
