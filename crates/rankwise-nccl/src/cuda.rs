//! CUDA as a runtime.
#![allow(unsafe_code)]

use std::any::Any;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUevent_flags, CUresult, CUstreamCaptureMode, CUstreamCaptureStatus};
use cudarc::driver::{CudaContext, CudaStream, DriverError, result};
use rankwise_core::{DeviceApi, DeviceId, Error, Result, Span};
use rankwise_gpu::{Handle, Runtime};

/// A CUDA device and a stream on it.
pub struct Cuda(Arc<CudaStream>);

fn failed(error: DriverError) -> Error {
    Error::Backend(format!("CUDA: {error}"))
}

fn check(status: CUresult) -> Result<()> {
    status.result().map_err(failed)
}

impl Cuda {
    /// The number of devices, which is not 0.
    pub fn count() -> Result<usize, String> {
        // cudarc panics where there is no driver.
        // SAFETY: a file of this name is the driver, whose start-up code is sound.
        let driver = unsafe { nccl_sys::libloading::Library::new("libcuda.so.1") };
        std::mem::forget(driver.map_err(|error| format!("there is no NVIDIA driver: {error}"))?);
        let count =
            CudaContext::device_count().map_err(|error| format!("there is no NVIDIA GPU: {error}"))?;
        usize::try_from(count).ok().filter(|&count| count > 0).ok_or_else(|| "there is no NVIDIA GPU".into())
    }

    /// The names of the devices.
    pub fn devices() -> Result<Vec<String>, String> {
        let name = |ordinal| {
            result::device::get(ordinal)
                .and_then(result::device::get_name)
                .map_err(|error| failed(error).to_string())
        };
        (0..Cuda::count()? as i32).map(name).collect()
    }

    /// A new stream on the device `ordinal`.
    pub fn open(ordinal: usize) -> Result<Cuda, String> {
        CudaContext::new(ordinal)
            .and_then(|context| context.new_stream())
            .map(Cuda)
            .map_err(|error| format!("CUDA device {ordinal}: {error}"))
    }

    /// The device of `stream`.
    pub fn on(stream: Arc<CudaStream>) -> Cuda {
        Cuda(stream)
    }
}

// SAFETY: each method is the driver's call of that meaning, on this stream.
unsafe impl Runtime for Cuda {
    fn id(&self) -> DeviceId {
        DeviceId { api: DeviceApi::Cuda, ordinal: self.0.context().ordinal() as u32 }
    }

    fn bus_id(&self) -> Result<String> {
        let mut id = [0; 32];
        // SAFETY: the driver writes a C string of at most that length.
        unsafe {
            check(sys::cuDeviceGetPCIBusId(id.as_mut_ptr(), 31, self.0.context().cu_device()))
                .map(|()| nccl_sys::text(id.as_ptr()))
        }
    }

    fn stream(&self) -> Handle {
        Handle(self.0.cu_stream().cast())
    }

    fn native_stream(&self) -> Option<&dyn Any> {
        Some(&self.0)
    }

    fn bind(&self) -> Result<()> {
        self.0.context().bind_to_thread().map_err(failed)
    }

    fn synchronize(&self) -> Result<()> {
        self.0.synchronize().map_err(failed)
    }

    fn alloc(&self, bytes: usize) -> Result<*mut u8> {
        // SAFETY: the stream is alive.
        unsafe { result::malloc_async(self.0.cu_stream(), bytes) }
            .map(|address| address as *mut u8)
            .map_err(failed)
    }

    unsafe fn free(&self, ptr: *mut u8) -> Result<()> {
        // SAFETY: by the caller's promise.
        unsafe { result::free_async(ptr as u64, self.0.cu_stream()) }.map_err(failed)
    }

    unsafe fn zero(&self, span: Span) -> Result<()> {
        // SAFETY: by the caller's promise.
        check(unsafe { sys::cuMemsetD8Async(span.ptr as u64, 0, span.len, self.0.cu_stream()) })
    }

    unsafe fn copy(&self, from: Span, to: Span) -> Result<()> {
        // SAFETY: by the caller's promise; the driver tells the kinds of memory by their addresses.
        check(unsafe { sys::cuMemcpyAsync(to.ptr as u64, from.ptr as u64, from.len, self.0.cu_stream()) })
    }

    fn alloc_exportable(&self, bytes: usize) -> Result<(*mut u8, [u64; 8])> {
        let mut handle = [0u64; 8];
        // SAFETY: a handle has 64 bytes.
        unsafe {
            let address = result::malloc_sync(bytes).map_err(failed)?;
            check(sys::cuIpcGetMemHandle(handle.as_mut_ptr().cast(), address))
                .inspect_err(|_| self.free_exportable(address as *mut u8))
                .map(|()| (address as *mut u8, handle))
        }
    }

    unsafe fn free_exportable(&self, ptr: *mut u8) {
        // SAFETY: by the caller's promise.
        unsafe { sys::cuMemFree_v2(ptr as u64) };
    }

    fn open(&self, handle: [u64; 8]) -> Result<(*mut u8, usize)> {
        let (mut address, mut len, lazy) =
            (0, 0, sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32);
        // SAFETY: a handle is 64 bytes of any value, which the driver checks.
        unsafe {
            check(sys::cuIpcOpenMemHandle_v2(
                &mut address,
                std::mem::transmute::<[u64; 8], sys::CUipcMemHandle>(handle),
                lazy,
            ))?;
            check(sys::cuMemGetAddressRange_v2(&mut 0, &mut len, address)).map(|()| (address as *mut u8, len))
        }
    }

    unsafe fn close(&self, ptr: *mut u8) {
        // SAFETY: by the caller's promise.
        unsafe { sys::cuIpcCloseMemHandle(ptr as u64) };
    }

    fn alloc_mapped(&self, bytes: usize, managed: bool) -> Result<*mut u8> {
        // SAFETY: allocating touches nothing.
        unsafe {
            match managed {
                true => result::malloc_managed(bytes, sys::CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL)
                    .map(|address| address as *mut u8),
                false => result::malloc_host(bytes, sys::CU_MEMHOSTALLOC_PORTABLE).map(|ptr| ptr.cast()),
            }
        }
        .map_err(failed)
    }

    unsafe fn free_pinned(&self, ptr: *mut u8) {
        // SAFETY: by the caller's promise.
        unsafe { sys::cuMemFreeHost(ptr.cast()) };
    }

    fn new_event(&self) -> Result<Handle> {
        result::event::create(CUevent_flags::CU_EVENT_DISABLE_TIMING)
            .map(|event| Handle(event.cast()))
            .map_err(failed)
    }

    unsafe fn record(&self, event: Handle, stream: Handle) -> Result<()> {
        // SAFETY: by the caller's promise.
        check(unsafe { sys::cuEventRecord(event.0.cast(), stream.0.cast()) })
    }

    unsafe fn wait(&self, event: Handle) -> Result<()> {
        // SAFETY: by the caller's promise.
        check(unsafe { sys::cuStreamWaitEvent(self.0.cu_stream(), event.0.cast(), 0) })
    }

    unsafe fn has_happened(&self, event: Handle) -> Result<bool> {
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: by the caller's promise, and the thread gets its mode back.
        let status = unsafe {
            check(sys::cuThreadExchangeStreamCaptureMode(&mut mode))?;
            let status = sys::cuEventQuery(event.0.cast());
            check(sys::cuThreadExchangeStreamCaptureMode(&mut mode)).map(|()| status)?
        };
        if status == CUresult::CUDA_ERROR_NOT_READY { Ok(false) } else { check(status).map(|()| true) }
    }

    unsafe fn destroy_event(&self, event: Handle) {
        // SAFETY: by the caller's promise.
        unsafe { sys::cuEventDestroy_v2(event.0.cast()) };
    }

    fn is_capturing(&self) -> Result<bool> {
        // SAFETY: the stream is alive.
        let status = unsafe { result::stream::is_capturing(self.0.cu_stream()) };
        status.map(|status| status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE).map_err(failed)
    }

    fn begin_capture(&self) -> Result<()> {
        self.0.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED).map_err(failed)
    }

    fn end_capture(&self) -> Result<Handle> {
        let (mut graph, mut executable) = (std::ptr::null_mut(), std::ptr::null_mut());
        // SAFETY: the stream is alive, and an executable graph does not need the one that it was made of.
        unsafe {
            check(sys::cuStreamEndCapture(self.0.cu_stream(), &mut graph))?;
            let made = check(sys::cuGraphInstantiateWithFlags(&mut executable, graph, 0));
            sys::cuGraphDestroy(graph);
            made.map(|()| Handle(executable.cast()))
        }
    }

    unsafe fn launch(&self, graph: Handle) -> Result<()> {
        // SAFETY: by the caller's promise.
        check(unsafe { sys::cuGraphLaunch(graph.0.cast(), self.0.cu_stream()) })
    }

    unsafe fn destroy_graph(&self, graph: Handle) {
        // SAFETY: by the caller's promise.
        unsafe { sys::cuGraphExecDestroy(graph.0.cast()) };
    }
}
