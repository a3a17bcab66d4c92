//! RCCL and the HIP runtime, loaded at run time, so that it builds with no SDK.
//!
//! RCCL has NCCL's API, so its bindings are those of `nccl-sys`. HIP's names here are the header's, less their
//! `hip` prefix.
#![allow(unsafe_code, non_snake_case)]

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

use nccl_sys::{Library, Search, constants, functions};

/// `hipStream_t`, `hipEvent_t`, `hipGraph_t` or `hipGraphExec_t`.
pub type Handle = *mut c_void;
/// `hipError_t`.
pub type Status = c_int;

/// `hipIpcMemHandle_t`.
#[repr(C)]
pub struct IpcHandle(pub [u64; 8]);

constants! {
    SUCCESS = 0 for "hipSuccess",
    NO_DEVICE = 100 for "hipErrorNoDevice",
    NOT_READY = 600 for "hipErrorNotReady",
    STREAM_NON_BLOCKING = 1 for "hipStreamNonBlocking",
    EVENT_DISABLE_TIMING = 2 for "hipEventDisableTiming",
    MEMCPY_DEFAULT = 4 for "hipMemcpyDefault",
    MEM_ATTACH_GLOBAL = 1 for "hipMemAttachGlobal",
    HOST_MALLOC_PORTABLE = 1 for "hipHostMallocPortable",
    CAPTURE_STATUS_NONE = 0 for "hipStreamCaptureStatusNone",
    CAPTURE_MODE_RELAXED = 2 for "hipStreamCaptureModeRelaxed",
}

functions! {
    /// The functions of the HIP runtime.
    Hip, "hip";
    fn GetErrorString(Status) -> *const c_char;
    fn GetLastError() -> Status;
    fn RuntimeGetVersion(*mut c_int) -> Status;
    fn GetDeviceCount(*mut c_int) -> Status;
    fn SetDevice(c_int) -> Status;
    fn DeviceGetPCIBusId(*mut c_char, c_int, c_int) -> Status;
    fn StreamCreateWithFlags(*mut Handle, c_uint) -> Status;
    fn StreamDestroy(Handle) -> Status;
    fn StreamSynchronize(Handle) -> Status;
    fn StreamWaitEvent(Handle, Handle, c_uint) -> Status;
    fn StreamIsCapturing(Handle, *mut c_int) -> Status;
    fn StreamBeginCapture(Handle, c_int) -> Status;
    fn StreamEndCapture(Handle, *mut Handle) -> Status;
    fn ThreadExchangeStreamCaptureMode(*mut c_int) -> Status;
    fn GraphInstantiateWithFlags(*mut Handle, Handle, u64) -> Status;
    fn GraphLaunch(Handle, Handle) -> Status;
    fn GraphDestroy(Handle) -> Status;
    fn GraphExecDestroy(Handle) -> Status;
    fn EventCreateWithFlags(*mut Handle, c_uint) -> Status;
    fn EventRecord(Handle, Handle) -> Status;
    fn EventQuery(Handle) -> Status;
    fn EventDestroy(Handle) -> Status;
    fn MallocAsync(*mut *mut c_void, usize, Handle) -> Status;
    fn FreeAsync(*mut c_void, Handle) -> Status;
    fn MemsetAsync(*mut c_void, c_int, usize, Handle) -> Status;
    fn MemcpyAsync(*mut c_void, *const c_void, usize, c_int, Handle) -> Status;
    fn Malloc(*mut *mut c_void, usize) -> Status;
    fn MallocManaged(*mut *mut c_void, usize, c_uint) -> Status;
    fn Free(*mut c_void) -> Status;
    fn HostMalloc(*mut *mut c_void, usize, c_uint) -> Status;
    fn HostFree(*mut c_void) -> Status;
    fn MemGetAddressRange(*mut *mut c_void, *mut usize, *mut c_void) -> Status;
    fn IpcGetMemHandle(*mut IpcHandle, *mut c_void) -> Status;
    fn IpcOpenMemHandle(*mut *mut c_void, IpcHandle, c_uint) -> Status;
    fn IpcCloseMemHandle(*mut c_void) -> Status;
    optional:
}

/// That of ROCm 6.2. Before it, HIP has no stream-ordered allocation by default, and a captured call's work is freed
/// or reused before the graph runs.
const OLDEST: c_int = 22000;
const IN_WHEELS: &[&str] = &["torch/lib", "_rocm_sdk_*/lib"];
const ROOTS: (&[&str], &str) = (&["ROCM_PATH", "CONDA_PREFIX"], "/opt/rocm");

/// RCCL, from `RANKWISE_RCCL_LIBRARY` if that is set or else from the usual places, and the copy of the HIP
/// runtime that it has loaded itself.
pub fn load() -> Result<(&'static Library, &'static Hip), String> {
    static LOADED: OnceLock<Result<(Library, Hip), String>> = OnceLock::new();
    let search = Search {
        name: "RCCL",
        variable: "RANKWISE_RCCL_LIBRARY",
        files: &["librccl.so.1", "librccl.so"],
        roots: ROOTS,
        in_wheels: IN_WHEELS,
    };
    let loaded = LOADED.get_or_init(|| {
        let mut library = Library::find(&search, OLDEST)?;
        // RCCL's own all-to-all, gather and scatter can hang, and hide that a call is still in progress. They
        // are groups of sends and receives, which the backend then makes itself.
        (library.functions.AlltoAll, library.functions.Gather, library.functions.Scatter) =
            (None, None, None);
        // SAFETY: these names are HIP's, with these types.
        unsafe { Hip::find(library.handle) }.map(|hip| (library, hip))
    });
    loaded.as_ref().map(|(library, hip)| (library, hip)).map_err(String::clone)
}

/// The HIP runtime alone, to say which devices there are where RCCL is missing.
pub fn load_hip() -> Result<Hip, String> {
    let files = &["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5"];
    let search =
        Search { name: "HIP", variable: "RANKWISE_HIP_LIBRARY", files, roots: ROOTS, in_wheels: IN_WHEELS };
    // SAFETY: these names are HIP's, with these types.
    search.first(|library, _| unsafe { Hip::find(library) })
}
