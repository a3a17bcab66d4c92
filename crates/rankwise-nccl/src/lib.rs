//! The NCCL backend of rankwise: CUDA, through cudarc, under the shared GPU implementation.
#![cfg(target_os = "linux")]

mod cuda;

use std::sync::Arc;

pub use cuda::Cuda;
pub use cudarc;
use cudarc::driver::CudaStream;
use rankwise_gpu::{Gpu, choose_device};

/// Says which NCCL and which devices there are, or why there are none.
pub fn probe() -> Result<String, String> {
    let (devices, library) = (Cuda::devices(), nccl_sys::load());
    let found = library
        .map(|library| format!("NCCL {} from {}", nccl_sys::version_text(library.version), library.path));
    match (devices, found) {
        (Ok(devices), Ok(found)) => Ok(format!("{found}, with {}", devices.join(", "))),
        (devices, found) => Err(devices.err().into_iter().chain(found.err()).collect::<Vec<_>>().join("\n")),
    }
}

/// The backend on `stream`, or else on a new stream of the device `chosen` or of the one for `local_rank`.
pub fn open(
    stream: Option<Arc<CudaStream>>,
    chosen: Option<usize>,
    local_rank: usize,
) -> Result<Gpu, String> {
    let (Ok(count), Ok(library)) = (Cuda::count(), nccl_sys::load()) else {
        return Err(probe().err().unwrap_or_default());
    };
    let cuda = stream.map_or_else(
        || Cuda::open(choose_device(chosen, local_rank, count)?),
        |stream| Ok(Cuda::on(stream)),
    )?;
    Ok(Gpu::new(library, cuda))
}
