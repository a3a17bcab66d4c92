//! Candle's tensors in rankwise's calls. [`elements`] lends a tensor as an input, and [`filled`] makes a tensor of
//! an output. Neither copies.
//!
//! A layer whose weight is split by rows:
//!
//! ```
//! use candle_core::{DType, Device, Error, Tensor};
//! use rankwise::{Backend, Comm, Init, ReduceOp};
//! use rankwise_candle::{elements, filled};
//!
//! fn forward(comm: &Comm, x: &Tensor, rows: &Tensor) -> candle_core::Result<Tensor> {
//!     let part = x.matmul(rows)?;
//!     filled(part.shape(), |sum| comm.all_reduce(&elements::<f32>(&part)?, sum, ReduceOp::Sum)).map_err(Error::wrap)
//! }
//!
//! let (comm, ones) = (Init::new().backend(Backend::Shm).connect()?, Tensor::ones((2, 2), DType::F32, &Device::Cpu)?);
//! assert_eq!(forward(&comm, &ones, &ones)?.to_vec2::<f32>()?, [[2.0; 2]; 2]);
//! # Ok::<(), rankwise::Failure>(())
//! ```
//!
//! - Ranks compare the element type and count, not the shape. To have that checked too, put it in a label.
//! - `all_gather` joins along dimension 0. To join columns, gather into `(ranks, rows, columns)` and permute.
//! - No gradient flows through a call, so a tensor with a history is refused. To train through one, make the call
//!   in a `CustomOp1` that has a `bwd`.
//! - A tensor is never written. For a non-blocking call, lend a reference to its `elements` in a `scope`, with a `Vec`
//!   for the output; `Tensor::from_vec` takes that without a copy.

use candle_core::{Shape, Storage, Tensor, WithDType};
use parking_lot::{MappedRwLockReadGuard, RwLockReadGuard};
use rankwise::extend::{Device, Loan};
use rankwise::{Buffer, Error, Pod, Result};

/// A tensor's elements, as a buffer that a call reads. Candle's in-place operations wait until it is dropped.
#[derive(Debug)]
pub struct Elements<'a, T>(MappedRwLockReadGuard<'a, [T]>);

impl<T: Pod> Buffer for Elements<'_, T> {
    type Elem = T;

    fn lend<'a>(&'a self, device: Option<&'a dyn Device>) -> Loan<'a, T> {
        self.0.lend(device)
    }
}

/// The elements of `tensor`, where they are.
///
/// # Errors
/// Unless the tensor is contiguous, on the CPU and of type `T`, and if `backward` would go through it.
pub fn elements<T: WithDType + Pod>(tensor: &Tensor) -> Result<Elements<'_, T>> {
    if tensor.track_op() {
        return Err(Error::Invalid(
            "a tensor has a history, but no gradient would flow back through the call\n\
            hint: if none should, call detach()"
                .into(),
        ));
    }
    let (storage, layout) = tensor.storage_and_layout();
    let (start, end) = layout.contiguous_offsets().ok_or_else(|| {
        Error::Invalid(format!(
            "a tensor of shape {:?} is not contiguous\nhint: call contiguous() before the call",
            tensor.dims()
        ))
    })?;
    let elements = RwLockReadGuard::try_map(storage, |storage| match storage {
        Storage::Cpu(storage) => storage.as_slice().ok()?.get(start..end),
        _ => None,
    });
    elements.map(Elements).map_err(|_| match tensor.device().is_cpu() {
        true => Error::Invalid(format!(
            "a tensor holds {}, not {}\nhint: name its type in elements::<T>",
            tensor.dtype().as_str(),
            T::DTYPE.as_str()
        )),
        false => Error::Unsupported(
            "a tensor is not on the CPU\nhint: a CUDA tensor's CudaSlice is a buffer".into(),
        ),
    })
}

/// A new tensor on the CPU, whose elements `call` writes.
///
/// # Errors
/// If `call` fails.
pub fn filled<T: WithDType>(
    shape: impl Into<Shape>,
    call: impl FnOnce(&mut [T]) -> Result<()>,
) -> Result<Tensor> {
    let shape = shape.into();
    let mut values = vec![T::from_f64(0.0); shape.elem_count()];
    call(&mut values)?;
    Tensor::from_vec(values, shape, &candle_core::Device::Cpu)
        .map_err(|error| Error::Backend(error.to_string()))
}
