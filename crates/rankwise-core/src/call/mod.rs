//! A checked call with its buffers, as backends and wrappers see it.
#![allow(unsafe_code)]

mod fit;

use std::any::TypeId;
use std::ops::Range;
use std::time::Duration;

use bytemuck::Pod;
pub(crate) use fit::Buffers;

use crate::buffer::Hold;
use crate::{Buffer, BufferMut, DType, Error, Identity, Memory, Op, Result, Signature, Span, Stamp};

/// One call of one rank. Its buffers are borrowed for `'a` and always fit its signature.
///
/// A call made in place has an input and an output that overlap: the shorter is this rank's block of the
/// longer. A buffer that this rank does not use, such as the output of `reduce` off the root, is empty.
pub struct Call<'a> {
    pub(crate) signature: Signature,
    input: Span,
    output: Span,
    rank: usize,
    size: usize,
    pub(crate) manner: Manner,
    stamp: Option<Stamp>,
    holds: [Option<Box<dyn Hold + 'a>>; 2],
}

/// How a call is to be made, which its parts inherit.
#[derive(Clone, Copy)]
pub(crate) struct Manner {
    pub(crate) timeout: Option<Duration>,
    pub(crate) may_block: bool,
    pub(crate) direct: bool,
}

pub(crate) const NO_SPANS: (Span, Span) = (Span::EMPTY, Span::EMPTY);

impl<'a> Call<'a> {
    /// A call that reaches nobody until its spans fit it, as they do after [`Call::fit`].
    #[inline(always)]
    pub(crate) fn new(
        signature: Signature,
        (rank, size): (usize, usize),
        manner: Manner,
        (input, output): (Span, Span),
    ) -> Call<'a> {
        Call { signature, input, output, rank, size, manner, stamp: None, holds: [None, None] }
    }

    /// The call that [`Communicator::split`](crate::Communicator::split) gets. It has no output, so that a
    /// backend that needs no table of all choices makes none.
    pub(crate) fn of_choice(mut self, choice: &'a [u64; 3]) -> Call<'a> {
        (self.signature.dtype, self.signature.count, self.input) = (DType::U64, 3, Span::of(choice));
        // No backend takes a call for 0 members as a collective, so the missing output harms none.
        self.size = 0;
        self
    }

    /// This rank's colour and key, if this is the call of a `split` in which it gives a colour.
    pub fn split_choice(&self) -> Option<(usize, usize)> {
        match *self.require_split().and_then(|()| self.input::<u64>()).ok()? {
            [1, color, key] => Some((color as usize, key as usize)),
            _ => None,
        }
    }

    /// The same call on other buffers, whose type and length may differ: for a wrapper that compresses.
    /// Pass an empty buffer for a side that this rank does not use.
    pub fn with_buffers<'b, T: Pod>(
        &self,
        input: &'b (impl Buffer<Elem = T> + ?Sized),
        output: &'b mut (impl BufferMut<Elem = T> + ?Sized),
    ) -> Result<Call<'b>> {
        if self.signature.op.reduces()
            && DType::of::<T>() == DType::U8
            && TypeId::of::<T>() != TypeId::of::<u8>()
        {
            let (name, call) = (std::any::type_name::<T>(), &self.signature);
            return Err(Error::Invalid(format!(
                "a wrapper's buffers hold {name}, which cannot be reduced, in {call}"
            )));
        }
        let mut call = Call::new(self.signature.clone(), (self.rank, self.size), self.manner, NO_SPANS);
        let members: Vec<_> = (0..self.size).collect();
        call.fit(Buffers::apart(input.lend(None), output.lend_mut(None)), &members).map_err(|fault| {
            Error::Invalid(format!("a wrapper's buffers do not fit {}: {}", self.signature, fault.cause))
        })?;
        match call.memory() {
            Memory::Host => Ok(call),
            Memory::Device(_) => Err(Error::Unsupported("a wrapper can substitute host buffers only".into())),
        }
    }

    /// A transfer of `span` to or from `peer`, made on behalf of this call.
    ///
    /// # Safety
    /// `span` is valid for `'b`: to read for a send, and exclusively to write for a receive.
    pub unsafe fn transfer<'b>(&self, op: Op, span: Span, peer: usize) -> Call<'b> {
        assert!(op.is_transfer() && peer < self.size);
        let site = self.signature.site.clone();
        let signature = Signature { count: span.len, peer, site, ..Signature::new(op) };
        let spans = if op == Op::Send { (span, Span::EMPTY) } else { (Span::EMPTY, span) };
        Call::new(signature, (self.rank, self.size), self.manner, spans)
    }

    /// A collective among `identity`'s members that does a part of this one: `op` on `count` elements of the
    /// same type, with the same operator. It has `stamp` for its own.
    ///
    /// # Safety
    /// The spans are valid for `'b`, and are what a checked call of that kind has: the right lengths, empty
    /// where this rank does not use them, and apart unless in place. `op` has no lists of counts.
    #[doc(hidden)]
    pub unsafe fn part<'b>(
        &self,
        identity: &Identity,
        (op, count, root): (Op, usize, usize),
        spans: (Span, Span),
        stamp: Stamp,
    ) -> Call<'b> {
        let signature = Signature { op, count, root, counts: None, ..self.signature.clone() };
        Call {
            stamp: Some(stamp),
            ..Call::new(signature, (identity.rank(), identity.size()), self.manner, spans)
        }
    }

    /// What the parties compare. After [`agree`](Self::agree), it is that of all parties together.
    #[inline]
    #[doc(hidden)]
    pub fn stamp(&self) -> Stamp {
        self.stamp.unwrap_or_else(|| Stamp::of(&self.signature, self.rank))
    }

    /// Takes the merged stamp of all parties, and fails if they disagree. The error has no detail on the
    /// other ranks, which a backend's watch adds.
    #[inline]
    #[doc(hidden)]
    pub fn agree(&mut self, merged: Stamp) -> Result<()> {
        self.stamp = Some(merged);
        merged.verdict(&self.signature)
    }

    /// This transfer as a call of `parent`, where the peer has the rank `peer`.
    pub(crate) fn on_parent(&mut self, parent: &Identity, peer: usize) -> Call<'_> {
        let signature = Signature { peer, ..self.signature.clone() };
        Call::new(signature, (parent.rank(), parent.size()), self.manner, self.spans())
    }

    /// What the call says.
    #[inline]
    pub fn signature(&self) -> &Signature {
        &self.signature
    }

    /// How long the call may wait for other ranks, if there is a limit.
    pub fn timeout(&self) -> Option<Duration> {
        self.manner.timeout
    }

    /// Whether the thread that polls this call has nothing else to do, so that the backend may block it.
    pub fn may_block(&self) -> bool {
        self.manner.may_block
    }

    /// Whether this is a transfer of a message. Both its sides then are, and are in the same kind of memory, so
    /// that a backend may take another way than its usual one.
    #[doc(hidden)]
    pub fn is_direct(&self) -> bool {
        self.manner.direct
    }

    /// Fails unless this is a collective that was checked for this rank and size. A backend that uses
    /// `unsafe` asks first, since a careless wrapper could hand it any call.
    #[inline]
    pub fn require_collective_of(&self, identity: &Identity) -> Result<()> {
        self.belongs(identity, !self.signature.op.is_transfer())
    }

    /// As [`require_collective_of`](Self::require_collective_of), for a transfer with another rank.
    #[inline]
    pub fn require_transfer_of(&self, identity: &Identity) -> Result<()> {
        self.belongs(identity, self.signature.op.is_transfer() && self.signature.peer != self.rank)
    }

    /// As [`require_collective_of`](Self::require_collective_of), for the call that `split` gets.
    #[doc(hidden)]
    pub fn require_split(&self) -> Result<()> {
        let wrong = || Error::Invalid(format!("a wrapper passed this as a split: {}", self.signature));
        (self.signature.op == Op::Split).then_some(()).ok_or_else(wrong)
    }

    /// Fails if the call has device memory, for a backend that takes none.
    #[inline]
    pub fn require_host(&self) -> Result<()> {
        if self.memory() == Memory::Host {
            return Ok(());
        }
        Err(Error::Unsupported(format!("this backend cannot reach the device memory of {}", self.signature)))
    }

    #[inline]
    fn belongs(&self, identity: &Identity, right_kind: bool) -> Result<()> {
        if right_kind && (self.rank, self.size) == (identity.rank(), identity.size()) {
            return Ok(());
        }
        Err(Error::Invalid(format!(
            "a wrapper passed this to the wrong method or communicator: {}",
            self.signature
        )))
    }

    /// Where the buffers live. A call without elements counts as one on the host.
    #[inline]
    pub fn memory(&self) -> Memory {
        match (self.input.len, self.output.len) {
            (0, 0) => Memory::Host,
            (0, _) => self.output.memory,
            _ => self.input.memory,
        }
    }

    /// The addresses of the input and the output. They are valid while `self` is borrowed.
    #[inline]
    pub fn spans(&self) -> (Span, Span) {
        (self.input, self.output)
    }

    /// The one span of a transfer: the input of a send, or the output of a receive.
    #[inline]
    #[doc(hidden)]
    pub fn payload(&self) -> Span {
        if self.signature.op == Op::Send { self.input } else { self.output }
    }

    /// The bytes of each member's block in the input and in the output, for a call whose buffers hold a
    /// block for each member.
    pub fn blocks(&self) -> impl Iterator<Item = (Range<usize>, Range<usize>)> + use<> {
        let Signature { count, dtype, ref counts, .. } = self.signature;
        let (counts, mut ends) = (counts.clone(), (0, 0));
        (0..self.size).map(move |member| {
            let (sent, received) = counts.as_ref().map_or((count, count), |counts| {
                (counts.send.get(member).copied().unwrap_or(0), counts.recv[member])
            });
            let starts = ends;
            ends = (starts.0 + sent * dtype.size(), starts.1 + received * dtype.size());
            (starts.0..ends.0, starts.1..ends.1)
        })
    }

    fn on_host<T: Pod>(&self, span: Span) -> Result<*mut [T]> {
        if span.len == 0 {
            return Ok(&raw mut *<&mut [T]>::default());
        }
        if span.memory != Memory::Host {
            return Err(Error::Unsupported(format!(
                "the host cannot read the device memory of {}",
                self.signature
            )));
        }
        let wanted = DType::of::<T>();
        let fits = span.ptr.cast::<T>().is_aligned() && span.len.is_multiple_of(size_of::<T>());
        if !fits || (wanted != DType::U8 && wanted != self.signature.dtype) {
            return Err(Error::Invalid(format!(
                "{} has no {} elements",
                self.signature,
                std::any::type_name::<T>()
            )));
        }
        Ok(std::ptr::slice_from_raw_parts_mut(span.ptr.cast(), span.len / size_of::<T>()))
    }

    /// The input, as its own element type or as `u8`.
    ///
    /// # Errors
    /// If the input is on a device or has another type.
    pub fn input<T: Pod>(&self) -> Result<&[T]> {
        // SAFETY: the span is lent to this call, and `output` cannot be borrowed meanwhile.
        self.on_host(self.input).map(|data| unsafe { &*data })
    }

    /// The output, as its own element type or as `u8`.
    ///
    /// # Errors
    /// If the output is on a device or has another type.
    pub fn output<T: Pod>(&mut self) -> Result<&mut [T]> {
        // SAFETY: the span is lent to this call for writing, and `self` is borrowed exclusively.
        self.on_host(self.output).map(|data| unsafe { &mut *data })
    }
}

impl std::fmt::Debug for Call<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}", self.signature)
    }
}
