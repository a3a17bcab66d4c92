//! The CUDA driver and the HIP runtime, which differ mostly in their names.

use std::ffi::c_char;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use crate::device::{CURRENT, DEVICES, Stream, Work, allocate, free, length, owner};
use crate::export;

/// What its last record will set.
type Event = Mutex<Option<Arc<OnceLock<()>>>>;

#[repr(C)]
struct IpcHandle([usize; 8]);

fn boxed<T>(value: T) -> *mut T {
    Box::into_raw(Box::new(value))
}

fn copy(to: usize, from: usize, bytes: usize, stream: &Stream) {
    let on_host = [to, from].map(|address| owner(address, bytes).is_none());
    assert!(on_host != [true; 2], "a copy has no device memory on either side");
    stream.push(move || {
        assert_eq!(
            [to, from].map(|address| owner(address, bytes).is_none()),
            on_host,
            "a copy's memory was freed under it"
        );
        // SAFETY: device memory was checked, and the caller vouches for host memory.
        unsafe { std::ptr::copy_nonoverlapping(from as *const u8, to as *mut u8, bytes) }
    });
}

export! {
    fn cuInit | hipGetLastError | cuDevicePrimaryCtxRelease_v2 | cuCtxSynchronize | cuThreadExchangeStreamCaptureMode | hipThreadExchangeStreamCaptureMode() {}
    fn cuDeviceGetCount | hipGetDeviceCount(count: &mut i32) { *count = DEVICES }
    fn hipRuntimeGetVersion(version: &mut i32) { *version = 60_200_000 }
    fn cuDeviceGet(device: &mut i32, ordinal: i32) { *device = ordinal }
    fn cuDeviceGetAttribute(value: &mut i32) { *value = 1 }
    fn cuDeviceGetName | cuDeviceGetPCIBusId | hipDeviceGetPCIBusId(text: &mut [u8; 11], _room: i32, device: i32) {
        text.copy_from_slice(format!("stand-in {device}\0").as_bytes())
    }
    fn hipGetErrorString() -> *const c_char { c"an error of the stand-in".as_ptr() }

    fn cuDevicePrimaryCtxRetain(context: &mut usize, device: i32) { *context = device as usize + 1 }
    fn cuCtxGetCurrent(context: &mut usize) { *context = CURRENT.get().map_or(0, |device| device as usize + 1) }
    fn cuCtxSetCurrent(context: usize) { CURRENT.set(context.checked_sub(1).map(|device| device as i32)) }
    fn hipSetDevice(device: i32) { CURRENT.set(Some(device)) }

    fn cuStreamCreate | hipStreamCreateWithFlags(stream: &mut *mut Stream) { *stream = boxed(Stream::new()) }
    fn cuStreamDestroy_v2 | hipStreamDestroy(stream: *mut Stream) { drop(Box::from_raw(stream)) }
    fn cuStreamSynchronize | hipStreamSynchronize(stream: &Stream) { stream.synchronize() }

    fn cuEventCreate | hipEventCreateWithFlags(event: &mut *mut Event) { *event = boxed(Event::default()) }
    fn cuEventDestroy_v2 | hipEventDestroy(event: *mut Event) { drop(Box::from_raw(event)) }
    fn cuEventRecord | hipEventRecord(event: &Event, stream: &Stream) {
        let happened = event.lock().insert(Arc::default()).clone();
        stream.push(move || _ = happened.set(()))
    }
    fn cuEventQuery | hipEventQuery(event: &Event) -> i32 {
        if event.lock().as_ref().is_none_or(|happened| happened.get().is_some()) { 0 } else { 600 }
    }
    fn cuStreamWaitEvent | hipStreamWaitEvent(stream: &Stream, event: &Event) {
        let recorded = event.lock().clone();
        stream.push(move || recorded.iter().for_each(|happened| *happened.wait()))
    }

    fn cuMemAllocAsync | hipMallocAsync(address: &mut usize, bytes: usize) { *address = allocate(bytes) }
    fn cuMemAlloc_v2 | cuMemAllocManaged | cuMemHostAlloc | hipMalloc | hipMallocManaged | hipHostMalloc(address: &mut usize, bytes: usize) { *address = allocate(bytes) }
    fn cuMemFree_v2 | cuMemFreeHost | hipFree | hipHostFree(address: usize) { free(address) }
    fn cuIpcGetMemHandle | hipIpcGetMemHandle(handle: &mut [usize; 8], address: usize) { *handle = [address; 8] }
    // Only the even devices give peer access, so that both ways are tested.
    fn cuIpcOpenMemHandle_v2 | hipIpcOpenMemHandle(address: &mut usize, handle: IpcHandle) -> i32 {
        *address = handle.0[0];
        if owner(*address, 1).is_some_and(|device| device % 2 == 0) { 0 } else { 217 }
    }
    fn cuMemGetAddressRange_v2 | hipMemGetAddressRange(_start: usize, bytes: &mut usize, address: usize) { *bytes = length(address) }
    fn cuIpcCloseMemHandle | hipIpcCloseMemHandle() {}
    fn cuGetErrorName | cuGetErrorString(_status: i32, text: &mut *const c_char) { *text = c"an error of the stand-in".as_ptr() }
    fn cuMemFreeAsync | hipFreeAsync(address: usize, stream: &Stream) { stream.push(move || free(address)) }
    fn cuMemcpyAsync(to: usize, from: usize, bytes: usize, stream: &Stream) { copy(to, from, bytes, stream) }
    fn hipMemcpyAsync(to: usize, from: usize, bytes: usize, _kind: i32, stream: &Stream) { copy(to, from, bytes, stream) }
    fn cuMemsetD8Async | hipMemsetAsync(address: usize, value: u8, bytes: usize, stream: &Stream) {
        assert_eq!(owner(address, bytes), Some(stream.device), "memory was set that is not the device's");
        stream.push(move || (address as *mut u8).write_bytes(value, bytes))
    }

    fn cuStreamIsCapturing | hipStreamIsCapturing(stream: &Stream, status: &mut i32) { *status = stream.captured.lock().is_some().into() }
    fn cuStreamBeginCapture_v2 | hipStreamBeginCapture(stream: &Stream) { *stream.captured.lock() = Some(Vec::new()) }
    fn cuStreamEndCapture | hipStreamEndCapture(stream: &Stream, graph: &mut *mut Vec<Work>) {
        *graph = boxed(stream.captured.lock().take().expect("no capture was begun"))
    }
    fn cuGraphInstantiateWithFlags | hipGraphInstantiateWithFlags(executable: &mut *mut Vec<Work>, graph: *mut Vec<Work>) { *executable = boxed((*graph).clone()) }
    fn cuGraphDestroy | cuGraphExecDestroy | hipGraphDestroy | hipGraphExecDestroy(graph: *mut Vec<Work>) { drop(Box::from_raw(graph)) }
    fn cuGraphLaunch | hipGraphLaunch(graph: *mut Vec<Work>, stream: &Stream) {
        (*graph).iter().cloned().for_each(|work| stream.push(move || work()))
    }
}
