//! Moving bytes between the cores' caches.
#![allow(unsafe_code)]

use rankwise_core::reduce::{Reduction, STREAM_BYTES, Threads};
use rankwise_core::{DType, ReduceOp, Span};

/// Starts to fetch the line at `address`.
#[inline(always)]
pub(crate) fn fetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch accesses no memory.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    let _ = address;
}

/// How to copy. Memory that peers have read is written the system's way: between cores that share no cache, that
/// takes its lines back in half the time.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Way {
    /// The system's copy.
    System,
    /// The reduction kernel, which asks for its input ahead of time.
    Kernel,
    /// The kernel, past the cache.
    Stream,
}

impl Way {
    /// For `piece` bytes at a time of an output of `whole`.
    #[inline]
    pub(crate) fn to_output(piece: usize, whole: usize) -> Way {
        match () {
            () if whole >= STREAM_BYTES => Way::Stream,
            () if piece >= 1 << 20 => Way::Kernel,
            () => Way::System,
        }
    }

    /// # Safety
    /// `from` is readable for the length of `to`, which is writable.
    #[inline(always)]
    pub(crate) unsafe fn copy(self, from: *const u8, to: Span) {
        // SAFETY: by the caller's promise. Only a peer that lies about its source can make the two overlap in
        // part, and each way of copying then gives some bytes.
        unsafe {
            match self {
                _ if from == to.ptr || to.len == 0 => {}
                Way::System => std::ptr::copy(from, to.ptr, to.len),
                _ => Reduction::new(DType::U8, ReduceOp::Sum).streaming(self == Way::Stream).run_raw(
                    &[from],
                    to.ptr,
                    to.len,
                    Threads::One,
                ),
            }
        }
    }
}
