//! Buffers in each kind of memory, behind one type.

use rankwise_core::{Buffer, BufferMut, Comm, Device, DeviceBuffer, HostBuffer, Loan, LoanMut, Pod, Result};

/// A kind of memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    Vec,
    Alloc,
    Device,
}

/// A communicator, and the kind of memory that a case uses on it.
#[derive(Clone, Copy)]
pub(crate) struct On<'a> {
    pub(crate) comm: &'a Comm,
    pub(crate) kind: Kind,
}

pub(crate) fn memories(comm: &Comm) -> impl Iterator<Item = On<'_>> {
    let kinds = [Kind::Vec, Kind::Alloc].into_iter().chain(comm.device().map(|_| Kind::Device));
    kinds.map(move |kind| On { comm, kind })
}

pub(crate) enum Buf<T> {
    Vec(Vec<T>),
    /// The elements start at the second, so that the buffer is a slice and not aligned to a cache line.
    Alloc(HostBuffer<T>),
    Device(DeviceBuffer<T>),
}

impl On<'_> {
    pub(crate) fn put<T: Pod>(&self, data: &[T]) -> Result<Buf<T>> {
        Ok(match self.kind {
            Kind::Vec => Buf::Vec(data.to_vec()),
            Kind::Alloc => {
                let mut buffer = self.comm.alloc(data.len() + 1)?;
                buffer[1..].copy_from_slice(data);
                Buf::Alloc(buffer)
            }
            Kind::Device => Buf::Device(self.comm.to_device(data)?),
        })
    }

    /// `len` elements that no call would write.
    pub(crate) fn blank<T: Pod>(&self, len: usize) -> Result<Buf<T>> {
        self.put(&blank(len))
    }

    pub(crate) fn get<T: Pod>(&self, buffer: &Buf<T>) -> Result<Vec<T>> {
        match buffer {
            Buf::Vec(data) => Ok(data.clone()),
            Buf::Alloc(data) => Ok(data[1..].to_vec()),
            Buf::Device(data) => self.comm.synchronize().and_then(|()| data.to_vec()),
        }
    }

    /// Names a call for a failure's text.
    pub(crate) fn name<T>(&self, call: &str, count: usize) -> String {
        format!("{call} of {}[{count}] in {:?} memory", std::any::type_name::<T>(), self.kind)
    }
}

pub(crate) fn blank<T: Pod>(len: usize) -> Vec<T> {
    let mut data = bytemuck::zeroed_vec(len);
    bytemuck::cast_slice_mut::<T, u8>(&mut data).fill(0x5a);
    data
}

impl<T: Pod> Buffer for Buf<T> {
    type Elem = T;

    fn lend<'a>(&'a self, device: Option<&'a dyn Device>) -> Loan<'a, T> {
        match self {
            Buf::Vec(data) => data.lend(device),
            Buf::Alloc(data) => data[1..].lend(device),
            Buf::Device(data) => data.lend(device),
        }
    }
}

impl<T: Pod> BufferMut for Buf<T> {
    fn lend_mut<'a>(&'a mut self, device: Option<&'a dyn Device>) -> LoanMut<'a, T> {
        match self {
            Buf::Vec(data) => data.lend_mut(device),
            Buf::Alloc(data) => data[1..].lend_mut(device),
            Buf::Device(data) => data.lend_mut(device),
        }
    }
}
