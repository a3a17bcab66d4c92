//! The exchange that starts every collective, since Gloo aborts the process when sizes differ.
//!
//! A *letter* is a stamp, and a payload if the call is small. A receive of the largest letter is always
//! posted, so any letter fits, and leaves without waiting for its receiver. Few ranks write to all others.
//! More pass stamps up and down a tree.
#![allow(unsafe_code)]

use gloo_sys::{Buffer, Mesh, UniquePtr};
use rankwise_core::{Identity, Result, Span, Stamp};

use crate::failed;

const SLOT: u64 = 0x20 << 56;
const STAMP: usize = 16;
/// Up to this many ranks write to all others; it is the tree's fan-out too.
const FEW: usize = 8;
/// The payloads of all letters to a rank together.
const ROOM: usize = 512 << 10;

struct Tray {
    /// Declared first, so that Gloo has let go of the memory before that is freed.
    buffer: UniquePtr<Buffer>,
    span: Span,
    _memory: Vec<u64>,
}

impl Tray {
    fn new(mesh: &Mesh, bytes: usize) -> Result<Tray> {
        let mut memory = vec![0; bytes / 8];
        let span = Span::of_mut(&mut memory);
        // SAFETY: the tray drops the buffer before the memory.
        let buffer = unsafe { mesh.buffer(span.ptr, span.len) }.map_err(failed)?;
        Ok(Tray { buffer, span, _memory: memory })
    }
}

struct Correspondent {
    peer: usize,
    outgoing: Tray,
    incoming: Tray,
}

impl Correspondent {
    fn expect(&self) -> Result<()> {
        // SAFETY: no letter is longer than the tray, which is not read until the receive is complete.
        unsafe { self.incoming.buffer.recv(self.peer as i32, SLOT) }.map_err(failed)
    }

    /// # Safety
    /// `payload` is readable, and the last letter has been sent.
    unsafe fn write(&self, stamp: Stamp, payload: Span) -> Result<()> {
        let letter = self.outgoing.span.slice(0..STAMP + payload.len);
        // SAFETY: by the caller's promise; the letter fits this tray, and so the peer's.
        unsafe {
            letter.ptr.cast::<[u64; 2]>().write(stamp.to_words());
            std::ptr::copy_nonoverlapping(payload.ptr, letter.ptr.add(STAMP), payload.len);
            self.outgoing.buffer.send(self.peer as i32, SLOT, letter.len).map_err(failed)
        }
    }

    fn read(&self) -> Result<Stamp> {
        self.incoming.buffer.wait_recv().map_err(failed)?;
        // SAFETY: the receive is complete, and the tray starts with two aligned words.
        Ok(Stamp::from_words(unsafe { self.incoming.span.ptr.cast::<[u64; 2]>().read() }))
    }
}

pub(crate) struct Letters {
    /// All peers in rank order, or in a tree the parent and then the children.
    correspondents: Vec<Correspondent>,
    /// In a tree, how many parents this rank has.
    parents: Option<usize>,
    /// The longest payload.
    pub(crate) room: usize,
}

impl Letters {
    pub(crate) fn new(mesh: &Mesh, identity: &Identity) -> Result<Letters> {
        let (rank, size) = (identity.rank(), identity.size());
        let is_linked = |&peer: &usize| size <= FEW || (rank.max(peer) - 1) / FEW == rank.min(peer);
        let room = if size <= FEW { ROOM / size / (size - 1).max(1) / 8 * 8 } else { 0 };
        let correspondent = |peer| {
            Ok(Correspondent {
                peer,
                outgoing: Tray::new(mesh, STAMP + room)?,
                incoming: Tray::new(mesh, STAMP + room)?,
            })
        };
        let correspondents =
            identity.peers().filter(is_linked).map(correspondent).collect::<Result<Vec<_>>>()?;
        correspondents.iter().try_for_each(Correspondent::expect)?;
        Ok(Letters { correspondents, parents: (size > FEW).then_some(rank.min(1)), room })
    }

    /// Sends each peer `payload(peer)`, and gives the merged stamp of all ranks. If they agree, `open` gets
    /// the address of each peer's payload first, in rank order.
    ///
    /// # Safety
    /// The payloads are readable, and at most `room` long. This is not called again after an error.
    pub(crate) unsafe fn exchange(
        &mut self,
        mut stamp: Stamp,
        payload: impl Fn(usize) -> Span,
        open: impl FnOnce(Vec<*const u8>),
    ) -> Result<Stamp> {
        // SAFETY: by the caller's promise, and each exchange waits for its sends.
        let write_to = |to: &Correspondent, stamp| unsafe { to.write(stamp, payload(to.peer)) };
        let write = |all: &[Correspondent], stamp| all.iter().try_for_each(|to| write_to(to, stamp));
        let all = &self.correspondents[..];
        let (parent, children) = all.split_at(self.parents.unwrap_or(0));
        if self.parents.is_none() {
            write(all, stamp)?;
        }
        children.iter().try_for_each(|child| child.read().map(|theirs| stamp.merge(theirs)))?;
        if self.parents.is_some() {
            write(parent, stamp)?;
            parent.iter().try_for_each(|parent| parent.read().map(|merged| stamp = merged))?;
            write(children, stamp)?;
        }
        if stamp.agreed() {
            open(all.iter().map(|from| from.incoming.span.ptr.wrapping_add(STAMP).cast_const()).collect());
        }
        // A peer that has completed this call may have closed; that shows at the next letter to it.
        all.iter().for_each(|from| drop(from.expect()));
        all.iter().try_for_each(|to| to.outgoing.buffer.wait_send().map_err(failed))?;
        Ok(stamp)
    }
}
