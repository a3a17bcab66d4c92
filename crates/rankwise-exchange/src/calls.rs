//! Messages between two ranks, and serde values among all.

use rankwise_core::{Buffer, Comm, Error, Mover, Pending, Result, Start, printable};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::wire::{self, LARGEST_METADATA, LAST, Route};
use crate::{Frame, Mapping, Message, Shared};

/// Stands for the length of a value that could not be serialised, so that all members fail together.
const NO_VALUE: u64 = u64::MAX;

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
    if peer == comm.rank() {
        return comm.send_to_self(message);
    }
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

pub(crate) fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    ciborium::into_writer(value, &mut bytes)
        .map_err(|error| Error::Invalid(format!("a value cannot be serialised: {error}")))?;
    Ok(bytes)
}

/// The value that the world rank `sender` has sent as `bytes`.
pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8], sender: usize) -> Result<T> {
    ciborium::from_reader(bytes).map_err(|error| {
        let why = match error {
            ciborium::de::Error::Semantic(_, why) => printable(&why),
            ciborium::de::Error::RecursionLimitExceeded => "it is nested too deeply".into(),
            _ => "it is malformed".into(),
        };
        Error::Invalid(format!("what rank {sender} has sent is no {}: {why}", std::any::type_name::<T>()))
    })
}

fn length(encoded: &Result<Vec<u8>>) -> [u64; 1] {
    [encoded.as_ref().map_or(NO_VALUE, |bytes| bytes.len() as u64)]
}

fn checked_length(comm: &Comm, member: usize, len: u64) -> Result<usize> {
    match len {
        NO_VALUE => Err(Error::failed(comm.members()[member], "could not serialise its value")),
        _ if len > LARGEST_METADATA => Err(Error::failed(
            comm.members()[member],
            format_args!("has a value of {len} bytes, but the limit is {} GiB", LARGEST_METADATA >> 30),
        )),
        _ => Ok(len as usize),
    }
}

pub(crate) async fn broadcast<T: DeserializeOwned>(
    comm: Comm,
    encoded: Result<Vec<u8>>,
    root: usize,
) -> Result<T> {
    let [len] = comm.start().broadcast(length(&encoded), root).await?;
    let mut bytes = encoded?;
    bytes.resize(checked_length(&comm, root, len)?, 0);
    decode(&comm.start().broadcast(bytes, root).await?, comm.members()[root])
}

/// Every member's value: on `root` alone if there is one, and on all members if not.
pub(crate) async fn gather<T: DeserializeOwned>(
    comm: Comm,
    encoded: Result<Vec<u8>>,
    root: Option<usize>,
) -> Result<Vec<T>> {
    let (_, lengths) = comm.start().all_gather(length(&encoded), vec![0; comm.size()]).await?;
    let own = encoded?;
    let mut counts = lengths
        .iter()
        .enumerate()
        .map(|(member, &len)| checked_length(&comm, member, len))
        .collect::<Result<Vec<_>>>()?;
    if root.is_some_and(|root| root != comm.rank()) {
        counts.fill(0);
    }
    let all = vec![0; counts.iter().sum()];
    let (_, all) = match root {
        None => comm.start().all_gather_v(own, all, &counts).await?,
        Some(root) => {
            let sent: Vec<_> =
                (0..comm.size()).map(|member| if member == root { own.len() } else { 0 }).collect();
            comm.start().all_to_all_v(own, all, &sent, &counts).await?
        }
    };
    let mut rest = &all[..];
    counts
        .into_iter()
        .zip(comm.members())
        .filter(|&(count, _)| count > 0)
        .map(|(count, &sender)| decode(rest.split_off(..count).unwrap_or_default(), sender))
        .collect()
}

fn roots_value<T: Serialize>(comm: &Comm, value: Option<&T>, root: usize) -> Result<Vec<u8>> {
    match value {
        _ if comm.rank() != root => Ok(Vec::new()),
        Some(value) => encode(value),
        None => Err(Error::Invalid("the root of broadcast_value has no value".into())),
    }
}

/// Messages and values on a [`Comm`].
pub trait Exchange {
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

    /// Lets `peer`, which must call [`map`](Self::map), read `buffer` where it is.
    ///
    /// # Errors
    /// On both ranks, before any handle is exchanged, if the reader cannot map that memory from where it is.
    fn share(&self, buffer: impl Buffer + Send + Sync + 'static, peer: usize) -> Result<Shared>;

    /// Maps what `peer` shares, for `reader` to read.
    fn map(&self, peer: usize, reader: Mover) -> Result<Mapping>;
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
    fn map(&self, peer: usize, reader: Mover) -> Result<Mapping> {
        Mapping::new(self, peer, reader)
    }
}

/// The calls of [`Exchange`] without blocking, on [`Comm::start`].
pub trait StartExchange {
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
