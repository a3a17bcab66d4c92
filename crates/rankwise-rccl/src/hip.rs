//! HIP as a runtime.
#![allow(unsafe_code)]

use std::any::Any;
use std::ptr::null_mut;

use rankwise_core::{DeviceApi, DeviceId, Error, Result, Span};
use rankwise_gpu::{Handle, Runtime};
use rccl_sys::{self as sys, Hip};

/// Calls the function `$name` of `$hip`, and turns its status into a `Result`.
macro_rules! hip {
    ($hip:expr, $name:ident($($arg:expr),*)) => {
        // SAFETY: pointers are to live locals or are vouched for by the caller of the `Runtime` method, and
        // the stream lives as long as its `HipStream`.
        check($hip, unsafe { ($hip.$name)($($arg),*) })
    };
}

fn check(hip: &Hip, status: sys::Status) -> Result<()> {
    if status == sys::SUCCESS {
        return Ok(());
    }
    // SAFETY: the second gives a C string for any code. The first clears the thread's last error, which from
    // ROCm 7 on the program's own next check would find.
    let text = unsafe {
        (hip.GetLastError)();
        nccl_sys::text((hip.GetErrorString)(status))
    };
    Err(Error::Backend(format!("HIP: {text}")))
}

/// The number of devices, which is not 0.
pub(crate) fn device_count(hip: &Hip) -> Result<usize, String> {
    let (mut count, mut version) = (0, 0);
    let outcome = hip!(hip, RuntimeGetVersion(&mut version)).and(hip!(hip, GetDeviceCount(&mut count)));
    let why = outcome.err().map_or(String::new(), |error| format!(" ({error})"));
    let none = || format!("HIP {}.{} finds no AMD GPU{why}", version / 10_000_000, version / 100_000 % 100);
    usize::try_from(count).ok().filter(|&count| count > 0).ok_or_else(none)
}

pub(crate) struct HipStream {
    hip: &'static Hip,
    ordinal: i32,
    stream: Handle,
    owned: bool,
}

impl HipStream {
    /// # Safety
    /// `given` is a stream of the device `ordinal`, and outlives the result.
    pub(crate) unsafe fn open(hip: &'static Hip, ordinal: usize, given: Option<Handle>) -> Result<HipStream> {
        let mut stream = given.unwrap_or(Handle(null_mut()));
        hip!(hip, SetDevice(ordinal as i32))?;
        if given.is_none() {
            hip!(hip, StreamCreateWithFlags(&mut stream.0, sys::STREAM_NON_BLOCKING as u32))?;
        }
        Ok(HipStream { hip, ordinal: ordinal as i32, stream, owned: given.is_none() })
    }
}

impl Drop for HipStream {
    fn drop(&mut self) {
        self.owned.then(|| hip!(self.hip, StreamDestroy(self.stream.0)));
    }
}

// SAFETY: each method is the runtime's call of that meaning, on this stream.
unsafe impl Runtime for HipStream {
    fn id(&self) -> DeviceId {
        DeviceId { api: DeviceApi::Hip, ordinal: self.ordinal as u32 }
    }

    fn bus_id(&self) -> Result<String> {
        let mut id = [0u8; 32];
        hip!(self.hip, DeviceGetPCIBusId(id.as_mut_ptr().cast(), 31, self.ordinal))
            .map(|()| String::from_utf8_lossy(&id).into())
    }

    fn stream(&self) -> Handle {
        self.stream
    }

    fn native_stream(&self) -> Option<&dyn Any> {
        None
    }

    fn bind(&self) -> Result<()> {
        hip!(self.hip, SetDevice(self.ordinal))
    }

    fn synchronize(&self) -> Result<()> {
        hip!(self.hip, StreamSynchronize(self.stream.0))
    }

    fn alloc(&self, bytes: usize) -> Result<*mut u8> {
        let mut ptr = null_mut();
        hip!(self.hip, MallocAsync(&mut ptr, bytes, self.stream.0)).map(|()| ptr.cast())
    }

    unsafe fn free(&self, ptr: *mut u8) -> Result<()> {
        hip!(self.hip, FreeAsync(ptr.cast(), self.stream.0))
    }

    unsafe fn zero(&self, span: Span) -> Result<()> {
        hip!(self.hip, MemsetAsync(span.ptr.cast(), 0, span.len, self.stream.0))
    }

    unsafe fn copy(&self, from: Span, to: Span) -> Result<()> {
        hip!(
            self.hip,
            MemcpyAsync(to.ptr.cast(), from.ptr.cast(), from.len, sys::MEMCPY_DEFAULT, self.stream.0)
        )
    }

    fn alloc_exportable(&self, bytes: usize) -> Result<(*mut u8, [u64; 8])> {
        let (mut ptr, mut handle) = (null_mut(), sys::IpcHandle([0; 8]));
        hip!(self.hip, Malloc(&mut ptr, bytes))?;
        hip!(self.hip, IpcGetMemHandle(&mut handle, ptr))
            .inspect_err(|_| drop(hip!(self.hip, Free(ptr))))
            .map(|()| (ptr.cast(), handle.0))
    }

    unsafe fn free_exportable(&self, ptr: *mut u8) {
        drop(hip!(self.hip, Free(ptr.cast())));
    }

    fn open(&self, handle: [u64; 8]) -> Result<(*mut u8, usize)> {
        const LAZY_PEER_ACCESS: u32 = 1;
        let (mut ptr, mut len) = (null_mut(), 0);
        hip!(self.hip, IpcOpenMemHandle(&mut ptr, sys::IpcHandle(handle), LAZY_PEER_ACCESS))?;
        hip!(self.hip, MemGetAddressRange(&mut null_mut(), &mut len, ptr)).map(|()| (ptr.cast(), len))
    }

    unsafe fn close(&self, ptr: *mut u8) {
        drop(hip!(self.hip, IpcCloseMemHandle(ptr.cast())));
    }

    fn alloc_mapped(&self, bytes: usize, managed: bool) -> Result<*mut u8> {
        let mut ptr = null_mut();
        match managed {
            true => hip!(self.hip, MallocManaged(&mut ptr, bytes, sys::MEM_ATTACH_GLOBAL as u32)),
            false => hip!(self.hip, HostMalloc(&mut ptr, bytes, sys::HOST_MALLOC_PORTABLE as u32)),
        }
        .map(|()| ptr.cast())
    }

    unsafe fn free_pinned(&self, ptr: *mut u8) {
        drop(hip!(self.hip, HostFree(ptr.cast())));
    }

    fn new_event(&self) -> Result<Handle> {
        let mut event = null_mut();
        hip!(self.hip, EventCreateWithFlags(&mut event, sys::EVENT_DISABLE_TIMING as u32))
            .map(|()| Handle(event))
    }

    unsafe fn record(&self, event: Handle, stream: Handle) -> Result<()> {
        hip!(self.hip, EventRecord(event.0, stream.0))
    }

    unsafe fn wait(&self, event: Handle) -> Result<()> {
        hip!(self.hip, StreamWaitEvent(self.stream.0, event.0, 0))
    }

    unsafe fn has_happened(&self, event: Handle) -> Result<bool> {
        let mut mode = sys::CAPTURE_MODE_RELAXED;
        hip!(self.hip, ThreadExchangeStreamCaptureMode(&mut mode))?;
        // SAFETY: by the caller's promise.
        let status = unsafe { (self.hip.EventQuery)(event.0) };
        hip!(self.hip, ThreadExchangeStreamCaptureMode(&mut mode))?;
        if status == sys::NOT_READY { Ok(false) } else { check(self.hip, status).map(|()| true) }
    }

    unsafe fn destroy_event(&self, event: Handle) {
        drop(hip!(self.hip, EventDestroy(event.0)));
    }

    fn is_capturing(&self) -> Result<bool> {
        let mut status = 0;
        hip!(self.hip, StreamIsCapturing(self.stream.0, &mut status))
            .map(|()| status != sys::CAPTURE_STATUS_NONE)
    }

    fn begin_capture(&self) -> Result<()> {
        hip!(self.hip, StreamBeginCapture(self.stream.0, sys::CAPTURE_MODE_RELAXED))
    }

    fn end_capture(&self) -> Result<Handle> {
        let (mut graph, mut executable) = (null_mut(), null_mut());
        hip!(self.hip, StreamEndCapture(self.stream.0, &mut graph))?;
        let made = hip!(self.hip, GraphInstantiateWithFlags(&mut executable, graph, 0));
        made.and(hip!(self.hip, GraphDestroy(graph))).map(|()| Handle(executable))
    }

    unsafe fn launch(&self, graph: Handle) -> Result<()> {
        hip!(self.hip, GraphLaunch(graph.0, self.stream.0))
    }

    unsafe fn destroy_graph(&self, graph: Handle) {
        drop(hip!(self.hip, GraphExecDestroy(graph.0)));
    }
}
