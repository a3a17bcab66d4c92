//! Handing the arena's file from the first rank to the others.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;

use rankwise_core::{Error, Result};
use rankwise_rendezvous::{random, same_user};
use rankwise_watch::Setup;
use rustix::net;

use crate::arena::Arena;

pub(crate) fn failed(error: io::Error) -> Error {
    Error::Setup(format!("cannot set up shared memory: {error}"))
}

fn send(socket: &UnixStream, file: &OwnedFd) -> io::Result<()> {
    let (mut space, files) = ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [file.as_fd()]);
    let mut control = net::SendAncillaryBuffer::new(&mut space);
    control.push(net::SendAncillaryMessage::ScmRights(&files));
    Ok(net::sendmsg(socket, &[IoSlice::new(&[0])], &mut control, net::SendFlags::NOSIGNAL).map(drop)?)
}

fn receive(socket: &UnixStream) -> io::Result<OwnedFd> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = net::RecvAncillaryBuffer::new(&mut space);
    net::recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut control, net::RecvFlags::CMSG_CLOEXEC)?;
    let file = control.drain().find_map(|message| match message {
        net::RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    file.ok_or_else(|| io::Error::other("the first rank sent no memory"))
}

/// The arena's file, which has no name: only processes of this user are sent it.
pub(crate) fn share_file(setup: &Setup<'_>) -> Result<OwnedFd> {
    let name = format!("rankwise-{:x}", random()?);
    let listen = || UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name)?);
    let listener = (setup.identity().rank() == 0).then(listen).transpose().map_err(failed)?;
    let names = setup.all_gather(if listener.is_some() { name.into() } else { Vec::new() })?;
    let Some(listener) = listener else {
        let socket =
            SocketAddr::from_abstract_name(&names[0]).and_then(|address| UnixStream::connect_addr(&address));
        let socket = socket.map_err(|error| Error::Backend(failed(error).to_string()))?;
        setup.all_gather(Vec::new())?;
        socket.set_read_timeout(Some(Duration::from_millis(50))).map_err(failed)?;
        loop {
            match receive(&socket) {
                Err(error)
                    if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) =>
                {
                    setup.check()?
                }
                file => return file.map_err(|error| Error::Backend(failed(error).to_string())),
            }
        }
    };
    let file = Arena::create(setup.identity().size()).map_err(failed)?;
    // After this all have connected, so accepting never waits.
    setup.all_gather(Vec::new())?;
    listener.set_nonblocking(true).map_err(failed)?;
    // A rank that has died since shows in the next gather.
    listener
        .incoming()
        .map_while(io::Result::ok)
        .filter(|socket| same_user(socket))
        .for_each(|socket| drop(send(&socket, &file)));
    Ok(file)
}
