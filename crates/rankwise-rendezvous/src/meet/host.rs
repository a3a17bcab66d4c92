//! Rank 0's side of the meeting.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs};
use std::time::{Duration, Instant};

use rankwise_check::name_ranks;
use rankwise_core::{Error, Result};

use super::lobby::{Admission, Lobby};
use super::{Contact, Hello, Invitation, Reply, Roster, host_name, local_name, store_key, system};
use crate::wire::{decode, encode};
use crate::{Hub, HubEvent, Launcher, LinkId, Place, random};

/// After a fault, the ranks that are just starting get this long to come and hear of it.
const LAST_CALL: Duration = Duration::from_secs(2);

struct Host<'a> {
    place: &'a Place,
    hub: Hub,
    lobby: Lobby,
    ranks: BTreeMap<LinkId, usize>,
    started: Instant,
    deadline: Instant,
    invitation: Invitation,
}

pub(super) fn host(place: &Place, mut hello: Hello, deadline: Instant) -> Result<Roster> {
    if place.store.is_some() {
        hello.job = format!("{:x}", random()?);
    }
    let invitation = Invitation { job: hello.job.clone(), host: hello.host.clone(), tcp: None };
    let (hub, lobby) = (Hub::new().map_err(system("start the rendezvous"))?, Lobby::new(hello.clone()));
    let mut host =
        Host { place, hub, lobby, ranks: BTreeMap::new(), started: Instant::now(), deadline, invitation };
    let _claim = host.open(&hello)?;
    host.gather().inspect_err(|error| host.dismiss(error))
}

impl Host<'_> {
    /// Opens the listeners. With variables set by hand, the port is all that tells jobs apart, so it is
    /// held even on one host, where nobody dials it.
    fn open(&mut self, hello: &Hello) -> Result<Option<TcpListener>> {
        let (name, port) = (local_name(&hello.job), self.place.port);
        if let Err(error) = self.hub.listen_locally(&name) {
            if error.kind() != ErrorKind::AddrInUse {
                return Err(system("listen for the other ranks")(error));
            }
            return Err(Error::Setup(format!(
                "rank 0 is repeated, or another job on this host has port {port} in use: give each process its own RANK, and each job its own MASTER_PORT"
            )));
        }
        let in_use = |error| Error::Setup(format!("cannot listen on port {port} (MASTER_PORT): {error}"));
        match (&self.place.store, self.place.spans_hosts) {
            (Some(_), _) => self.publish()?,
            (None, true) => drop(self.listen_on_tcp(port).map_err(in_use)?),
            (None, false) if self.place.launcher == Launcher::ByHand => {
                return TcpListener::bind((Ipv4Addr::LOCALHOST, port)).map(Some).map_err(in_use);
            }
            (None, false) => {}
        }
        Ok(None)
    }

    /// Listens on all addresses, since a host's own name often stands for loopback on that host alone.
    fn listen_on_tcp(&mut self, port: u16) -> std::io::Result<u16> {
        let resolved = self.place.host.as_deref().and_then(|host| (host, port).to_socket_addrs().ok());
        let only_v6 = resolved.is_some_and(|mut addresses| addresses.all(|address| address.is_ipv6()));
        let any: IpAddr = if only_v6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
        Ok(self.hub.listen_on_tcp(SocketAddr::new(any, port))?.port())
    }

    fn publish(&self) -> Result<()> {
        let Some(store) = &self.place.store else { return Ok(()) };
        store
            .set(&store_key(self.place, "invitation"), &encode(&self.invitation))
            .map_err(system("write to the store"))
    }

    /// Opens a TCP port if a rank on another host has asked for one in the store.
    fn serve_remote_ranks(&mut self) -> Result<()> {
        let Some(store) = self.place.store.as_ref().filter(|_| self.invitation.tcp.is_none()) else {
            return Ok(());
        };
        let asked = store.get(&store_key(self.place, "remote")).map_err(system("read the store"))?;
        if asked.as_deref() == Some(self.invitation.job.as_bytes()) {
            let port = self.listen_on_tcp(0).map_err(system("listen for the other hosts"))?;
            self.invitation.tcp = Some((self.place.host.clone().unwrap_or_else(host_name), port));
            self.publish()?;
        }
        Ok(())
    }

    /// Lets ranks in, and gives the frames of those that are in.
    fn poll(&mut self, missing: impl Fn(&Self) -> String) -> Result<Vec<(usize, Vec<u8>)>> {
        let Some(left) = self.deadline.checked_duration_since(Instant::now()) else {
            let waited = self.started.elapsed();
            return Err(Error::Timeout(format!(
                "the job cannot start: {} did not come in {waited:.1?} (RANKWISE_TIMEOUT)",
                missing(self)
            )));
        };
        let (mut frames, mut fault) = (Vec::new(), None);
        for event in self.hub.poll(left.min(Duration::from_millis(20))) {
            match event {
                HubEvent::Frame(link, frame) if self.ranks.contains_key(&link) => {
                    frames.push((self.ranks[&link], frame))
                }
                HubEvent::Frame(link, frame) => match self.lobby.admit(&frame) {
                    Admission::Joined(rank, patience) => {
                        self.hub.trust(link);
                        self.ranks.insert(link, rank);
                        self.deadline = self.deadline.min(Instant::now() + patience.min(left));
                    }
                    Admission::Fatal(cause) => {
                        self.ranks.insert(link, 0);
                        fault.get_or_insert(Error::Setup(cause));
                    }
                    Admission::Stranger => {
                        self.hub.send(link, &encode(&Reply::Stranger));
                        self.hub.close(link);
                    }
                },
                HubEvent::Closed(link) => {
                    fault = fault.or(self
                        .ranks
                        .get(&link)
                        .map(|&rank| Error::failed(rank, "died while the job was starting")))
                }
            }
        }
        fault.map_or(Ok(frames), Err)
    }

    fn tell_all(&mut self, reply: &Reply) {
        let frame = encode(reply);
        self.ranks.keys().for_each(|&link| self.hub.send(link, &frame));
    }

    fn gather(&mut self) -> Result<Roster> {
        while self.lobby.guests.len() < self.place.size {
            self.serve_remote_ranks()?;
            self.poll(|host| name_ranks(host.lobby.missing()))?;
        }
        let (secret, hosts) = (random()?, self.lobby.hosts());
        let first_host = self
            .ranks
            .iter()
            .filter(|(_, rank)| hosts[**rank] != 0)
            .find_map(|(&link, _)| Some(self.hub.local_address(link)?.ip()));
        let (hub, contact) = Roster::listen(first_host)?;
        self.tell_all(&Reply::Welcome { secret, hosts: hosts.clone(), first_host });

        let mut contacts: BTreeMap<usize, Contact> = [(0, contact)].into();
        self.deadline = self.deadline.max(Instant::now() + LAST_CALL);
        while contacts.len() < hosts.len() {
            let frames =
                self.poll(|_| name_ranks((0..hosts.len()).filter(|rank| !contacts.contains_key(rank))))?;
            contacts.extend(frames.into_iter().filter_map(|(rank, frame)| Some((rank, decode(&frame)?))));
        }
        let contacts: Vec<_> = contacts.into_values().collect();
        // A rank that starts a second job at once must not find this one's listener.
        self.hub.stop_listening();
        self.tell_all(&Reply::Contacts(contacts.clone()));
        self.hub.flush(Duration::from_secs(60));
        Ok(Roster { rank: 0, secret, hosts, contacts, hub })
    }

    /// Tells all ranks why the job cannot start.
    fn dismiss(&mut self, error: &Error) {
        let (reply, mut told) = (Reply::Failed(error.clone()), self.ranks.len() + 1);
        self.tell_all(&reply);
        let (start, size) =
            (Instant::now(), self.place.size + usize::from(self.ranks.values().any(|&rank| rank == 0)));
        while told < size && start.elapsed() < LAST_CALL && !matches!(error, Error::Timeout(_)) {
            for event in self.hub.poll(Duration::from_millis(20)) {
                if let HubEvent::Frame(link, frame) = event
                    && !matches!(self.lobby.admit(&frame), Admission::Stranger)
                {
                    self.hub.send(link, &encode(&reply));
                    told += 1;
                }
            }
        }
        self.hub.flush(LAST_CALL);
    }
}
