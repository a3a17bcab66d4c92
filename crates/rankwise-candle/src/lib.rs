//! Candle's tensors in rankwise's calls. [`elements`] lends a tensor as an input, and [`filled`] makes a tensor of
//! an output. Neither copies.
//!
//! ```
//! use candle_core::{Device, Tensor};
//! use rankwise::{Backend, Failure, Init, ReduceOp};
//! use rankwise_candle::{elements, filled};
//!
//! let (comm, part) = (Init::new().backend(Backend::Shm).connect()?, Tensor::new(&[1f32, 2.0], &Device::Cpu)?);
//! let sum = filled(part.shape(), |sum| comm.all_reduce(&elements::<f32>(&part)?, sum, ReduceOp::Sum))?;
//! assert_eq!(sum.to_vec1::<f32>()?, [1.0, 2.0]);
//! # Ok::<(), Failure>(())
//! ```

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
/// Unless the tensor is contiguous, on the CPU, and of type `T`.
pub fn elements<T: WithDType + Pod>(tensor: &Tensor) -> Result<Elements<'_, T>> {
    let (storage, layout) = tensor.storage_and_layout();
    let (start, end) = layout.contiguous_offsets().ok_or_else(|| {
        Error::Invalid(format!(
            "a tensor of shape {:?} is not contiguous\nhint: call contiguous()",
            tensor.dims()
        ))
    })?;
    let elements = RwLockReadGuard::try_map(storage, |storage| match storage {
        Storage::Cpu(storage) => storage.as_slice().ok()?.get(start..end),
        _ => None,
    });
    elements.map(Elements).map_err(|_| match tensor.device().is_cpu() {
        true => {
            Error::Invalid(format!("a tensor holds {}, not {}", tensor.dtype().as_str(), T::DTYPE.as_str()))
        }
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
