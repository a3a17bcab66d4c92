//! Many sockets on one thread, none of which can block it.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::mem::MaybeUninit;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType, sockopt,
};
use serde::{Deserialize, Serialize};

use crate::wire::{Frames, MEMBER_LIMIT, STRANGER_LIMIT, TooLong};

const BACKLOG: i32 = 4096;
/// Members say who they are at once, so the oldest of more strangers than this is no member.
const MOST_STRANGERS: usize = 256;

/// Where a rank listens.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Address {
    /// An abstract Unix socket, which only this host reaches, only this user is let into, and no file
    /// stands for.
    Local(String),
    /// A TCP port.
    Tcp(SocketAddr),
}

/// Whether the other end of a Unix socket belongs to this user.
pub fn same_user(socket: impl AsFd) -> bool {
    sockopt::socket_peercred(socket).is_ok_and(|peer| peer.uid == rustix::process::geteuid())
}

fn socket(family: AddressFamily, flags: SocketFlags) -> io::Result<OwnedFd> {
    Ok(net::socket_with(family, SocketType::STREAM, flags | SocketFlags::CLOEXEC, None)?)
}

fn dial_local(name: &str) -> io::Result<OwnedFd> {
    let fd = socket(AddressFamily::UNIX, SocketFlags::empty())?;
    net::connect(&fd, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
    if same_user(&fd) {
        Ok(fd)
    } else {
        Err(io::Error::new(io::ErrorKind::PermissionDenied, "another user holds this job's socket"))
    }
}

/// One connection of a [`Hub`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct LinkId(u64);

/// What [`Hub::poll`] has seen.
#[derive(Debug)]
pub enum HubEvent {
    /// A whole frame has arrived.
    Frame(LinkId, Vec<u8>),
    /// The connection has ended or could not be made, after all of its frames.
    Closed(LinkId),
}

struct Link {
    fd: OwnedFd,
    inbox: Frames,
    outbox: VecDeque<u8>,
    trusted: bool,
}

impl Link {
    fn flush(&mut self) {
        while !self.outbox.is_empty() {
            match net::send(&self.fd, self.outbox.as_slices().0, SendFlags::NOSIGNAL | SendFlags::DONTWAIT) {
                Ok(sent) => drop(self.outbox.drain(..sent)),
                Err(Errno::AGAIN | Errno::INTR) => return,
                // Reading shows the same fault, after the frames that came before it.
                Err(_) => self.outbox.clear(),
            }
        }
    }

    /// Reads what has arrived, and says whether more may come. A stranger gets one frame, and its next
    /// waits until the owner of the hub has had the chance to trust it.
    fn read(&mut self, id: LinkId, events: &mut Vec<HubEvent>) -> bool {
        let mut chunk = [MaybeUninit::uninit(); 1 << 16];
        // One busy link must not starve the others.
        let mut reads_left = 64;
        loop {
            loop {
                match self.inbox.pop(if self.trusted { MEMBER_LIMIT } else { STRANGER_LIMIT }) {
                    Ok(Some(frame)) => events.push(HubEvent::Frame(id, frame.to_vec())),
                    Ok(None) => break,
                    Err(TooLong) => return false,
                }
                if !self.trusted {
                    return true;
                }
            }
            if reads_left == 0 {
                return true;
            }
            match net::recv(&self.fd, &mut chunk, RecvFlags::DONTWAIT) {
                Ok(((bytes, unused), len)) if len > 0 => {
                    self.inbox.push(bytes);
                    reads_left = if unused.is_empty() { reads_left - 1 } else { 0 };
                }
                Err(Errno::AGAIN | Errno::INTR) => return true,
                _ => return false,
            }
        }
    }
}

/// Ends a [`Hub::poll`] from another thread.
#[derive(Clone)]
pub struct HubWaker(Arc<OwnedFd>);

impl HubWaker {
    /// Ends the current poll, or else the next.
    pub fn wake(&self) {
        // Only a full counter fails, and that wakes too.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }
}

/// Listeners and connections that carry frames. What others connect with counts as a stranger's, and is
/// kept small, until [`Hub::trust`].
pub struct Hub {
    /// Each with whether it is local.
    listeners: Vec<(OwnedFd, bool)>,
    links: BTreeMap<LinkId, Link>,
    /// Links that may hold frames which were read but not handed out.
    unread: Vec<LinkId>,
    opened: u64,
    waker: HubWaker,
}

impl Hub {
    /// A hub without sockets.
    pub fn new() -> io::Result<Hub> {
        let waker =
            HubWaker(Arc::new(rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?));
        Ok(Hub { listeners: Vec::new(), links: BTreeMap::new(), unread: Vec::new(), opened: 0, waker })
    }

    /// What wakes this hub.
    pub fn waker(&self) -> HubWaker {
        self.waker.clone()
    }

    /// Listens at an [`Address::Local`].
    pub(crate) fn listen_locally(&mut self, name: &str) -> io::Result<()> {
        let fd = socket(AddressFamily::UNIX, SocketFlags::NONBLOCK)?;
        net::bind(&fd, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
        self.listen(fd, true)
    }

    /// Listens at `address`, and gives it with the port that was chosen for port 0.
    pub fn listen_on_tcp(&mut self, address: SocketAddr) -> io::Result<SocketAddr> {
        let listener = TcpListener::bind(address)?;
        let bound = listener.set_nonblocking(true).and_then(|()| listener.local_addr())?;
        self.listen(listener.into(), false).map(|()| bound)
    }

    fn listen(&mut self, fd: OwnedFd, is_local: bool) -> io::Result<()> {
        net::listen(&fd, BACKLOG)?;
        self.listeners.push((fd, is_local));
        Ok(())
    }

    /// Closes the listeners, and keeps the connections.
    pub(crate) fn stop_listening(&mut self) {
        self.listeners.clear();
    }

    /// Starts to connect. A TCP connection that fails later shows as [`HubEvent::Closed`].
    pub fn dial(&mut self, address: &Address) -> io::Result<LinkId> {
        let fd = match address {
            Address::Local(name) => dial_local(name)?,
            Address::Tcp(address) => {
                let fd = socket(
                    if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 },
                    SocketFlags::NONBLOCK,
                )?;
                sockopt::set_tcp_nodelay(&fd, true)?;
                net::connect(&fd, address)
                    .or_else(|error| if error == Errno::INPROGRESS { Ok(()) } else { Err(error) })?;
                fd
            }
        };
        Ok(self.add(fd, true))
    }

    fn add(&mut self, fd: OwnedFd, trusted: bool) -> LinkId {
        self.opened += 1;
        self.links.insert(
            LinkId(self.opened),
            Link { fd, inbox: Frames::default(), outbox: VecDeque::new(), trusted },
        );
        LinkId(self.opened)
    }

    /// Lets a link carry frames of any size.
    pub fn trust(&mut self, id: LinkId) {
        self.links.entry(id).and_modify(|link| link.trusted = true);
        self.unread.push(id);
    }

    /// Drops a link.
    pub fn close(&mut self, id: LinkId) {
        self.links.remove(&id);
    }

    /// This end's address of a TCP link.
    pub(crate) fn local_address(&self, id: LinkId) -> Option<SocketAddr> {
        let address = SocketAddr::try_from(net::getsockname(&self.links.get(&id)?.fd).ok()?).ok()?;
        Some(SocketAddr::new(address.ip().to_canonical(), address.port()))
    }

    /// Queues a frame. Nothing happens if the link is gone.
    pub fn send(&mut self, id: LinkId, frame: &[u8]) {
        self.send_parts(id, &[frame]);
    }

    /// Queues `parts` as one frame.
    pub fn send_parts(&mut self, id: LinkId, parts: &[&[u8]]) {
        if let Some(link) = self.links.get_mut(&id) {
            link.outbox.extend((parts.iter().map(|part| part.len()).sum::<usize>() as u32).to_le_bytes());
            parts.iter().for_each(|&part| link.outbox.extend(part));
            link.flush();
        }
    }

    /// Whether a link has frames that have not left yet.
    pub fn is_sending(&self, id: LinkId) -> bool {
        self.links.get(&id).is_some_and(|link| !link.outbox.is_empty())
    }

    /// Sends what is queued, for at most `patience`. What arrives meanwhile is dropped.
    pub fn flush(&mut self, patience: Duration) {
        let start = Instant::now();
        while self.links.values().any(|link| !link.outbox.is_empty()) && start.elapsed() < patience {
            self.poll(Duration::from_millis(10));
        }
    }

    /// Moves bytes, and waits up to `patience` for something to happen.
    pub fn poll(&mut self, patience: Duration) -> Vec<HubEvent> {
        let wanted =
            |link: &Link| if link.outbox.is_empty() { PollFlags::IN } else { PollFlags::IN | PollFlags::OUT };
        let others = self.listeners.iter().map(|(fd, _)| fd).chain([&*self.waker.0]);
        let mut fds: Vec<_> = self.links.values().map(|link| PollFd::new(&link.fd, wanted(link))).collect();
        fds.extend(others.map(|fd| PollFd::new(fd, PollFlags::IN)));
        let patience =
            Timespec::try_from(if self.unread.is_empty() { patience } else { Duration::ZERO }).ok();
        // An interrupted wait is a short one.
        let _ = rustix::event::poll(&mut fds, patience.as_ref());
        let is_ready: Vec<_> = fds.iter().map(|fd| !fd.revents().is_empty()).collect();
        let mut ready = std::mem::take(&mut self.unread);
        ready.extend(self.links.keys().zip(&is_ready).filter(|(_, is_ready)| **is_ready).map(|(id, _)| *id));
        if is_ready[self.links.len()..].contains(&true) {
            let _ = rustix::io::read(&self.waker.0, &mut [0; 8]);
            ready.extend(self.accept());
        }
        ready.sort_unstable();
        ready.dedup();
        let mut events = Vec::new();
        for id in ready {
            let Some(link) = self.links.get_mut(&id) else { continue };
            link.flush();
            if !link.read(id, &mut events) {
                self.close(id);
                events.push(HubEvent::Closed(id));
            }
        }
        events
    }

    fn accept(&mut self) -> Vec<LinkId> {
        let mut accepted = Vec::new();
        for (listener, is_local) in &self.listeners {
            for _ in 0..MOST_STRANGERS / 4 {
                match net::accept_with(listener, SocketFlags::CLOEXEC) {
                    Ok(fd)
                        if if *is_local {
                            same_user(&fd)
                        } else {
                            sockopt::set_tcp_nodelay(&fd, true).is_ok()
                        } =>
                    {
                        accepted.push(fd)
                    }
                    Ok(_) => {}
                    Err(Errno::AGAIN) => break,
                    // Out of descriptors: the listener stays ready, and must not make this spin.
                    Err(_) => {
                        std::thread::sleep(Duration::from_millis(10));
                        break;
                    }
                }
            }
        }
        let strangers: Vec<_> =
            self.links.iter().filter(|(_, link)| !link.trusted).map(|(id, _)| *id).collect();
        strangers.iter().rev().skip(MOST_STRANGERS).for_each(|&id| self.close(id));
        accepted.into_iter().map(|fd| self.add(fd, false)).collect()
    }
}
