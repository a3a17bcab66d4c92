//! The reduction kernels of all CPU backends.
//!
//! A kernel reads all inputs in one pass and combines them in the order given, so equal inputs give equal
//! bits on every machine. f16 and bf16 are combined in f32 and rounded once.
#![allow(unsafe_code)]

mod kernel;
mod number;

use std::sync::LazyLock;

use rayon::prelude::*;

use crate::{DType, Element, ReduceOp};

/// How many threads a reduction may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Threads {
    /// The caller's alone, since the other cores have ranks of their own.
    One,
    /// All that this process may run on, if the buffers are large.
    All,
}

/// From this many bytes on, an output is written past the cache, which it would only flush.
pub const STREAM_BYTES: usize = 16 << 20;

/// What one of several threads takes at a time, in bytes of all inputs together.
const TASK_BYTES: usize = 2 << 20;

/// A pool of our own: the global one may be full of threads that wait for this very reduction.
static POOL: LazyLock<Option<rayon::ThreadPool>> = LazyLock::new(|| {
    let pool = rayon::ThreadPoolBuilder::new().thread_name(|_| "rankwise-reduce".into()).build();
    pool.ok().filter(|pool| pool.current_num_threads() > 1)
});

/// The kernel for one element type and operator.
#[derive(Clone, Copy)]
pub struct Reduction {
    kernel: kernel::Kernel,
    stream: Option<bool>,
}

impl Reduction {
    /// Picks the kernel with the widest vector instructions that this processor has.
    ///
    /// # Panics
    /// For `Avg` on integers.
    #[inline]
    pub fn new(dtype: DType, op: ReduceOp) -> Reduction {
        Reduction { kernel: kernel::select(dtype, op, kernel::Level::best()), stream: None }
    }

    /// Says whether to write past the cache, for a caller that reduces a large buffer in parts.
    #[inline]
    pub fn streaming(self, stream: bool) -> Reduction {
        Reduction { stream: Some(stream), ..self }
    }

    /// Reduces `bytes` bytes of each input into `output`.
    ///
    /// # Safety
    /// There is at least one input. All are readable, and `output` writable, for `bytes` bytes, a whole
    /// number of elements. `output` is one of the inputs, or apart from all.
    #[inline]
    pub unsafe fn run_raw(self, inputs: &[*const u8], output: *mut u8, bytes: usize, threads: Threads) {
        let stream = self.stream.unwrap_or(bytes >= STREAM_BYTES);
        // A thread of another pool would run that pool's jobs while it waits, and those may block.
        let shared = threads == Threads::All && bytes * inputs.len() >= 2 * TASK_BYTES;
        match shared.then(|| POOL.as_ref().filter(|_| rayon::current_thread_index().is_none())).flatten() {
            // SAFETY: by the caller's promise.
            None => unsafe { (self.kernel)(inputs, output, 0..bytes, stream) },
            Some(pool) => {
                let task = Task { kernel: self.kernel, inputs, output, stream };
                let step = (TASK_BYTES / inputs.len()).next_multiple_of(4096).max(4096);
                let parts = (0..bytes.div_ceil(step)).into_par_iter();
                // SAFETY: by the caller's promise, and the parts are apart.
                let run = |part: usize| unsafe { task.run(part * step..bytes.min((part + 1) * step)) };
                pool.install(|| parts.for_each(run));
            }
        }
    }
}

struct Task<'a> {
    kernel: kernel::Kernel,
    inputs: &'a [*const u8],
    output: *mut u8,
    stream: bool,
}

// SAFETY: threads share the pointers only to work on ranges that are apart.
unsafe impl Sync for Task<'_> {}

impl Task<'_> {
    /// # Safety
    /// As for [`Reduction::run_raw`], and no other thread has a part of `range`.
    unsafe fn run(&self, range: std::ops::Range<usize>) {
        // SAFETY: by the caller's promise.
        unsafe { (self.kernel)(self.inputs, self.output, range, self.stream) }
    }
}

/// Writes to each element of `output` the reduction of that element of all `inputs`.
///
/// # Panics
/// If there is no input, if the lengths differ, and for `Avg` on integers.
pub fn reduce<T: Element>(inputs: &[&[T]], output: &mut [T], op: ReduceOp, threads: Threads) {
    assert!(!inputs.is_empty(), "a reduction needs an input");
    assert!(
        inputs.iter().all(|input| input.len() == output.len()),
        "the buffers of a reduction differ in length"
    );
    let inputs: Vec<_> = inputs.iter().map(|input| input.as_ptr().cast()).collect();
    let (bytes, reduction) = (size_of_val(output), Reduction::new(DType::of::<T>(), op));
    // SAFETY: the lengths were checked, and a mutable slice is apart from the shared ones.
    unsafe { reduction.run_raw(&inputs, output.as_mut_ptr().cast(), bytes, threads) }
}
