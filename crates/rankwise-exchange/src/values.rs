//! Serde values among all members.

use rankwise_core::{Comm, Error, Result, printable};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::wire::LARGEST_METADATA;

/// Stands for the length of a value that could not be serialised, so that all members fail together.
const NO_VALUE: u64 = u64::MAX;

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
        NO_VALUE => Err(Error::failed(comm.members()[member], "had no value, or could not serialise it")),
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

pub(crate) fn roots_value<T: Serialize>(comm: &Comm, value: Option<&T>, root: usize) -> Result<Vec<u8>> {
    match value {
        _ if comm.rank() != root => Ok(Vec::new()),
        Some(value) => encode(value),
        None => Err(Error::Invalid("the root of broadcast_value has no value".into())),
    }
}
