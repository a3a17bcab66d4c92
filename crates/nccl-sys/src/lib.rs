//! NCCL's C API, loaded at run time, so that it builds with no SDK. RCCL has the same API: see `rccl-sys`.
//!
//! The oldest version supported is 2.14, the first with a configuration. Names are the header's, less their
//! `nccl` prefix. Codes are integers, since the lists grow.
#![allow(unsafe_code, non_snake_case)]

mod search;

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

pub use libloading;
pub use search::Search;

/// The oldest version that is supported, as `GetVersion` gives it.
pub const OLDEST: c_int = 21400;

/// `ncclComm_t`.
pub type Comm = *mut c_void;
/// `cudaStream_t` or `hipStream_t`.
pub type Stream = *mut c_void;
/// `ncclResult_t`.
pub type Status = c_int;

/// Declares constants, and `CONSTANTS` with the name of each in its header.
#[macro_export]
macro_rules! constants {
    ($($name:ident = $value:literal for $theirs:literal,)*) => {
        $(#[doc = concat!("`", $theirs, "`.")] pub const $name: ::std::ffi::c_int = $value;)*
        /// Each constant's name in the header, and its value here.
        pub const CONSTANTS: &[(&str, ::std::ffi::c_int)] = &[$(($theirs, $name)),*];
    };
}

constants! {
    SUCCESS = 0 for "ncclSuccess",
    INVALID_ARGUMENT = 4 for "ncclInvalidArgument",
    INVALID_USAGE = 5 for "ncclInvalidUsage",
    IN_PROGRESS = 7 for "ncclInProgress",
    INT8 = 0 for "ncclInt8",
    UINT8 = 1 for "ncclUint8",
    INT32 = 2 for "ncclInt32",
    UINT32 = 3 for "ncclUint32",
    INT64 = 4 for "ncclInt64",
    UINT64 = 5 for "ncclUint64",
    FLOAT16 = 6 for "ncclFloat16",
    FLOAT32 = 7 for "ncclFloat32",
    FLOAT64 = 8 for "ncclFloat64",
    BFLOAT16 = 9 for "ncclBfloat16",
    SUM = 0 for "ncclSum",
    PROD = 1 for "ncclProd",
    MAX = 2 for "ncclMax",
    MIN = 3 for "ncclMin",
    AVG = 4 for "ncclAvg",
    SCALAR_HOST_IMMEDIATE = 1 for "ncclScalarHostImmediate",
}

/// `NCCL_SPLIT_NOCOLOR`.
pub const NO_COLOR: c_int = -1;

/// `ncclUniqueId`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct UniqueId(pub [u8; 128]);

/// `ncclConfig_t` as of 2.18, with a later field in its padding. The library copies as much as both sides know, so it serves all versions.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs, reason = "the fields are the header's")]
pub struct Config {
    pub size: usize,
    pub magic: c_uint,
    pub version: c_uint,
    pub blocking: c_int,
    pub cgaClusterSize: c_int,
    pub minCTAs: c_int,
    pub maxCTAs: c_int,
    pub netName: *const c_char,
    pub splitShare: c_int,
    pub trafficClass: c_int,
}

impl Config {
    /// The library's defaults, but for the mode. From 2.17, `NCCL_COMM_BLOCKING` overrides that.
    pub fn new(blocking: bool) -> Config {
        const UNSET: c_int = c_int::MIN;
        let (size, blocking, netName) = (size_of::<Config>(), blocking.into(), std::ptr::null());
        Config {
            size,
            magic: 0xcafe_beef,
            version: 21800,
            blocking,
            cgaClusterSize: UNSET,
            minCTAs: UNSET,
            maxCTAs: UNSET,
            netName,
            splitShare: UNSET,
            trafficClass: UNSET,
        }
    }
}

/// Declares a table of C functions that are looked up by name, some of which may be absent.
#[macro_export]
macro_rules! functions {
    ($(#[$doc:meta])* $table:ident, $prefix:literal;
     $(fn $name:ident($($arg:ty),*) -> $out:ty;)* optional: $(fn $maybe:ident($($maybe_arg:ty),*) -> $maybe_out:ty;)*) => {
        $(#[$doc])*
        pub struct $table {
            $(#[doc = concat!("`", $prefix, stringify!($name), "`.")] pub $name: unsafe extern "C" fn($($arg),*) -> $out,)*
            $(#[doc = concat!("`", $prefix, stringify!($maybe), "`, if the library has it.")]
            pub $maybe: Option<unsafe extern "C" fn($($maybe_arg),*) -> $maybe_out>,)*
        }

        impl $table {
            /// Each function's name, whether it is required, its result and its parameters.
            pub const SIGNATURES: &[(&str, bool, &str, &[&str])] = &[
                $((concat!($prefix, stringify!($name)), true, stringify!($out), &[$(stringify!($arg)),*]),)*
                $((concat!($prefix, stringify!($maybe)), false, stringify!($maybe_out), &[$(stringify!($maybe_arg)),*]),)*
            ];

            /// Looks all functions up in `library`, or in those that it needs.
            ///
            /// # Safety
            /// Symbols of these names have these types.
            pub unsafe fn find(library: &'static $crate::libloading::Library) -> Result<$table, String> {
                // SAFETY: by the caller's promise, and the library is never unloaded.
                unsafe {
                    Ok($table {
                        $($name: *library.get(concat!($prefix, stringify!($name)).as_bytes()).map_err(|error| error.to_string())?,)*
                        $($maybe: library.get(concat!($prefix, stringify!($maybe)).as_bytes()).ok().map(|symbol| *symbol),)*
                    })
                }
            }
        }
    };
}

functions! {
    /// The functions of NCCL or RCCL.
    Functions, "nccl";
    fn GetUniqueId(*mut UniqueId) -> Status;
    fn GetErrorString(Status) -> *const c_char;
    fn GetLastError(Comm) -> *const c_char;
    fn CommInitRankConfig(*mut Comm, c_int, UniqueId, c_int, *mut Config) -> Status;
    fn CommGetAsyncError(Comm, *mut Status) -> Status;
    fn CommFinalize(Comm) -> Status;
    fn CommDestroy(Comm) -> Status;
    fn CommAbort(Comm) -> Status;
    fn GroupStart() -> Status;
    fn GroupEnd() -> Status;
    fn RedOpCreatePreMulSum(*mut c_int, *mut c_void, c_int, c_int, Comm) -> Status;
    fn AllReduce(*const c_void, *mut c_void, usize, c_int, c_int, Comm, Stream) -> Status;
    fn Reduce(*const c_void, *mut c_void, usize, c_int, c_int, c_int, Comm, Stream) -> Status;
    fn ReduceScatter(*const c_void, *mut c_void, usize, c_int, c_int, Comm, Stream) -> Status;
    fn Broadcast(*const c_void, *mut c_void, usize, c_int, c_int, Comm, Stream) -> Status;
    fn AllGather(*const c_void, *mut c_void, usize, c_int, Comm, Stream) -> Status;
    fn Send(*const c_void, usize, c_int, c_int, Comm, Stream) -> Status;
    fn Recv(*mut c_void, usize, c_int, c_int, Comm, Stream) -> Status;
    optional:
    fn CommSplit(Comm, c_int, c_int, *mut Comm, *mut Config) -> Status;
    fn AlltoAll(*const c_void, *mut c_void, usize, c_int, Comm, Stream) -> Status;
    fn Gather(*const c_void, *mut c_void, usize, c_int, c_int, Comm, Stream) -> Status;
    fn Scatter(*const c_void, *mut c_void, usize, c_int, c_int, Comm, Stream) -> Status;
}

/// A loaded NCCL or RCCL. It stays loaded, since it has threads of its own.
pub struct Library {
    /// "NCCL" or "RCCL".
    pub name: &'static str,
    /// What it was loaded as.
    pub path: String,
    /// Its version, such as 22809 for 2.28.9.
    pub version: c_int,
    /// Its functions.
    pub functions: Functions,
    /// The handle, through which the libraries that it needs are found too.
    pub handle: &'static libloading::Library,
}

/// A version code as people write it.
pub fn version_text(version: c_int) -> String {
    let major = if version < 10000 { 1000 } else { 10000 };
    format!("{}.{}.{}", version / major, version % major / 100, version % 100)
}

/// A C string that a library has returned.
///
/// # Safety
/// `text` is null or ends in a zero.
pub unsafe fn text(text: *const c_char) -> String {
    if text.is_null() {
        String::new()
    } else {
        // SAFETY: by the caller's promise.
        unsafe { CStr::from_ptr(text) }.to_string_lossy().trim().into()
    }
}

impl Library {
    /// Loads the first library of `search` whose version is at least `oldest`.
    ///
    /// # Errors
    /// With all that was tried, and why each would not do.
    pub fn find(search: &Search, oldest: c_int) -> Result<Library, String> {
        search.first(|handle, path| {
            let mut version = 0;
            // SAFETY: the file was named as this library, whose functions have these types.
            let functions = unsafe {
                handle
                    .get::<unsafe extern "C" fn(*mut c_int) -> Status>(b"ncclGetVersion")
                    .map_err(|error| error.to_string())?(&mut version);
                if version < oldest {
                    return Err(format!(
                        "{path} has version {}, and the oldest supported is {}",
                        version_text(version),
                        version_text(oldest)
                    ));
                }
                Functions::find(handle)?
            };
            Ok(Library { name: search.name, path: path.into(), version, functions, handle })
        })
    }

    /// What `status` means, with the library's last message.
    pub fn describe(&self, status: Status) -> String {
        // SAFETY: both give C strings, and the second ignores its argument.
        let (meaning, last) = unsafe {
            (
                text((self.functions.GetErrorString)(status)),
                text((self.functions.GetLastError)(std::ptr::null_mut())),
            )
        };
        format!("{}: {meaning}{}{last}", self.name, if last.is_empty() { "" } else { ": " })
    }
}

/// NCCL, from `RANKWISE_NCCL_LIBRARY` if that is set, or else from the usual places.
pub fn load() -> Result<&'static Library, String> {
    static LOADED: OnceLock<Result<Library, String>> = OnceLock::new();
    let search = Search {
        name: "NCCL",
        variable: "RANKWISE_NCCL_LIBRARY",
        files: &["libnccl.so.2", "libnccl.so"],
        roots: (&["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"], "/usr/local/cuda"),
        in_wheels: &["nvidia/nccl/lib"],
    };
    LOADED.get_or_init(|| Library::find(&search, OLDEST)).as_ref().map_err(String::clone)
}
