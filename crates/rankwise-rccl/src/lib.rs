//! The RCCL backend of rankwise: a thin layer over HIP, under the shared GPU implementation. It has never
//! run on an AMD GPU.
#![cfg(target_os = "linux")]

mod hip;

use hip::{HipStream, device_count};
pub use rankwise_gpu::Handle;
use rankwise_gpu::{Gpu, choose_device};

/// Says which RCCL and how many devices there are, or why there are none.
pub fn probe() -> Result<String, String> {
    match rccl_sys::load() {
        Ok((library, hip)) => Ok(format!(
            "RCCL {} from {}, with {} devices",
            nccl_sys::version_text(library.version),
            library.path,
            device_count(hip)?
        )),
        Err(missing) => Err(rccl_sys::load_hip()
            .and_then(|hip| device_count(&hip))
            .err()
            .map_or(missing.clone(), |why| format!("{why}\n{missing}"))),
    }
}

/// The backend on the device `chosen` or on the one for `local_rank`, and on `stream` or else a new one.
///
/// # Safety
/// `stream` is a stream of that device, and outlives the backend and its buffers.
#[allow(unsafe_code)]
pub unsafe fn open(stream: Option<Handle>, chosen: Option<usize>, local_rank: usize) -> Result<Gpu, String> {
    let (library, hip) = rccl_sys::load().map_err(|missing| probe().err().unwrap_or(missing))?;
    let ordinal = choose_device(chosen, local_rank, device_count(hip)?)?;
    // SAFETY: by the caller's promise.
    Ok(Gpu::new(
        library,
        unsafe { HipStream::open(hip, ordinal, stream) }.map_err(|error| error.to_string())?,
    ))
}
