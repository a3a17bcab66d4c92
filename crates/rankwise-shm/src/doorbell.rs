//! What a rank sleeps on.
//!
//! A futex will not do: a waker would have to change the sleeper's word, and no rank writes another's
//! memory. A datagram waits in the sleeper's socket instead. A stray one only makes it look again.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use rustix::net::{RecvFlags, SendFlags, SocketAddrUnix};

pub(crate) struct Doorbell {
    socket: UnixDatagram,
    pub(crate) name: String,
}

impl Doorbell {
    pub(crate) fn new(name: String) -> io::Result<Doorbell> {
        let socket = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
        // Unread datagrams count against their sender, so a ring can be dropped when hundreds sleep at once.
        socket.set_read_timeout(Some(std::time::Duration::from_millis(100)))?;
        Ok(Doorbell { socket, name })
    }

    /// Wakes the rank whose doorbell is `name`. If its queue is full it will wake anyway, and if it is dead
    /// the watch deals with that.
    pub(crate) fn ring(&self, name: &str) {
        if let Ok(address) = SocketAddrUnix::new_abstract_name(name.as_bytes()) {
            let _ =
                rustix::net::sendto(&self.socket, &[], SendFlags::DONTWAIT | SendFlags::NOSIGNAL, &address);
        }
    }

    /// Sleeps until somebody rings, or has rung since the last sleep, and for 0.1 s at most.
    pub(crate) fn sleep(&self) {
        let _ = rustix::net::recv(&self.socket, &mut [0; 1], RecvFlags::empty());
    }
}
