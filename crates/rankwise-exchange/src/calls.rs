//! The calls that messages and values add to a communicator.

use rankwise_core::{Buffer, Comm, Error, Mover, Pending, Result, Start};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::values::{broadcast, encode, gather, roots_value};
use crate::wire::{self, LAST, Route};
use crate::{Frame, Mapping, Message, Shared};

pub(crate) fn check_peer(comm: &Comm, peer: usize) -> Result<()> {
    let out_of_range = || {
        Error::Invalid(format!(
            "peer {peer} is out of range for {} members, on \"{}\"",
            comm.size(),
            comm.name()
        ))
    };
    (peer < comm.size()).then_some(()).ok_or_else(out_of_range)
}

pub(crate) async fn send(comm: Comm, message: Message, peer: usize) -> Result<()> {
    check_peer(&comm, peer).and_then(|()| wire::check(&comm, &message))?;
    wire::exchange(&comm, vec![Route { peer, says: Some(LAST), outgoing: vec![message], ..Route::default() }])
        .await
        .map(drop)
}

pub(crate) async fn recv(comm: Comm, peer: usize) -> Result<Message> {
    if peer == comm.rank() {
        return comm.recv_from_self();
    }
    check_peer(&comm, peer)?;
    let incoming = wire::exchange(&comm, vec![Route { peer, hears: Some(0), ..Route::default() }])
        .await?
        .remove(0)
        .incoming;
    let [message] = incoming.try_into().map_err(|_| {
        Error::Mismatch(format!("rank {} has sent something else than one message", comm.members()[peer]))
    })?;
    Ok(message)
}

/// Not nameable outside, so that the traits below can gain methods.
pub trait Sealed {}
impl Sealed for Comm {}
impl Sealed for Start<'_, '_> {}

/// Messages and values on a [`Comm`].
pub trait Exchange: Sealed {
    /// Sends `message` to `peer`, which must [`recv_message`](Self::recv_message). A message to oneself is
    /// queued as it is, and this then never blocks.
    fn send_message(&self, message: Message, peer: usize) -> Result<()>;

    /// The next message from `peer`.
    fn recv_message(&self, peer: usize) -> Result<Message>;

    /// The `value` of `root`, on every member. Every member must make this call; the others' `value` is not
    /// looked at.
    fn broadcast_value<T: Serialize + DeserializeOwned>(&self, value: Option<&T>, root: usize) -> Result<T>;

    /// Every member's `value`, in rank order. Every member must make this call.
    fn all_gather_value<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<Vec<T>>;

    /// Lets `peer`, which must call [`map_shared`](Self::map_shared), read `buffer` where it is.
    ///
    /// # Errors
    /// On both ranks, before any handle is exchanged, if the reader cannot map that memory from where it is.
    fn share(&self, buffer: impl Buffer + Send + Sync + 'static, peer: usize) -> Result<Shared>;

    /// Maps what `peer` shares, for `reader` to read.
    fn map_shared(&self, peer: usize, reader: Mover) -> Result<Mapping>;
}

impl Exchange for Comm {
    #[track_caller]
    fn send_message(&self, message: Message, peer: usize) -> Result<()> {
        if peer == self.rank() {
            self.send_to_self(message)
        } else {
            self.sequence(|comm| send(comm, message, peer))
        }
    }

    #[track_caller]
    fn recv_message(&self, peer: usize) -> Result<Message> {
        self.sequence(|comm| recv(comm, peer))
    }

    #[track_caller]
    fn broadcast_value<T: Serialize + DeserializeOwned>(&self, value: Option<&T>, root: usize) -> Result<T> {
        self.sequence(|comm| broadcast(comm, roots_value(self, value, root), root))
    }

    #[track_caller]
    fn all_gather_value<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<Vec<T>> {
        self.sequence(|comm| gather(comm, encode(value), None))
    }

    #[track_caller]
    fn share(&self, buffer: impl Buffer + Send + Sync + 'static, peer: usize) -> Result<Shared> {
        Shared::new(self, Frame::new(buffer), peer)
    }

    #[track_caller]
    fn map_shared(&self, peer: usize, reader: Mover) -> Result<Mapping> {
        Mapping::new(self, peer, reader)
    }
}

/// The calls of [`Exchange`] without blocking, on [`Comm::start`].
pub trait StartExchange: Sealed {
    /// Starts [`Exchange::send_message`].
    fn send_message(&self, message: Message, peer: usize) -> Pending<()>;

    /// Starts [`Exchange::recv_message`].
    fn recv_message(&self, peer: usize) -> Pending<Message>;

    /// Starts [`Exchange::broadcast_value`].
    fn broadcast_value<T: Serialize + DeserializeOwned + Send + 'static>(
        &self,
        value: Option<&T>,
        root: usize,
    ) -> Pending<T>;

    /// Starts [`Exchange::all_gather_value`].
    fn all_gather_value<T: Serialize + DeserializeOwned + Send + 'static>(
        &self,
        value: &T,
    ) -> Pending<Vec<T>>;
}

impl StartExchange for Start<'_, '_> {
    #[track_caller]
    fn send_message(&self, message: Message, peer: usize) -> Pending<()> {
        if peer == self.comm().rank() {
            // Queued now, as the blocking form is, so that the two keep their order.
            let queued = self.comm().send_to_self(message);
            return self.sequence(async |_| queued);
        }
        self.sequence(move |comm| send(comm, message, peer))
    }

    #[track_caller]
    fn recv_message(&self, peer: usize) -> Pending<Message> {
        self.sequence(move |comm| recv(comm, peer))
    }

    #[track_caller]
    fn broadcast_value<T: Serialize + DeserializeOwned + Send + 'static>(
        &self,
        value: Option<&T>,
        root: usize,
    ) -> Pending<T> {
        let encoded = roots_value(self.comm(), value, root);
        self.sequence(move |comm| broadcast(comm, encoded, root))
    }

    #[track_caller]
    fn all_gather_value<T: Serialize + DeserializeOwned + Send + 'static>(
        &self,
        value: &T,
    ) -> Pending<Vec<T>> {
        let encoded = encode(value);
        self.sequence(|comm| gather(comm, encoded, None))
    }
}
