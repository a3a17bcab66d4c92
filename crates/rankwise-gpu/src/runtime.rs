//! What the backend needs of CUDA or HIP.

use std::any::Any;
use std::ffi::c_void;

use rankwise_core::{DeviceId, Result, Span};

/// A stream, an event, a graph or a communicator, as its C API knows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Handle(pub *mut c_void);

// SAFETY: the vendors' handles are not tied to a thread.
unsafe impl Send for Handle {}
// SAFETY: as above; using one is `unsafe` anyway.
unsafe impl Sync for Handle {}

/// One device, and one stream on it that lives as long as this does. Each method is a call or two of the
/// vendor's API, on that stream, after [`bind`](Self::bind).
///
/// # Safety
/// The methods do what they say. For those that are `unsafe`, handles must come from this runtime and be
/// alive, and spans must be valid until the stream has done the work.
#[allow(clippy::missing_safety_doc, reason = "it is stated once, above")]
pub unsafe trait Runtime: Send + Sync + 'static {
    /// Which device this is.
    fn id(&self) -> DeviceId;
    /// What tells it from the host's other devices, whichever are visible.
    fn bus_id(&self) -> Result<String>;
    /// The stream.
    fn stream(&self) -> Handle;
    /// The stream as a Rust library knows it.
    fn native_stream(&self) -> Option<&dyn Any>;
    /// Makes the device this thread's current one.
    fn bind(&self) -> Result<()>;
    /// Waits for the stream.
    fn synchronize(&self) -> Result<()>;

    /// Allocates in stream order.
    fn alloc(&self, bytes: usize) -> Result<*mut u8>;
    /// Frees in stream order.
    unsafe fn free(&self, ptr: *mut u8) -> Result<()>;
    /// Zeroes device memory.
    unsafe fn zero(&self, span: Span) -> Result<()>;
    /// Copies between any two kinds of memory.
    unsafe fn copy(&self, from: Span, to: Span) -> Result<()>;

    /// Allocates memory that other processes can map, and gives its handle too.
    fn alloc_exportable(&self, bytes: usize) -> Result<(*mut u8, [u64; 8])>;
    /// Frees that, or managed memory.
    unsafe fn free_exportable(&self, ptr: *mut u8);
    /// Maps the memory of another process's handle, and gives its length too.
    fn open(&self, handle: [u64; 8]) -> Result<(*mut u8, usize)>;
    /// Unmaps it.
    unsafe fn close(&self, ptr: *mut u8);
    /// Allocates pinned host memory, or else managed memory.
    fn alloc_mapped(&self, bytes: usize, managed: bool) -> Result<*mut u8>;
    /// Frees pinned memory.
    unsafe fn free_pinned(&self, ptr: *mut u8);

    /// Makes an event that keeps no time.
    fn new_event(&self) -> Result<Handle>;
    /// Records `event` on `stream`, which is on this device.
    unsafe fn record(&self, event: Handle, stream: Handle) -> Result<()>;
    /// Makes the stream wait for `event`.
    unsafe fn wait(&self, event: Handle) -> Result<()>;
    /// Whether `event` has happened. Asking must not disturb a capture on another thread.
    unsafe fn has_happened(&self, event: Handle) -> Result<bool>;
    /// Destroys `event`, once its waits are over.
    unsafe fn destroy_event(&self, event: Handle);

    /// Whether the stream's work is being captured.
    fn is_capturing(&self) -> Result<bool>;
    /// Starts to capture it.
    fn begin_capture(&self) -> Result<()>;
    /// Ends the capture, and gives the executable graph.
    fn end_capture(&self) -> Result<Handle>;
    /// Launches such a graph.
    unsafe fn launch(&self, graph: Handle) -> Result<()>;
    /// Destroys it, once its launches are done.
    unsafe fn destroy_graph(&self, graph: Handle);
}
