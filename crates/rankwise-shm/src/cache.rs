//! Reading what another core has written.
#![allow(unsafe_code)]

use rankwise_core::reduce::{Reduction, Threads};
use rankwise_core::{DType, ReduceOp, Span};

/// From this many bytes on, the kernel that asks for its input ahead of time beats the system's copy.
const KERNEL_FROM: usize = 1 << 20;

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

/// Copies, past the cache if `stream`.
///
/// # Safety
/// `from` is readable for the length of `to`, which is writable.
#[inline(always)]
pub(crate) unsafe fn copy(from: *const u8, to: Span, stream: bool) {
    // SAFETY: by the caller's promise. Only a peer that lies about its source can make the two overlap in part,
    // and both ways of copying then give some bytes.
    unsafe {
        match () {
            () if from == to.ptr => {}
            () if stream || to.len >= KERNEL_FROM => Reduction::new(DType::U8, ReduceOp::Sum)
                .streaming(stream)
                .run_raw(&[from], to.ptr, to.len, Threads::One),
            () => std::ptr::copy(from, to.ptr, to.len),
        }
    }
}
