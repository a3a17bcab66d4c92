//! One loop, compiled for each element type, operator and set of vector instructions.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64 as x86;
use std::ops::Range;

use bytemuck::Zeroable;
use half::{bf16, f16};

use super::number::{Number, Stored};
use crate::{DType, ReduceOp};

/// Reduces the bytes `range` of the inputs into the output, past the cache if asked.
pub(super) type Kernel = unsafe fn(&[*const u8], *mut u8, Range<usize>, bool);

/// A set of vector instructions that this processor has.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(super) struct Level(u8);

const BASE: u8 = 0;
#[cfg(target_arch = "x86_64")]
const AVX2: u8 = 1;
#[cfg(target_arch = "x86_64")]
const AVX512: u8 = 2;

impl Level {
    #[inline]
    pub(super) fn best() -> Level {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c") {
            let wide = is_x86_feature_detected!("avx512bw") && is_x86_feature_detected!("avx512dq");
            return Level(if wide { AVX512 } else { AVX2 });
        }
        Level(BASE)
    }
}

const SUM: u8 = ReduceOp::Sum as u8;
const PROD: u8 = ReduceOp::Prod as u8;
const MIN: u8 = ReduceOp::Min as u8;
const MAX: u8 = ReduceOp::Max as u8;
const AVG: u8 = ReduceOp::Avg as u8;

/// A cache line, which is also the widest vector.
const LINE: usize = 64;

/// How far ahead inputs are asked for. The processor's own prefetcher stops at each page's end.
#[cfg(target_arch = "x86_64")]
const AHEAD: usize = 2048;

pub(super) fn select(dtype: DType, op: ReduceOp, level: Level) -> Kernel {
    macro_rules! kernels {
        ($($dtype:ident $ty:ident $($avg:ident)?),*) => {
            match (dtype, op) {
                $((DType::$dtype, ReduceOp::Sum) => at::<$ty, { LINE / size_of::<$ty>() }, SUM>(level),
                (DType::$dtype, ReduceOp::Prod) => at::<$ty, { LINE / size_of::<$ty>() }, PROD>(level),
                (DType::$dtype, ReduceOp::Min) => at::<$ty, { LINE / size_of::<$ty>() }, MIN>(level),
                (DType::$dtype, ReduceOp::Max) => at::<$ty, { LINE / size_of::<$ty>() }, MAX>(level),
                $((DType::$dtype, ReduceOp::Avg) => at::<$ty, { LINE / size_of::<$ty>() }, $avg>(level),)?)*
                (_, ReduceOp::Avg) => panic!("avg is not defined on integers"),
            }
        };
    }
    kernels!(I8 i8, U8 u8, I32 i32, U32 u32, I64 i64, U64 u64, F16 f16 AVG, Bf16 bf16 AVG, F32 f32 AVG, F64 f64 AVG)
}

fn at<T: Stored, const N: usize, const OP: u8>(level: Level) -> Kernel {
    match level.0 {
        #[cfg(target_arch = "x86_64")]
        AVX512 => avx512::<T, N, OP>,
        #[cfg(target_arch = "x86_64")]
        AVX2 => avx2::<T, N, OP>,
        _ => run::<T, N, OP, BASE>,
    }
}

macro_rules! with_features {
    ($($name:ident $level:ident $features:literal),*) => {$(
        /// # Safety
        /// As for [`run`].
        #[cfg(target_arch = "x86_64")]
        #[target_feature(enable = $features)]
        unsafe fn $name<T: Stored, const N: usize, const OP: u8>(
            inputs: &[*const u8], output: *mut u8, range: Range<usize>, stream: bool,
        ) {
            // SAFETY: by the caller's promise.
            unsafe { run::<T, N, OP, $level>(inputs, output, range, stream) }
        }
    )*};
}

with_features!(avx2 AVX2 "avx2,f16c", avx512 AVX512 "avx512bw,avx512dq,f16c");

/// # Safety
/// The processor has `LEVEL`, and the rest is as for [`super::Reduction::run_raw`].
#[inline(always)]
unsafe fn run<T: Stored, const N: usize, const OP: u8, const LEVEL: u8>(
    inputs: &[*const u8],
    output: *mut u8,
    range: Range<usize>,
    stream: bool,
) {
    // Scaling by a power of two is exact, so the mean has the bits that it would have without.
    let scale = if T::SCALED { 1.0 / inputs.len().next_power_of_two() as f64 } else { 1.0 };
    let mean = (T::Wide::from_f64(scale), T::Wide::from_f64(scale * inputs.len() as f64));
    let mut at = range.start;
    let to_line = output.wrapping_add(at).align_offset(LINE);
    let stream = cfg!(target_arch = "x86_64") && stream && to_line.is_multiple_of(size_of::<T>());
    let lines = (at + if stream { to_line } else { 0 }).min(range.end);
    // SAFETY: every access is inside `range`, and a streamed line is aligned.
    unsafe {
        while at < range.end {
            if at < lines || range.end - at < LINE {
                output.add(at).cast::<[T; 1]>().write_unaligned(combine::<T, 1, OP, BASE>(inputs, at, mean));
                at += size_of::<T>();
                continue;
            }
            let whole = at..range.end - (range.end - at) % LINE;
            at = whole.end;
            // With a known number of inputs the loop has no inner one, and keeps up with the nearest cache.
            match *inputs {
                [a] if size_of::<T>() == 1 => run_lines::<T, N, OP, LEVEL>(&[a], output, whole, mean, stream),
                // In that form the compiler does not vectorise the comparisons of f16.
                [a, b] if !T::F16 => run_lines::<T, N, OP, LEVEL>(&[a, b], output, whole, mean, stream),
                _ => run_lines::<T, N, OP, LEVEL>(inputs, output, whole, mean, stream),
            }
        }
        #[cfg(target_arch = "x86_64")]
        if stream {
            x86::_mm_sfence();
        }
    }
}

/// # Safety
/// As for [`run`]. `range` is whole lines, which are aligned in the output if `stream`.
#[inline(always)]
unsafe fn run_lines<T: Stored, const N: usize, const OP: u8, const LEVEL: u8>(
    inputs: &[*const u8],
    output: *mut u8,
    Range { start: mut at, end }: Range<usize>,
    mean: (T::Wide, T::Wide),
    stream: bool,
) {
    while at < end {
        // SAFETY: by the caller's promise.
        unsafe { store::<T, N, LEVEL>(output.add(at), combine::<T, N, OP, LEVEL>(inputs, at, mean), stream) };
        at += LINE;
    }
}

/// # Safety
/// There is an input, each has `N` elements at byte `at`, and the processor has `LEVEL`.
#[inline(always)]
unsafe fn combine<T: Stored, const N: usize, const OP: u8, const LEVEL: u8>(
    inputs: &[*const u8],
    at: usize,
    (scale, divisor): (T::Wide, T::Wide),
) -> [T; N] {
    // SAFETY: by the caller's promise.
    let mut total = unsafe { load::<T, N, LEVEL>(inputs.get_unchecked(0).add(at)) };
    if OP == AVG && T::SCALED {
        total.iter_mut().for_each(|value| *value = value.mul(scale));
    }
    for input in &inputs[1..] {
        // SAFETY: by the caller's promise.
        let next = unsafe { load::<T, N, LEVEL>(input.add(at)) };
        let mut lane = 0;
        while lane < N {
            let (a, b) = (total[lane], next[lane]);
            total[lane] = match OP {
                PROD => a.mul(b),
                MIN => a.least(b),
                MAX => a.greatest(b),
                AVG if T::SCALED => a.add(b.mul(scale)),
                _ => a.add(b),
            };
            lane += 1;
        }
    }
    if OP == AVG {
        total.iter_mut().for_each(|value| *value = value.div(divisor));
    }
    let mut result = [T::zeroed(); N];
    #[cfg(target_arch = "x86_64")]
    if T::F16 && LEVEL >= AVX2 {
        for part in 0..N / 8 {
            // SAFETY: the level has F16C, and eight f32 and eight f16 are in bounds.
            unsafe {
                let wide = total.as_ptr().cast::<x86::__m256>().add(part).read_unaligned();
                let narrow = x86::_mm256_cvtps_ph::<{ x86::_MM_FROUND_TO_NEAREST_INT }>(wide);
                result.as_mut_ptr().cast::<x86::__m128i>().add(part).write_unaligned(narrow);
            }
        }
        return result;
    }
    let mut lane = 0;
    while lane < N {
        result[lane] = T::narrow(total[lane]);
        lane += 1;
    }
    result
}

/// # Safety
/// `from` has `N` elements, and the processor has `LEVEL`.
#[inline(always)]
unsafe fn load<T: Stored, const N: usize, const LEVEL: u8>(from: *const u8) -> [T::Wide; N] {
    let mut wide = [T::Wide::zeroed(); N];
    #[cfg(target_arch = "x86_64")]
    if N > 1 {
        // SAFETY: a prefetch accesses no memory.
        unsafe { x86::_mm_prefetch::<{ x86::_MM_HINT_T0 }>(from.wrapping_add(AHEAD).cast()) };
    }
    #[cfg(target_arch = "x86_64")]
    if T::F16 && LEVEL >= AVX2 {
        for part in 0..N / 8 {
            // SAFETY: the level has F16C, and eight f16 and eight f32 are in bounds.
            unsafe {
                let narrow = from.cast::<x86::__m128i>().add(part).read_unaligned();
                wide.as_mut_ptr()
                    .cast::<x86::__m256>()
                    .add(part)
                    .write_unaligned(x86::_mm256_cvtph_ps(narrow));
            }
        }
        return wide;
    }
    // SAFETY: by the caller's promise.
    let stored = unsafe { from.cast::<[T; N]>().read_unaligned() };
    let mut lane = 0;
    while lane < N {
        wide[lane] = stored[lane].widen();
        lane += 1;
    }
    wide
}

/// # Safety
/// `to` has room for the line, and is aligned to one if `stream`. The processor has `LEVEL`.
#[inline(always)]
unsafe fn store<T: Stored, const N: usize, const LEVEL: u8>(to: *mut u8, line: [T; N], stream: bool) {
    // SAFETY: by the caller's promise; `line` is 64 bytes.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if stream {
            use std::mem::transmute_copy;
            match LEVEL {
                AVX512 => x86::_mm512_stream_si512(to.cast(), transmute_copy(&line)),
                AVX2 => {
                    let [low, high]: [x86::__m256i; 2] = transmute_copy(&line);
                    x86::_mm256_stream_si256(to.cast(), low);
                    x86::_mm256_stream_si256(to.add(32).cast(), high);
                }
                _ => {
                    let parts: [x86::__m128i; 4] = transmute_copy(&line);
                    (0..4).for_each(|part| x86::_mm_stream_si128(to.add(16 * part).cast(), parts[part]));
                }
            }
            return;
        }
        let _ = stream;
        to.cast::<[T; N]>().write_unaligned(line);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The conformance suite holds the widest level to plain loops; this holds the others to that one.
    #[test]
    fn every_level_and_store_gives_the_same_bits() {
        let inputs: Vec<Vec<u8>> = (1..4u32)
            .map(|seed| {
                (0..1000u32).map(|i| ((i + 7).wrapping_mul(seed * 0x0137_79b9) >> 9) as u8 & 0xbb).collect()
            })
            .collect();
        let pointers: Vec<_> = inputs.iter().map(|input| input.as_ptr()).collect();
        for (&dtype, &op) in
            DType::ALL.iter().flat_map(|dtype| ReduceOp::ALL.iter().map(move |op| (dtype, op)))
        {
            if op == ReduceOp::Avg && !dtype.is_float() {
                continue;
            }
            let result = |level, stream| {
                [1, 2, 3].map(|inputs| {
                    let mut output = vec![0u64; 125];
                    // SAFETY: all buffers have 1,000 bytes, and the level is at most the best.
                    unsafe {
                        select(dtype, op, level)(
                            &pointers[..inputs],
                            output.as_mut_ptr().cast(),
                            0..1000,
                            stream,
                        )
                    };
                    output
                })
            };
            for level in (0..=Level::best().0).map(Level) {
                assert_eq!(result(level, false), result(Level::best(), false), "{dtype} {op} {level:?}");
                assert_eq!(
                    result(level, true),
                    result(Level::best(), false),
                    "{dtype} {op} {level:?} streamed"
                );
            }
        }
    }

    #[test]
    fn bf16_rounds_as_the_half_crate_does() {
        for bits in (0..=u32::MAX).step_by(0x3fff).chain([0x3f80_8000, 0x3f81_8000, 0x7f7f_ffff]) {
            let wide = f32::from_bits(bits);
            assert_eq!(bf16::narrow(wide).to_bits(), bf16::from_f32(wide).to_bits(), "{bits:#x}");
        }
    }
}
