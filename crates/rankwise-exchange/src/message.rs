//! Messages and their frames.

use std::any::{Any, type_name};
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use rankwise_core::{Buffer, Comm, DType, Device, Error, Loan, Memory, Pod, Result, Span};

/// A buffer of any element type.
pub(crate) trait Owner: Any + Send + Sync {
    fn lend_bytes<'a>(&'a self, device: Option<&'a dyn Device>, range: Range<usize>) -> Loan<'a, u8>;
}

impl<B: Buffer + Send + Sync + 'static> Owner for B {
    fn lend_bytes<'a>(&'a self, device: Option<&'a dyn Device>, range: Range<usize>) -> Loan<'a, u8> {
        self.lend(device).bytes(range)
    }
}

/// A read-only buffer in a message, in host or device memory. Clones share it. As a [`Buffer`] it is bytes.
#[derive(Clone)]
pub struct Frame {
    pub(crate) owner: Arc<dyn Owner>,
    pub(crate) range: Range<usize>,
    pub(crate) dtype: DType,
    pub(crate) memory: Memory,
}

impl Frame {
    /// Takes `buffer`, without a copy.
    pub fn new<B: Buffer + Send + Sync + 'static>(buffer: B) -> Frame {
        if let Some(frame) = (&buffer as &dyn Any).downcast_ref::<Frame>() {
            return frame.clone();
        }
        let Span { len, memory, .. } = buffer.lend(None).span();
        Frame { owner: Arc::new(buffer), range: 0..len, dtype: DType::of::<B::Elem>(), memory }
    }

    /// The frame of the bytes `range` of this one, which shares its buffer.
    ///
    /// # Panics
    /// If `range` is out of bounds.
    #[must_use]
    pub fn slice(&self, range: Range<usize>) -> Frame {
        assert!(range.start <= range.end && range.end <= self.len(), "{range:?} is not within {self:?}");
        Frame { range: self.range.start + range.start..self.range.start + range.end, ..self.clone() }
    }

    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.range.len()
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.range.is_empty()
    }

    /// Where the frame lives.
    pub fn memory(&self) -> Memory {
        self.memory
    }

    /// The element type that it was made with.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Its address, which is valid while it lives. On a device, use it on the communicator's stream.
    pub fn span(&self) -> Span {
        self.lend(None).span()
    }

    /// The buffer that it was made of, if that is a `B`: so for a message to oneself.
    pub fn downcast_ref<B: Any>(&self) -> Option<&B> {
        (&*self.owner as &dyn Any).downcast_ref()
    }

    /// That buffer, to change it again, unless it is no `B` or a clone of this frame lives.
    pub fn into_buffer<B: Any + Send + Sync>(self) -> Option<B> {
        Arc::into_inner((self.owner as Arc<dyn Any + Send + Sync>).downcast().ok()?)
    }

    fn unreadable<T>(&self) -> Error {
        Error::Invalid(format!("{self:?} cannot be read as {}", type_name::<T>()))
    }

    fn check_type<T: Pod>(&self) -> Result<()> {
        let may_be = [DType::U8, DType::of::<T>()].contains(&self.dtype) || DType::of::<T>() == DType::U8;
        (may_be && self.len().is_multiple_of(size_of::<T>()))
            .then_some(())
            .ok_or_else(|| self.unreadable::<T>())
    }

    /// The elements of a frame on the host.
    ///
    /// # Errors
    /// If the frame is on a device, was made of another number type than `T` and neither is `u8`, or does not
    /// fit `T` in length or alignment.
    pub fn as_slice<T: Pod>(&self) -> Result<&[T]> {
        let on_device = || Error::Unsupported(format!("the host cannot read {self:?}; copy it with to_vec"));
        let bytes = self.lend(None).on_host().ok_or_else(on_device)?;
        self.check_type::<T>()?;
        if bytes.is_empty() {
            Ok(&[])
        } else {
            bytemuck::try_cast_slice(bytes).map_err(|_| self.unreadable::<T>())
        }
    }

    /// A copy of the elements on the host, wherever the frame is.
    pub fn to_vec<T: Pod>(&self, comm: &Comm) -> Result<Vec<T>> {
        self.check_type::<T>()?;
        match self.lend(None).on_host() {
            _ if self.is_empty() => Ok(Vec::new()),
            Some(bytes) => Ok(bytemuck::pod_collect_to_vec(bytes)),
            None => Ok(bytemuck::pod_collect_to_vec(&comm.to_host(self)?)),
        }
    }
}

impl Buffer for Frame {
    type Elem = u8;

    fn lend<'a>(&'a self, device: Option<&'a dyn Device>) -> Loan<'a, u8> {
        self.owner.lend_bytes(device, self.range.clone())
    }
}

impl fmt::Debug for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place =
            if let Memory::Device(device) = self.memory { device.to_string() } else { "the host".into() };
        write!(f, "a frame of {} bytes of {} on {place}", self.len(), self.dtype)
    }
}

/// Metadata on the host, and any number of frames. Its receiver need not know any of their sizes.
#[derive(Clone, Debug, Default)]
pub struct Message {
    pub(crate) metadata: Vec<u8>,
    pub(crate) frames: Vec<Frame>,
}

impl Message {
    /// A message without frames.
    pub fn new(metadata: Vec<u8>) -> Message {
        Message { metadata, frames: Vec::new() }
    }

    /// Adds `buffer` as a frame, without a copy. A frame on a device arrives on the receiver's device.
    #[must_use]
    pub fn with_frame(mut self, buffer: impl Buffer + Send + Sync + 'static) -> Message {
        self.frames.push(Frame::new(buffer));
        self
    }

    /// The metadata.
    pub fn metadata(&self) -> &[u8] {
        &self.metadata
    }

    /// The frames, in the order in which they were added.
    pub fn frames(&self) -> &[Frame] {
        &self.frames
    }

    /// What it counts for in a budget: its bytes, and a few for its description.
    pub(crate) fn weight(&self) -> usize {
        16 + self.metadata.len() + self.frames.iter().map(|frame| 16 + frame.len()).sum::<usize>()
    }
}
