//! What a call can take as a buffer.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::Pod;

use crate::{Device, DeviceId, HostBuffer};

/// Where a buffer lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Memory {
    /// Ordinary memory of this process.
    Host,
    /// Memory of a device, which the host cannot read directly.
    Device(DeviceId),
}

/// A run of bytes, by address. It keeps nothing alive, so using `ptr` is `unsafe`.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    /// The first byte, in the address space of `memory`.
    pub ptr: *mut u8,
    /// The length in bytes.
    pub len: usize,
    /// Where the bytes live.
    pub memory: Memory,
}

// SAFETY: a span is only an address, and nothing safe reads through it.
unsafe impl Send for Span {}
// SAFETY: as above.
unsafe impl Sync for Span {}

impl Span {
    /// No bytes.
    pub const EMPTY: Span =
        Span { ptr: std::ptr::dangling_mut::<u64>().cast(), len: 0, memory: Memory::Host };

    /// The address of `data`, to be read only.
    #[inline]
    pub fn of<T: Pod>(data: &[T]) -> Span {
        Span { ptr: data.as_ptr().cast_mut().cast(), len: size_of_val(data), memory: Memory::Host }
    }

    /// The address of `data`, to be read or written.
    #[inline]
    pub fn of_mut<T: Pod>(data: &mut [T]) -> Span {
        Span { ptr: data.as_mut_ptr().cast(), len: size_of_val(data), memory: Memory::Host }
    }

    /// The bytes `range` of this span.
    ///
    /// # Panics
    /// If `range` is out of bounds.
    #[inline]
    pub fn slice(self, range: Range<usize>) -> Span {
        assert!(range.start <= range.end && range.end <= self.len, "a span was sliced out of bounds");
        Span { ptr: self.ptr.wrapping_add(range.start), len: range.len(), memory: self.memory }
    }
}

/// Dropped when the backend has taken the call, for a buffer to record its use.
pub(crate) trait Hold: Send + Sync {}
impl<T: Send + Sync> Hold for T {}

/// A buffer that is lent to a call for reading.
pub struct Loan<'a, T> {
    pub(crate) span: Span,
    pub(crate) hold: Option<Box<dyn Hold + 'a>>,
    elements: PhantomData<fn() -> T>,
}

/// A buffer that is lent to a call for reading and writing.
pub struct LoanMut<'a, T>(pub(crate) Loan<'a, T>);

impl<'a, T: Pod> Loan<'a, T> {
    /// # Safety
    /// `span` is readable for `'a`, and nothing writes to it meanwhile.
    #[inline]
    pub(crate) unsafe fn of_span(span: Span) -> Self {
        Loan { span, hold: None, elements: PhantomData }
    }

    /// Lends memory by address. `guard` is dropped once the call is on the communicator's stream.
    ///
    /// # Safety
    /// `span` holds elements of `T`. It stays readable, and is not written, for `'a` and until the work
    /// put on the communicator's stream during `'a` is done.
    pub unsafe fn from_raw(span: Span, guard: impl Send + Sync + 'a) -> Self {
        Loan { span, hold: Some(Box::new(guard)), elements: PhantomData }
    }

    /// Where the elements are.
    pub fn span(&self) -> Span {
        self.span
    }

    /// The loan of the bytes `range` alone.
    ///
    /// # Panics
    /// If `range` is out of bounds.
    pub fn bytes(self, range: Range<usize>) -> Loan<'a, u8> {
        Loan { span: self.span.slice(range), hold: self.hold, elements: PhantomData }
    }

    /// The bytes, if they are in host memory.
    pub fn on_host(&self) -> Option<&'a [u8]> {
        // SAFETY: the span is readable, and is not written, for `'a`.
        (self.span.memory == Memory::Host)
            .then(|| unsafe { std::slice::from_raw_parts(self.span.ptr, self.span.len) })
    }

    /// A copy of the elements, which are on the host or on `device`.
    pub(crate) fn to_vec(&self, device: Option<&dyn Device>) -> crate::Result<Vec<T>> {
        if let Memory::Device(given) = self.span.memory
            && device.is_none_or(|device| device.id() != given)
        {
            return Err(crate::Error::Unsupported(format!(
                "a buffer is on {given}, which is not the communicator's"
            )));
        }
        let mut data = bytemuck::zeroed_vec(self.span.len / size_of::<T>().max(1));
        // SAFETY: the span is lent, and the target is new.
        unsafe { crate::device::copy(device, self.span, Span::of_mut(&mut data)) }.map(|()| data)
    }
}

impl<'a, T: Pod> LoanMut<'a, T> {
    /// Lends memory by address, as [`Loan::from_raw`] does.
    ///
    /// # Safety
    /// As for [`Loan::from_raw`]; `span` is also writable, and nothing else reads it.
    pub unsafe fn from_raw(span: Span, guard: impl Send + Sync + 'a) -> Self {
        // SAFETY: the caller's promise is the stronger one.
        LoanMut(unsafe { Loan::from_raw(span, guard) })
    }
}

impl<'a, T: Pod> From<&'a [T]> for Loan<'a, T> {
    #[inline]
    fn from(data: &'a [T]) -> Self {
        // SAFETY: `data` is borrowed for `'a`.
        unsafe { Loan::of_span(Span::of(data)) }
    }
}

impl<'a, T: Pod> From<&'a mut [T]> for LoanMut<'a, T> {
    #[inline]
    fn from(data: &'a mut [T]) -> Self {
        // SAFETY: `data` is borrowed exclusively for `'a`.
        LoanMut(unsafe { Loan::of_span(Span::of_mut(data)) })
    }
}

/// Something that a call can read: a slice, a `Vec`, an array or a device buffer.
pub trait Buffer {
    /// The type of the elements.
    type Elem: Pod;

    /// Lends the elements to a call on a communicator that has `device`.
    fn lend<'a>(&'a self, device: Option<&'a dyn Device>) -> Loan<'a, Self::Elem>;
}

/// Something that a call can write.
pub trait BufferMut: Buffer {
    /// Lends the elements to a call on a communicator that has `device`.
    fn lend_mut<'a>(&'a mut self, device: Option<&'a dyn Device>) -> LoanMut<'a, Self::Elem>;
}

macro_rules! host_buffers {
    ($([$($generics:tt)*] $ty:ty),*) => {$(
        impl<T: Pod, $($generics)*> Buffer for $ty {
            type Elem = T;

            #[inline]
            fn lend<'a>(&'a self, _: Option<&'a dyn Device>) -> Loan<'a, T> {
                Loan::from(&self[..])
            }
        }

        impl<T: Pod, $($generics)*> BufferMut for $ty {
            #[inline]
            fn lend_mut<'a>(&'a mut self, _: Option<&'a dyn Device>) -> LoanMut<'a, T> {
                LoanMut::from(&mut self[..])
            }
        }
    )*};
}

host_buffers!([] [T], [] Vec<T>, [] HostBuffer<T>, [const N: usize] [T; N]);

macro_rules! pointers {
    (read: $($read:ty),*; write: $($write:ty),*) => {
        $(impl<B: Buffer + ?Sized> Buffer for $read {
            type Elem = B::Elem;

            #[inline]
            fn lend<'a>(&'a self, device: Option<&'a dyn Device>) -> Loan<'a, B::Elem> {
                (**self).lend(device)
            }
        })*

        $(impl<B: BufferMut + ?Sized> BufferMut for $write {
            #[inline]
            fn lend_mut<'a>(&'a mut self, device: Option<&'a dyn Device>) -> LoanMut<'a, B::Elem> {
                (**self).lend_mut(device)
            }
        })*
    };
}

pointers!(read: &B, &mut B, Box<B>, Arc<B>; write: &mut B, Box<B>);
