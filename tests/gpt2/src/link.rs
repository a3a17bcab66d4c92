//! Candle's tensors in rankwise's calls. A tensor lends its slice, and a result becomes a tensor: neither is copied.

use std::cell::Cell;
use std::time::{Duration, Instant};

use candle_core::{Device, Shape, Storage, Tensor};
use rankwise::{Comm, Failure, ReduceOp};

pub struct Link {
    pub comm: Comm,
    /// The time spent in calls, with the waits for other ranks.
    pub spent: Cell<Duration>,
}

fn lend<R>(tensor: &Tensor, call: impl FnOnce(&[f32]) -> rankwise::Result<R>) -> Result<R, Failure> {
    let (storage, layout) = tensor.storage_and_layout();
    let (Storage::Cpu(storage), Some((start, end))) = (&*storage, layout.contiguous_offsets()) else {
        return Err("the tensor must be contiguous, and on the CPU".into());
    };
    Ok(call(&storage.as_slice()?[start..end])?)
}

impl Link {
    pub fn new(comm: Comm) -> Self {
        Self { comm, spent: Cell::default() }
    }

    fn timed<R>(&self, call: impl FnOnce() -> R) -> R {
        let (start, result) = (Instant::now(), call());
        self.spent.set(self.spent.get() + start.elapsed());
        result
    }

    /// The tensor that `call` fills.
    fn fill<E: Into<Failure>>(
        &self,
        shape: impl Into<Shape>,
        call: impl FnOnce(&mut [f32]) -> Result<(), E>,
    ) -> Result<Tensor, Failure> {
        let shape = shape.into();
        let mut values = vec![0.0; shape.elem_count()];
        self.timed(|| call(&mut values)).map_err(Into::into)?;
        Ok(Tensor::from_vec(values, shape, &Device::Cpu)?)
    }

    pub fn sum(&self, part: &Tensor) -> Result<Tensor, Failure> {
        self.fill(part.shape(), |sum| lend(part, |part| self.comm.all_reduce(part, sum, ReduceOp::Sum)))
    }

    /// The ranks' vectors, end to end.
    pub fn join(&self, part: &Tensor, lengths: &[usize]) -> Result<Tensor, Failure> {
        let length: usize = lengths.iter().sum();
        self.fill(length, |all| lend(part, |part| self.comm.all_gather_v(part, all, lengths)))
    }

    pub fn send(&self, tensor: &Tensor, peer: usize) -> Result<(), Failure> {
        self.timed(|| lend(tensor, |values| self.comm.send(values, peer)))
    }

    pub fn recv(&self, shape: impl Into<Shape>, peer: usize) -> Result<Tensor, Failure> {
        self.fill(shape, |values| self.comm.recv(values, peer))
    }
}
