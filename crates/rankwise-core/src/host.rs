//! Host memory that a backend hands out.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use bytemuck::Pod;
use parking_lot::Mutex;

use crate::buffer::Hold;
use crate::{Error, Memory, MemoryKind, Result, Span};

/// Zeroed host memory from [`Communicator::alloc`](crate::Communicator::alloc).
pub struct HostMemory {
    span: Span,
    _owner: Box<dyn Hold>,
}

impl HostMemory {
    /// The alignment of every allocation: a cache line.
    pub const ALIGN: usize = 64;

    /// `bytes` zeroed bytes from the heap.
    pub fn zeroed(bytes: usize) -> Result<HostMemory> {
        let mut owner: Vec<u8> = bytemuck::try_zeroed_vec(bytes.saturating_add(Self::ALIGN))
            .map_err(|()| Error::Backend(format!("out of memory: cannot allocate {bytes} bytes")))?;
        let start = owner.as_ptr().align_offset(Self::ALIGN);
        Ok(HostMemory { span: Span::of_mut(&mut owner).slice(start..start + bytes), _owner: Box::new(owner) })
    }

    /// Memory that `owner` frees when it is dropped.
    ///
    /// # Safety
    /// `span` is zeroed, writable host memory that nothing else writes while `owner` lives.
    pub unsafe fn from_raw(span: Span, owner: impl Send + Sync + 'static) -> HostMemory {
        HostMemory { span, _owner: Box::new(owner) }
    }
}

/// Host memory from [`Comm::alloc`](crate::Comm::alloc). It derefs to `[T]`, and may outlive the
/// communicator.
pub struct HostBuffer<T> {
    memory: HostMemory,
    len: usize,
    elements: PhantomData<T>,
}

/// The ends and the kinds of all host buffers, by their starts.
static BUFFERS: Mutex<BTreeMap<usize, (usize, MemoryKind)>> = Mutex::new(BTreeMap::new());

impl MemoryKind {
    /// The kind of memory that `span` is in.
    #[doc(hidden)]
    pub fn of(span: Span) -> MemoryKind {
        match (span.memory, BUFFERS.lock().range(..=span.ptr.addr()).next_back()) {
            (Memory::Device(_), _) => MemoryKind::Device,
            (_, Some((_, &(end, kind)))) if span.ptr.addr() + span.len <= end => kind,
            _ => MemoryKind::Host,
        }
    }
}

impl<T> Drop for HostBuffer<T> {
    fn drop(&mut self) {
        BUFFERS.lock().remove(&self.memory.span.ptr.addr());
    }
}

impl<T: Pod> HostBuffer<T> {
    pub(crate) fn new(memory: HostMemory, len: usize, kind: MemoryKind) -> Result<Self> {
        if !memory.span.ptr.cast::<T>().is_aligned() || memory.span.len / size_of::<T>().max(1) < len {
            return Err(Error::Unsupported(format!(
                "alloc aligns memory to {} bytes, too few for this type; use a Vec",
                HostMemory::ALIGN
            )));
        }
        BUFFERS.lock().insert(memory.span.ptr.addr(), (memory.span.ptr.addr() + memory.span.len, kind));
        Ok(HostBuffer { memory, len, elements: PhantomData })
    }
}

impl<T: Pod> Deref for HostBuffer<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: `new` checked alignment and length, the memory is ours, and any bytes are a `T`.
        unsafe { std::slice::from_raw_parts(self.memory.span.ptr.cast(), self.len) }
    }
}

impl<T: Pod> DerefMut for HostBuffer<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`, and `self` is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.memory.span.ptr.cast(), self.len) }
    }
}

impl<T: Pod + fmt::Debug> fmt::Debug for HostBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self[..].fmt(f)
    }
}
