//! A communicator's memory.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::Pod;

use super::Comm;
use crate::{Device, DeviceBuffer, Distance, Error, HostBuffer, Imported, MemoryKind, Reason, Result, Span};

impl Comm {
    /// `len` zeroed elements of the host memory that this backend moves fastest. Any slice of it is as fast.
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<HostBuffer<T>> {
        HostBuffer::new(self.backend.alloc(bytes::<T>(len))?, len, MemoryKind::Shared)
    }

    /// The device whose memory this communicator takes, if it has one.
    #[inline]
    pub fn device(&self) -> Option<&Arc<dyn Device>> {
        self.shared.device.as_ref()
    }

    #[inline]
    pub(super) fn lender(&self) -> Option<&dyn Device> {
        self.shared.device.as_deref()
    }

    /// `len` zeroed elements on this communicator's device.
    ///
    /// # Errors
    /// On a backend without a device, and if the device is out of memory.
    pub fn alloc_device<T: Pod>(&self, len: usize) -> Result<DeviceBuffer<T>> {
        DeviceBuffer::zeroed(self.own_device()?, len)
    }

    /// A copy of `data` on this communicator's device.
    pub fn to_device<T: Pod>(&self, data: &[T]) -> Result<DeviceBuffer<T>> {
        let mut buffer = self.alloc_device(data.len())?;
        buffer.copy_from(data)?;
        Ok(buffer)
    }

    /// A copy on the host of `buffer`, which is on the host or on this communicator's device. It waits for
    /// this rank's calls first, so it never gives the result of one that has failed.
    pub fn to_host<T: Pod>(&self, buffer: &(impl crate::Buffer<Elem = T> + ?Sized)) -> Result<Vec<T>> {
        self.synchronize()?;
        buffer.lend(self.lender()).to_vec(self.lender())
    }

    /// `len` elements on this communicator's device that a peer on this host can map. They need not be zeroed.
    pub fn alloc_shareable<T: Pod>(&self, len: usize) -> Result<DeviceBuffer<T>> {
        DeviceBuffer::shareable(self.own_device()?, len)
    }

    /// `len` zeroed elements of host memory that this communicator's device can read.
    pub fn alloc_pinned<T: Pod>(&self, len: usize) -> Result<HostBuffer<T>> {
        HostBuffer::new(self.own_device()?.alloc_mapped(bytes::<T>(len), false)?, len, MemoryKind::Pinned)
    }

    /// `len` zeroed elements that the driver moves between the host and this communicator's device. Calls take
    /// them for host memory.
    pub fn alloc_managed<T: Pod>(&self, len: usize) -> Result<HostBuffer<T>> {
        HostBuffer::new(self.own_device()?.alloc_mapped(bytes::<T>(len), true)?, len, MemoryKind::Managed)
    }

    fn own_device(&self) -> Result<Arc<dyn Device>> {
        if self.shared.rehearses.load(Relaxed) {
            return Err(Error::Invalid("a plan's step cannot allocate, since a graph would outlive the memory; add it to the plan's buffers".into()));
        }
        self.device().cloned().ok_or_else(|| {
            Error::Unsupported("this backend has no device; use host memory, or a GPU backend".into())
        })
    }

    /// Where the member `peer` is.
    ///
    /// # Panics
    /// If there is no such member.
    pub fn distance(&self, peer: usize) -> Distance {
        self.backend.distance(self.members()[peer])
    }

    #[doc(hidden)]
    pub fn export(&self, span: Span) -> Result<Option<Vec<u8>>, Reason> {
        self.backend.export(span)
    }

    #[doc(hidden)]
    pub fn import(&self, ticket: &[u8], len: usize, on_device: bool) -> Result<Imported> {
        self.backend.import(ticket, len, on_device)
    }

    /// A hash of this handle's label, or 0 if it has none.
    #[doc(hidden)]
    pub fn label_hash(&self) -> u32 {
        self.label.as_deref().map_or(0, crate::stamp::hash_label)
    }

    /// A handle whose transfers are [`direct`](crate::Call::is_direct), and carry `label`.
    #[doc(hidden)]
    pub fn direct(&self, label: &str) -> Comm {
        Comm { direct: true, ..self.label(label) }
    }
}

fn bytes<T>(len: usize) -> usize {
    len.saturating_mul(size_of::<T>().max(1))
}
