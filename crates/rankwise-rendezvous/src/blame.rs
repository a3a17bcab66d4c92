//! Ranks tell their launcher whose failure has ended them, since the rank that failed may be the last to exit.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

/// Tells the launcher, if it is ours, that this rank leaves because the world rank `rank` has failed.
pub fn blame(rank: usize) {
    let tell = |name: String| {
        let socket = UnixDatagram::unbound()?;
        socket.set_nonblocking(true)?;
        socket.send_to_addr(&(rank as u64).to_le_bytes(), &SocketAddr::from_abstract_name(name)?)
    };
    // Without it, the launcher goes by the order of the exits.
    let _ = std::env::var(crate::LAUNCHER).map(tell);
}

/// The launcher's side.
pub(crate) struct Blames {
    pub(crate) name: String,
    socket: UnixDatagram,
}

impl Blames {
    pub(crate) fn new() -> io::Result<Blames> {
        let name = format!("rankwise-launcher-{:x}", crate::random().map_err(io::Error::other)?);
        let socket = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
        socket.set_nonblocking(true)?;
        Ok(Blames { name, socket })
    }

    /// The first rank that was blamed.
    pub(crate) fn first(&self) -> Option<usize> {
        let mut bytes = [0; 8];
        self.socket.recv(&mut bytes).ok().map(|_| u64::from_le_bytes(bytes) as usize)
    }
}
