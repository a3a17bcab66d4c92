//! Letting a peer map a buffer instead of copying it.
//!
//! The reader says what will read. The owner looks that up in the table, and answers with a handle or a
//! refusal. The reader says whether it could open the handle, and later that it is done.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::panic::Location;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use rankwise_core::{
    Access, Buffer, Comm, DType, Device, DeviceApi, Distance, Error, Imported, Loan, Memory, MemoryKind,
    Mover, Pod, Reason, Result, Span,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::calls::{check_peer, recv, send};
use crate::values::{decode, encode};
use crate::{Frame, Message};

/// The frames that are on offer to ranks of this process.
static OFFERED: Mutex<BTreeMap<u64, Frame>> = Mutex::new(BTreeMap::new());

#[derive(Serialize, Deserialize)]
enum Handle {
    Offered(u64),
    Exported { ticket: Vec<u8>, len: usize, dtype: DType, on_device: bool },
}

async fn tell(comm: &Comm, value: &impl Serialize, peer: usize) -> Result<()> {
    send(comm.clone(), Message::new(encode(value)?), peer).await
}

async fn hear<T: DeserializeOwned>(comm: &Comm, peer: usize) -> Result<T> {
    decode(recv(comm.clone(), peer).await?.metadata(), comm.members()[peer])
}

fn check_other(comm: &Comm, peer: usize) -> Result<()> {
    let own = || Error::Invalid("a rank cannot share with itself; clone the Frame".into());
    check_peer(comm, peer).and_then(|()| (peer != comm.rank()).then_some(()).ok_or_else(own))
}

fn offer(comm: &Comm, frame: &Frame, peer: usize, mover: Mover) -> Result<Handle> {
    static OFFERS: AtomicU64 = AtomicU64::new(0);
    let (span, distance) = (frame.lend(comm.device().map(|device| &**device)).span(), comm.distance(peer));
    let refused = |Reason { cause, hint }| {
        Error::Unsupported(format!(
            "rank {} cannot share with rank {}: {cause}\nhint: {hint}",
            comm.world_rank(),
            comm.members()[peer]
        ))
    };
    MemoryKind::of(span).check(Access::Map, mover, distance).map_err(refused)?;
    crate::wire::check(comm, &Message::default().with_frame(frame.clone()))?;
    let ticket =
        (distance > Distance::Process).then(|| comm.export(span).map_err(refused)).transpose()?.flatten();
    Ok(match ticket {
        Some(ticket) => Handle::Exported {
            ticket,
            len: span.len,
            dtype: frame.dtype,
            on_device: span.memory != Memory::Host,
        },
        None => {
            let number = OFFERS.fetch_add(1, Relaxed);
            OFFERED.lock().insert(number, frame.clone());
            Handle::Offered(number)
        }
    })
}

/// Memory that its owner keeps as it is until this rank releases it.
struct Mapped {
    span: Span,
    _keep: Box<dyn Send + Sync>,
}

impl Buffer for Mapped {
    type Elem = u8;

    fn lend<'a>(&'a self, _: Option<&'a dyn Device>) -> Loan<'a, u8> {
        // SAFETY: the mapping lives as long as `self`, and its owner neither writes nor frees it before the
        // release, which follows this rank's work on the stream. If a failure prevents the release, it never does.
        unsafe { Loan::from_raw(self.span, ()) }
    }
}

fn open(comm: &Comm, handle: Handle, peer: usize) -> Result<Frame> {
    let (mut span, keep, dtype): (_, Box<dyn Send + Sync>, _) = match handle {
        Handle::Exported { ticket, len, dtype, on_device } => comm
            .import(&ticket, len, on_device)
            .map(Imported::into_parts)
            .map(|(span, keep)| (span, keep, dtype))?,
        Handle::Offered(number) => {
            let frame = OFFERED
                .lock()
                .remove(&number)
                .ok_or_else(|| Error::Invalid("a peer has offered what it does not have".into()))?;
            (frame.span(), Box::new(frame.clone()), frame.dtype)
        }
    };
    match (span.memory, comm.device().map(|device| device.id())) {
        (Memory::Host, _) => {}
        // Opening a handle makes it memory of the reader's device, and the simulator has no handles.
        (Memory::Device(theirs), Some(ours))
            if theirs == ours
                || theirs.api == DeviceApi::Simulated && comm.distance(peer) == Distance::Host =>
        {
            span.memory = Memory::Device(ours)
        }
        _ => {
            return Err(Error::Unsupported(
                "within a process, only a rank on the same device can map device memory\nhint: use send"
                    .into(),
            ));
        }
    }
    Ok(Frame { dtype, ..Frame::new(Mapped { span, _keep: keep }) })
}

/// A frame that is leaked unless its reader has released it, since the reader may be alive and reading.
struct Held(Option<Frame>);

impl Drop for Held {
    fn drop(&mut self) {
        std::mem::forget(self.0.take());
    }
}

async fn await_release(comm: Comm, mut held: Held, peer: usize) -> Result<Frame> {
    comm.label("release").start().recv([0u8; 0], peer).await?;
    Ok(held.0.take().expect("a held frame is there until it is released"))
}

async fn release(comm: Comm, frame: Option<Frame>, peer: usize) -> Result<()> {
    comm.start().synchronize().await?;
    drop(frame);
    comm.label("release").start().send([0u8; 0], peer).await.map(drop)
}

/// The owner's side of a shared buffer, which is read-only on both sides until the reader releases it.
/// Dropping this starts a [`reclaim`](Self::reclaim) that nobody waits for.
#[derive(Debug)]
pub struct Shared {
    comm: Comm,
    /// Where it was made, which stands for its drop in reports.
    site: &'static Location<'static>,
    peer: usize,
    frame: Option<Frame>,
}

impl Shared {
    #[track_caller]
    pub(crate) fn new(comm: &Comm, frame: Frame, peer: usize) -> Result<Shared> {
        check_other(comm, peer)?;
        let frame = comm.sequence(async |comm| {
            let handle = offer(&comm, &frame, peer, hear(&comm, peer).await?);
            comm.start().synchronize().await?;
            let mut held = Held(Some(frame));
            tell(&comm, &handle, peer).await?;
            let opened = if handle.is_ok() { hear::<Result<()>>(&comm, peer).await? } else { Ok(()) };
            let frame = held.0.take();
            handle.and(opened).map(|()| frame)
        })?;
        Ok(Shared { comm: comm.clone(), site: Location::caller(), peer, frame })
    }

    /// Waits until the reader has called [`Mapping::release`], and gives the buffer back. If that fails, the
    /// buffer is never freed.
    #[track_caller]
    pub fn reclaim(mut self) -> Result<Frame> {
        let (held, peer) = (Held(self.frame.take()), self.peer);
        self.comm.sequence(|comm| await_release(comm, held, peer))
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let (held, peer) = (Held(self.frame.take()), self.peer);
        held.0
            .is_some()
            .then(|| self.comm.at(self.site).start().sequence(move |comm| await_release(comm, held, peer)));
    }
}

/// The reader's side of a shared buffer. As a [`Buffer`] it is bytes. Dropping it starts a
/// [`release`](Self::release) that nobody waits for.
#[derive(Debug)]
pub struct Mapping {
    comm: Comm,
    /// Where it was made, which stands for its drop in reports.
    site: &'static Location<'static>,
    peer: usize,
    /// Never handed out, since a clone would outlive the release.
    frame: Option<Frame>,
}

impl Mapping {
    #[track_caller]
    pub(crate) fn new(comm: &Comm, peer: usize, mover: Mover) -> Result<Mapping> {
        check_other(comm, peer)?;
        let frame = comm.sequence(async |comm| {
            tell(&comm, &mover, peer).await?;
            let frame = open(&comm, hear::<Result<Handle>>(&comm, peer).await??, peer);
            tell(&comm, &frame.as_ref().map(drop), peer).await.and(frame)
        })?;
        Ok(Mapping { comm: comm.clone(), site: Location::caller(), peer, frame: Some(frame) })
    }

    fn frame(&self) -> &Frame {
        self.frame.as_ref().expect("it is there until the end")
    }

    /// The elements, as [`Frame::as_slice`] gives them.
    pub fn as_slice<T: Pod>(&self) -> Result<&[T]> {
        self.frame().as_slice()
    }

    /// A copy of the elements on the host.
    pub fn to_vec<T: Pod>(&self) -> Result<Vec<T>> {
        self.frame().to_vec(&self.comm)
    }

    /// The address, for kernels on the communicator's stream that only read.
    pub fn span(&self) -> Span {
        self.frame().span()
    }

    /// Waits for the stream, and gives the buffer back. The owner must call [`Shared::reclaim`].
    #[track_caller]
    pub fn release(mut self) -> Result<()> {
        let (frame, peer) = (self.frame.take(), self.peer);
        self.comm.sequence(|comm| release(comm, frame, peer))
    }
}

impl Buffer for Mapping {
    type Elem = u8;

    fn lend<'a>(&'a self, device: Option<&'a dyn Device>) -> Loan<'a, u8> {
        self.frame().lend(device)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let (frame, peer) = (self.frame.take(), self.peer);
        frame
            .is_some()
            .then(|| self.comm.at(self.site).start().sequence(move |comm| release(comm, frame, peer)));
    }
}
