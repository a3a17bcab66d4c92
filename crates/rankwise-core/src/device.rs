//! Devices and their memory, whatever the vendor.
#![allow(unsafe_code)]

use std::any::Any;
use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::Pod;

use crate::{Buffer, BufferMut, Error, HostMemory, Loan, LoanMut, Memory, Result, Span};

/// The runtime that a device belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceApi {
    /// NVIDIA's CUDA.
    Cuda,
    /// AMD's HIP.
    Hip,
    /// The simulator's stand-in.
    Simulated,
}

/// One device of this process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DeviceId {
    /// Its runtime.
    pub api: DeviceApi,
    /// Its number in that runtime.
    pub ordinal: u32,
}

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let api = match self.api {
            DeviceApi::Cuda => "CUDA",
            DeviceApi::Hip => "HIP",
            DeviceApi::Simulated => "simulated",
        };
        write!(f, "{api} device {}", self.ordinal)
    }
}

/// A device and one stream on it, as a backend offers them.
///
/// # Safety
/// `alloc` gives memory that is valid until `free`. `free` takes effect only after the work that is on
/// the stream. `copy` is done with host memory when it returns, and touches nothing but its spans.
pub unsafe trait Device: Any + Send + Sync {
    /// Which device this is.
    fn id(&self) -> DeviceId;

    /// The address of `bytes` zeroed bytes, where `bytes` is not 0.
    fn alloc(&self, bytes: usize) -> Result<*mut u8>;

    /// As [`alloc`](Self::alloc), for memory that other processes can map. It need not be zeroed.
    fn alloc_shareable(&self, bytes: usize) -> Result<*mut u8> {
        self.alloc(bytes)
    }

    /// Zeroed memory that both the host and this device reach: pinned, or else managed.
    fn alloc_mapped(&self, bytes: usize, managed: bool) -> Result<HostMemory>;

    /// What has moved so far.
    fn traffic(&self) -> Traffic {
        Traffic::default()
    }

    /// Frees memory, in stream order.
    ///
    /// # Safety
    /// `span` is the whole of one result of `alloc` or `alloc_shareable`, and is not used again.
    unsafe fn free(&self, span: Span);

    /// Copies in stream order. Either side may be on the host.
    ///
    /// # Safety
    /// The spans are valid, equally long, apart, and on the host or on this device.
    unsafe fn copy(&self, from: Span, to: Span) -> Result<()>;

    /// Orders this stream's later work after the work that is on `other`'s stream now.
    fn follow(&self, other: &dyn Device) -> Result<()>;

    /// The stream as its runtime's C API knows it, for your own kernels; null if there is none.
    fn raw_stream(&self) -> *mut std::ffi::c_void {
        std::ptr::null_mut()
    }

    /// The stream as a Rust library knows it: an `Arc<CudaStream>` on CUDA.
    fn native_stream(&self) -> Option<&dyn Any> {
        None
    }

    /// Records what `work` puts on the stream instead of running it, if the device can.
    fn capture(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Option<Box<dyn Graph>>> {
        let _ = work;
        Ok(None)
    }
}

/// The bytes of device memory that a rank's calls and copies have moved, by their way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// Copied to or from the host.
    pub through_host: u64,
    /// Copied straight into the memory of another process.
    pub pushed: u64,
    /// Sent through the vendor's library, in transfers.
    pub by_library: u64,
}

/// Work that [`Device::capture`] has recorded.
pub trait Graph: Send + Sync {
    /// Puts the work on the stream.
    ///
    /// # Safety
    /// The memory that it uses is valid until it is complete.
    unsafe fn launch(&self) -> Result<()>;
}

/// Device memory from [`Comm::alloc_device`](crate::Comm::alloc_device): CUDA's, HIP's or the
/// simulator's. It may be dropped while a call still uses it.
pub struct DeviceBuffer<T> {
    span: Span,
    device: Arc<dyn Device>,
    elements: PhantomData<T>,
}

impl<T: Pod> DeviceBuffer<T> {
    /// `len` zeroed elements on `device`.
    pub fn zeroed(device: Arc<dyn Device>, len: usize) -> Result<Self> {
        Self::allocated(device, len, <dyn Device>::alloc)
    }

    pub(crate) fn shareable(device: Arc<dyn Device>, len: usize) -> Result<Self> {
        Self::allocated(device, len, <dyn Device>::alloc_shareable)
    }

    fn allocated(
        device: Arc<dyn Device>,
        len: usize,
        alloc: fn(&dyn Device, usize) -> Result<*mut u8>,
    ) -> Result<Self> {
        let bytes = len.saturating_mul(size_of::<T>());
        let ptr = if bytes == 0 { Span::EMPTY.ptr } else { alloc(&*device, bytes)? };
        let span = Span { ptr, len: bytes, memory: Memory::Device(device.id()) };
        Ok(DeviceBuffer { span, device, elements: PhantomData })
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.span.len / size_of::<T>().max(1)
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.span.len == 0
    }

    /// The address on the device, for your own kernels on the communicator's stream.
    pub fn span(&self) -> Span {
        self.span
    }

    /// Copies `data` from the host over all elements.
    pub fn copy_from(&mut self, data: &[T]) -> Result<()> {
        if data.len() != self.len() {
            return Err(Error::Invalid(format!("cannot copy {} elements into {}", data.len(), self.len())));
        }
        // SAFETY: both are borrowed, and equally long.
        unsafe { copy(Some(&*self.device), Span::of(data), self.span) }
    }

    /// Copies all elements to the host, after the work that is on the stream.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        self.lend(None).to_vec(Some(&*self.device))
    }

    /// A view of the elements `range`.
    ///
    /// # Panics
    /// If `range` is out of bounds.
    pub fn slice_mut(&mut self, range: Range<usize>) -> DeviceSlice<'_, T> {
        let bytes = |index: usize| index.saturating_mul(size_of::<T>());
        let span = self.span.slice(bytes(range.start)..bytes(range.end));
        DeviceSlice { span, home: Some(&*self.device), elements: PhantomData }
    }
}

impl<T> Drop for DeviceBuffer<T> {
    fn drop(&mut self) {
        if self.span.len > 0 {
            // SAFETY: the span came from `alloc`, and `lend` ordered its uses on other streams before this.
            unsafe { self.device.free(self.span) }
        }
    }
}

impl<T: Pod> fmt::Debug for DeviceBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{} elements on {}]", self.len(), self.device.id())
    }
}

/// A view of device memory: a part of a [`DeviceBuffer`], or a tensor of another framework.
pub struct DeviceSlice<'a, T> {
    span: Span,
    home: Option<&'a dyn Device>,
    elements: PhantomData<&'a mut T>,
}

impl<T: Pod> DeviceSlice<'_, T> {
    /// Views `len` elements at `ptr` on `device`.
    ///
    /// # Safety
    /// The memory is there until the calls that use it are complete on the device. Its other uses are
    /// ordered with the communicator's stream, most simply by being on it.
    pub unsafe fn from_raw(ptr: *mut T, len: usize, device: DeviceId) -> Self {
        let span = Span { ptr: ptr.cast(), len: len * size_of::<T>(), memory: Memory::Device(device) };
        DeviceSlice { span, home: None, elements: PhantomData }
    }
}

/// Orders a buffer's own stream after the call that borrowed it on another.
struct Visit<'a> {
    home: &'a dyn Device,
    away: &'a dyn Device,
}

impl Drop for Visit<'_> {
    fn drop(&mut self) {
        // Only a broken device fails here, and it fails the next call too.
        let _ = self.home.follow(self.away);
    }
}

/// # Safety
/// `span` is valid for `'a` and then for as long as work on `home`'s stream uses it.
unsafe fn lend<'a, T: Pod>(
    span: Span,
    home: Option<&'a dyn Device>,
    away: Option<&'a dyn Device>,
) -> Loan<'a, T> {
    match home.zip(away).filter(|(home, away)| !std::ptr::addr_eq(*home, *away) && home.id() == away.id()) {
        Some((home, away)) => {
            // As in `Visit::drop`.
            let _ = away.follow(home);
            // SAFETY: the two streams are ordered both ways around the call.
            unsafe { Loan::from_raw(span, Visit { home, away }) }
        }
        // SAFETY: the call is on the buffer's own stream, or `Comm` refuses it.
        None => unsafe { Loan::of_span(span) },
    }
}

macro_rules! device_buffers {
    ($($ty:ty: |$this:ident| $home:expr),*) => {$(
        impl<T: Pod> Buffer for $ty {
            type Elem = T;

            fn lend<'a>(&'a self, device: Option<&'a dyn Device>) -> Loan<'a, T> {
                let $this = self;
                // SAFETY: the memory is borrowed for `'a`, and is freed in the order of its own stream.
                unsafe { lend(self.span, $home, device) }
            }
        }

        impl<T: Pod> BufferMut for $ty {
            fn lend_mut<'a>(&'a mut self, device: Option<&'a dyn Device>) -> LoanMut<'a, T> {
                LoanMut(Self::lend(self, device))
            }
        }
    )*};
}

device_buffers!(DeviceBuffer<T>: |buffer| Some(&*buffer.device), DeviceSlice<'_, T>: |slice| slice.home);

/// Copies between any two kinds of memory. Copying a span onto itself does nothing.
///
/// # Safety
/// The spans are valid, and the same or apart. Device memory is on `device`.
pub(crate) unsafe fn copy(device: Option<&dyn Device>, from: Span, to: Span) -> Result<()> {
    assert_eq!(from.len, to.len, "a copy needs spans of one length");
    match (from.memory, to.memory, device) {
        _ if from.len == 0 || (from.ptr, from.memory) == (to.ptr, to.memory) => Ok(()),
        (Memory::Host, Memory::Host, _) => {
            // SAFETY: by the caller's promise.
            unsafe { std::ptr::copy_nonoverlapping(from.ptr, to.ptr, from.len) };
            Ok(())
        }
        // SAFETY: by the caller's promise.
        (_, _, Some(device)) => unsafe { device.copy(from, to) },
        (_, _, None) => Err(Error::Unsupported("this backend has no device; pass host memory".into())),
    }
}
