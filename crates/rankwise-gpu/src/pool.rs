//! Device memory that other processes can map, and this one's mappings of theirs.
//!
//! The runtimes' own pools cannot be exported, and mapping is slow. So this hands out parts of large *slabs*,
//! which a peer maps once. Slabs stay until the last communicator and buffer have gone.

use std::collections::{BTreeMap, HashMap, HashSet};

use rankwise_core::{Error, Result, Span};
use rankwise_shm::FreeRuns;

use crate::Runtime;

const SMALLEST_SLAB: usize = 64 << 20;
const ALIGN: usize = 512;

/// A slab's handle in eight words, and an offset in it. All zeros for memory that cannot be mapped.
pub(crate) type Ticket = [u64; 9];

struct Slab {
    len: usize,
    handle: [u64; 8],
    free: FreeRuns,
}

#[derive(Default)]
pub(crate) struct Pool {
    /// By address.
    slabs: BTreeMap<usize, Slab>,
    /// Parts that a peer may still write to, after a transfer has failed.
    retired: HashSet<usize>,
    /// Peers' slabs: where each is and how long, or why it cannot be mapped.
    mapped: HashMap<[u64; 8], Result<(usize, usize)>>,
}

impl Pool {
    pub(crate) fn alloc(&mut self, runtime: &dyn Runtime, bytes: usize) -> Result<*mut u8> {
        let len = bytes.min(usize::MAX / 4).next_multiple_of(ALIGN);
        if let Some(address) = self.slabs.values_mut().find_map(|slab| slab.free.take(len, ALIGN)) {
            return Ok(address as *mut u8);
        }
        let whole = len.max(SMALLEST_SLAB).next_multiple_of(2 << 20);
        let (ptr, handle) = runtime.alloc_exportable(whole)?;
        self.slabs.insert(
            ptr as usize,
            Slab { len: whole, handle, free: FreeRuns::new(ptr as usize + len, whole - len) },
        );
        Ok(ptr)
    }

    fn slab(&mut self, span: Span) -> Option<(usize, &mut Slab)> {
        let (&start, slab) = self.slabs.range_mut(..=span.ptr as usize).next_back()?;
        (span.ptr as usize + span.len <= start + slab.len).then_some((start, slab))
    }

    /// Takes back what `alloc` gave, and says whether it did give `span`. Whoever gets it next uses it on the
    /// same stream, or waits for that stream before a peer does.
    pub(crate) fn free(&mut self, span: Span) -> bool {
        let is_retired = self
            .retired
            .iter()
            .any(|&part| (span.ptr as usize..span.ptr as usize + span.len).contains(&part));
        self.slab(span)
            .map(|(_, slab)| {
                (!is_retired).then(|| slab.free.give(span.ptr as usize, span.len.next_multiple_of(ALIGN)))
            })
            .is_some()
    }

    pub(crate) fn retire(&mut self, span: Span) {
        self.retired.insert(span.ptr as usize);
    }

    pub(crate) fn export(&mut self, span: Span) -> Option<Ticket> {
        let (start, slab) = self.slab(span)?;
        Some(std::array::from_fn(|word| {
            slab.handle.get(word).copied().unwrap_or((span.ptr as usize - start) as u64)
        }))
    }

    /// The address here of `len` bytes that a peer has exported.
    pub(crate) fn import(
        &mut self,
        runtime: &dyn Runtime,
        [handle @ .., offset]: Ticket,
        len: usize,
    ) -> Result<*mut u8> {
        let (start, whole) = self
            .mapped
            .entry(handle)
            .or_insert_with(|| runtime.open(handle).map(|(ptr, len)| (ptr as usize, len)))
            .clone()?;
        let is_inside = offset.checked_add(len as u64).is_some_and(|end| end <= whole as u64);
        is_inside
            .then(|| (start + offset as usize) as *mut u8)
            .ok_or_else(|| Error::Backend("a peer has given an address outside its memory".into()))
    }

    /// # Safety
    /// Nothing uses the pool's memory or its mappings again.
    pub(crate) unsafe fn release(&mut self, runtime: &dyn Runtime) {
        // SAFETY: by the caller's promise, and a slab that a peer may yet write to stays.
        unsafe {
            self.mapped.values().flatten().for_each(|&(start, _)| runtime.close(start as *mut u8));
            self.slabs
                .keys()
                .filter(|_| self.retired.is_empty())
                .for_each(|&start| runtime.free_exportable(start as *mut u8));
        }
    }
}
