//! How batches of messages travel: in up to three groups of transfers.
//!
//! First goes a header of fixed size, with the length of the *manifest*, and with the manifest itself if that
//! fits. The manifest has, for each message, two words for its sizes, its metadata, and for each frame two words
//! and its bytes if those are few and on the host. Last go the other frames, each as it is.

use std::sync::Arc;

use rankwise_core::{Buffer, Comm, DType, DeviceBuffer, Error, Memory, Result};

use crate::block::Block;
use crate::message::Owner;
use crate::{Frame, Message};

/// The most bytes that a frame may have.
pub(crate) const LARGEST_FRAME: u64 = 256 << 30;
/// The most bytes that a message's metadata and its host frames of under 8 KiB may have together.
pub(crate) const LARGEST_METADATA: u64 = 1 << 30;

/// Below this many bytes, copying a frame into the manifest is quicker than a transfer of its own.
const INLINE_BELOW: usize = 8 << 10;
/// The most that a batch of several messages weighs.
pub(crate) const HEAVIEST_BATCH: usize = 64 << 20;
const ON_DEVICE: u64 = 1 << 8;

/// The length of the manifest, what the sender says below the hash of its label, and room for a short manifest.
type Header = [u64; 2 + SHORT / 8];
const SHORT: usize = 496;

/// In a header: no more batches follow this one.
pub(crate) const LAST: u64 = 1;
/// In a header: the sender has dropped the exchange, and nothing follows either way.
pub(crate) const ABANDONED: u64 = 2;

/// What passes between this rank and one peer.
#[derive(Default)]
pub(crate) struct Route {
    pub(crate) peer: usize,
    /// What this rank says, if it sends a header.
    pub(crate) says: Option<u64>,
    pub(crate) outgoing: Vec<Message>,
    /// What the peer has said, if this rank receives a header.
    pub(crate) hears: Option<u64>,
    pub(crate) incoming: Vec<Message>,
}

fn is_inline(len: usize, on_device: bool) -> bool {
    len < INLINE_BELOW && !on_device
}

fn apart(message: &Message) -> impl Iterator<Item = &Frame> {
    message.frames.iter().filter(|frame| !is_inline(frame.len(), frame.memory != Memory::Host))
}

/// The parts of a message in a manifest, each of which starts at a multiple of 16 bytes.
fn write_parts(message: &Message, mut part: impl FnMut(&[u8])) {
    part(bytemuck::bytes_of(&[message.metadata.len() as u64, message.frames.len() as u64]));
    part(&message.metadata);
    for frame in &message.frames {
        let on_device = frame.memory != Memory::Host;
        part(bytemuck::bytes_of(&[
            frame.len() as u64,
            frame.dtype as u64 | if on_device { ON_DEVICE } else { 0 },
        ]));
        is_inline(frame.len(), on_device).then(|| frame.lend(None).on_host().map(&mut part));
    }
}

fn manifest_len(messages: &[Message]) -> usize {
    let mut len = 0;
    messages.iter().for_each(|message| write_parts(message, |part| len += part.len().next_multiple_of(16)));
    len
}

/// Refuses a message that its receiver would refuse, or that the backend cannot reach.
pub(crate) fn check(comm: &Comm, message: &Message) -> Result<()> {
    let own = comm.device().map(|device| Memory::Device(device.id()));
    if let Some(frame) =
        message.frames.iter().find(|frame| frame.memory != Memory::Host && Some(frame.memory) != own)
    {
        return Err(Error::Unsupported(format!(
            "the communicator cannot reach {frame:?}; copy it to the host, or to the communicator's device"
        )));
    }
    if manifest_len(std::slice::from_ref(message)) as u64 > LARGEST_METADATA
        || apart(message).any(|frame| frame.len() as u64 > LARGEST_FRAME)
    {
        return Err(Error::Invalid(format!("a message is too large: {}", limits())));
    }
    Ok(())
}

fn limits() -> String {
    format!(
        "the limits are {} GiB of metadata and small frames, and {} GiB for a frame",
        LARGEST_METADATA >> 30,
        LARGEST_FRAME >> 30
    )
}

fn write_manifest(messages: &[Message]) -> Result<Block> {
    let mut block = Block::new(manifest_len(messages))?;
    let mut rest = block.bytes_mut();
    for message in messages {
        write_parts(message, |part| {
            let (used, padding) = rest
                .split_off_mut(..part.len().next_multiple_of(16))
                .expect("the length was counted")
                .split_at_mut(part.len());
            used.copy_from_slice(part);
            // The block may have held another message.
            padding.fill(0);
        });
    }
    Ok(block)
}

/// The room for a frame that travels by itself.
enum Landing {
    Host(Block),
    Device(DeviceBuffer<u8>),
}

/// A frame that is yet to come: its peer, the number of its message, its own there, and its room.
type Awaited = (usize, usize, usize, Landing);

/// Reads the messages of `route`. Their frames that are yet to come are empty, and are added to `awaited`.
fn read_manifest(
    comm: &Comm,
    manifest: Block,
    (index, route): (usize, &mut Route),
    awaited: &mut Vec<Awaited>,
) -> Result<()> {
    let claim = |what: String| Error::failed(comm.members()[route.peer], format_args!("has sent {what}"));
    let (manifest, mut at) = (Arc::new(manifest), 0usize);
    let mut take = |len: u64| {
        let range = usize::try_from(len)
            .ok()
            .and_then(|len| Some(at..at.checked_add(len)?))
            .filter(|range| range.end <= manifest.bytes().len());
        range
            .inspect(|range| at = range.end.next_multiple_of(16))
            .ok_or_else(|| claim("a malformed message".into()))
    };
    let words = |range| bytemuck::pod_read_unaligned::<[u64; 2]>(&manifest.bytes()[range]);
    while let Ok(sizes) = take(16) {
        let [metadata, frames] = words(sizes);
        let mut message = Message::new(manifest.bytes()[take(metadata)?].to_vec());
        for number in 0..frames as usize {
            let [len, kind] = words(take(16)?);
            if len > LARGEST_FRAME {
                return Err(claim(format!("a frame of {len} bytes, but {}", limits())));
            }
            let dtype = *DType::ALL
                .get((kind % ON_DEVICE) as usize)
                .ok_or_else(|| claim("a frame of an unknown type".into()))?;
            let mut range = 0..0;
            match kind >= ON_DEVICE {
                on_device if is_inline(len as usize, on_device) => range = take(len)?,
                false => awaited.push((
                    index,
                    route.incoming.len(),
                    number,
                    Landing::Host(Block::new(len as usize)?),
                )),
                true => awaited.push((
                    index,
                    route.incoming.len(),
                    number,
                    Landing::Device(comm.alloc_shareable(len as usize)?),
                )),
            }
            message.frames.push(Frame {
                owner: manifest.clone() as Arc<dyn Owner>,
                range,
                dtype,
                memory: Memory::Host,
            });
        }
        route.incoming.push(message);
    }
    Ok(())
}

/// Sends and receives one batch on each route, inside a [`Comm::sequence`]. A fault half-way fails the
/// communicator, since the peers are then waiting.
pub(crate) async fn exchange(comm: &Comm, routes: Vec<Route>) -> Result<Vec<Route>> {
    run(comm, routes).await.inspect_err(|error| comm.abort(format_args!("a message was refused: {error}")))
}

fn header(says: u64, manifest: &[u8]) -> Header {
    let mut header: Header = bytemuck::Zeroable::zeroed();
    header[..2].copy_from_slice(&[manifest.len() as u64, says]);
    let room = bytemuck::cast_slice_mut::<_, u8>(&mut header[2..]).get_mut(..manifest.len());
    room.into_iter().for_each(|room| room.copy_from_slice(manifest));
    header
}

/// A route's index and peer, with the manifests that go out and come in.
type Pair = (usize, usize, Block, Block);

/// Swaps headers. The incoming manifests that were in those are filled in.
async fn swap_headers(comm: &Comm, routes: &mut [Route]) -> Result<Vec<Pair>> {
    let label = u64::from(comm.label_hash());
    let start = |route: &Route| {
        let manifest = write_manifest(&route.outgoing)?;
        let outgoing = route.says.map(|says| header(label << 32 | says, manifest.bytes()));
        Ok((route.peer, manifest, outgoing, route.hears.map(|_| header(0, &[]))))
    };
    let headers = routes.iter().map(start).collect::<Result<Vec<_>>>()?;
    let headers = comm.direct(rankwise_check::MESSAGE_LABEL).start().group(headers, |group, headers| {
        for (peer, _, outgoing, incoming) in headers {
            outgoing.iter().for_each(|header| group.send(header, *peer));
            incoming.iter_mut().for_each(|header| group.recv(header, *peer));
        }
    });
    let mut pairs = Vec::new();
    for ((index, route), (peer, manifest, _, heard)) in routes.iter_mut().enumerate().zip(headers.await?) {
        let [len, says, short @ ..] = heard.unwrap_or(header(0, &[]));
        if says >> 32 != label && (says >> 32).min(label) != 0 {
            let (rank, sender) = (comm.world_rank(), comm.members()[peer]);
            return Err(Error::Mismatch(format!(
                "rank {sender} has sent a message with another label than rank {rank} expects"
            )));
        }
        let says = says & u64::from(u32::MAX);
        route.hears = route.hears.and(Some(says));
        if len > LARGEST_METADATA {
            return Err(Error::failed(
                comm.members()[peer],
                format_args!("has sent {len} bytes of metadata, but {}", limits()),
            ));
        }
        if (says | route.says.unwrap_or(0)) & ABANDONED != 0 {
            route.outgoing.clear();
            continue;
        }
        let mut incoming = Block::new(len as usize)?;
        if let Some(short) = bytemuck::bytes_of(&short).get(..len as usize) {
            incoming.bytes_mut().copy_from_slice(short);
        }
        pairs.push((index, peer, manifest, incoming));
    }
    Ok(pairs)
}

async fn swap_long_manifests(comm: &Comm, pairs: Vec<Pair>) -> Result<Vec<Pair>> {
    let is_long = |manifest: &Block| manifest.bytes().len() > SHORT;
    if !pairs.iter().any(|(.., outgoing, incoming)| is_long(outgoing) || is_long(incoming)) {
        return Ok(pairs);
    }
    let pairs = comm.direct("message manifest").start().group(pairs, move |group, pairs| {
        for (_, peer, outgoing, incoming) in pairs {
            is_long(outgoing).then(|| group.send(outgoing, *peer));
            is_long(incoming).then(|| group.recv(incoming, *peer));
        }
    });
    pairs.await
}

async fn run(comm: &Comm, mut routes: Vec<Route>) -> Result<Vec<Route>> {
    let (pairs, mut awaited) = (swap_headers(comm, &mut routes).await?, Vec::new());
    for (index, _, _, manifest) in swap_long_manifests(comm, pairs).await? {
        read_manifest(comm, manifest, (index, &mut routes[index]), &mut awaited)?;
    }
    if awaited.is_empty() && routes.iter().flat_map(|route| &route.outgoing).flat_map(apart).next().is_none()
    {
        return Ok(routes);
    }
    let frames = comm.direct("message frame").start().group((routes, awaited), |group, (routes, awaited)| {
        routes.iter().for_each(|route| {
            route.outgoing.iter().flat_map(apart).for_each(|frame| group.send(frame, route.peer))
        });
        awaited.iter_mut().for_each(|(index, _, _, landing)| match landing {
            Landing::Host(block) => group.recv(block, routes[*index].peer),
            Landing::Device(buffer) => group.recv(buffer, routes[*index].peer),
        });
    });

    let (mut routes, awaited) = frames.await?;
    for (index, message, number, landing) in awaited {
        let frame = &mut routes[index].incoming[message].frames[number];
        *frame = Frame {
            dtype: frame.dtype,
            ..match landing {
                Landing::Host(block) => Frame::new(block),
                Landing::Device(buffer) => Frame::new(buffer),
            }
        };
    }
    Ok(routes)
}
