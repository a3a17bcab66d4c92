//! Inputs, and what plain loops make of them.

use rankwise_core::{DType, Element, ReduceOp, bf16, f16};

use crate::Checked;

/// Well-mixed bits for element `index` of rank `rank`.
pub(crate) fn bits(rank: usize, index: usize) -> u64 {
    let word = (rank as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add(index as u64);
    let word = (word ^ word >> 31).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    word ^ word >> 29
}

pub(crate) trait Sample: Element {
    /// Integers cover their whole range, so that sums wrap. Floats are near 1 or -1, so that products stay finite.
    fn sample(bits: u64) -> Self;
    fn reduced(values: impl ExactSizeIterator<Item = Self>, op: ReduceOp) -> Self;
    /// Whether `self` is `expected`, up to the rounding of `size` terms in any order.
    fn matches(self, expected: Self, op: ReduceOp, size: usize) -> bool;

    fn input(rank: usize, len: usize) -> Vec<Self> {
        (0..len).map(|index| Self::sample(bits(rank, index))).collect()
    }

    fn operators() -> impl Iterator<Item = ReduceOp> {
        ReduceOp::ALL.iter().copied().filter(|&op| op != ReduceOp::Avg || DType::of::<Self>().is_float())
    }
}

macro_rules! integers {
    ($($ty:ty),*) => {$(
        impl Sample for $ty {
            fn sample(bits: u64) -> Self {
                bits as Self
            }

            fn reduced(values: impl ExactSizeIterator<Item = Self>, op: ReduceOp) -> Self {
                let step = |a: Self, b: Self| match op {
                    ReduceOp::Prod => a.wrapping_mul(b),
                    ReduceOp::Min => a.min(b),
                    ReduceOp::Max => a.max(b),
                    ReduceOp::Sum | ReduceOp::Avg => a.wrapping_add(b),
                };
                values.reduce(step).expect("there is a rank")
            }

            fn matches(self, expected: Self, _: ReduceOp, _: usize) -> bool {
                self == expected
            }
        }
    )*};
}

macro_rules! floats {
    ($($ty:ty: $from:expr),*) => {$(
        impl Sample for $ty {
            fn sample(bits: u64) -> Self {
                $from((0.75 + (bits >> 11) as f64 / 2f64.powi(54)) * if bits % 4 == 0 { -1.0 } else { 1.0 })
            }

            fn reduced(values: impl ExactSizeIterator<Item = Self>, op: ReduceOp) -> Self {
                let (size, values) = (values.len() as f64, values.map(f64::from));
                $from(match op {
                    ReduceOp::Sum => values.sum(),
                    ReduceOp::Prod => values.product(),
                    ReduceOp::Min => values.fold(f64::NAN, f64::min),
                    ReduceOp::Max => values.fold(f64::NAN, f64::max),
                    ReduceOp::Avg => values.sum::<f64>() / size,
                })
            }

            fn matches(self, expected: Self, op: ReduceOp, size: usize) -> bool {
                let slack = f64::from(<$ty>::EPSILON) * size as f64;
                match op {
                    ReduceOp::Min | ReduceOp::Max => self == expected,
                    _ => approx::relative_eq!(f64::from(self), f64::from(expected), epsilon = slack, max_relative = slack),
                }
            }
        }
    )*};
}

integers!(i8, u8, i32, u32, i64, u64);
floats!(f16: f16::from_f64, bf16: bf16::from_f64, f32: (|value| value as f32), f64: std::convert::identity);

/// Calls `$check::<T>($args)?` for each element type.
macro_rules! for_each_type {
    ($check:ident($($arg:expr),*)) => {{
        use rankwise_core::{bf16, f16};
        $crate::sample::for_each_type!(@each $check($($arg),*), i8, u8, i32, u32, i64, u64, f16, bf16, f32, f64);
    }};
    (@each $check:ident $args:tt, $($ty:ty),*) => { $($check::<$ty> $args?;)* };
}
pub(crate) use for_each_type;

/// Fails unless `got` is the reduction of `size` ranks' inputs, from element `first` on.
#[track_caller]
pub(crate) fn is_reduced<T: Sample>(
    what: &str,
    got: &[T],
    first: usize,
    op: ReduceOp,
    size: usize,
) -> Checked {
    for (index, &got) in got.iter().enumerate() {
        let expected = T::reduced((0..size).map(|rank| T::sample(bits(rank, first + index))), op);
        if !got.matches(expected, op, size) {
            return Err(format!("{what}: element {index} is {got:?}, but the {op} is {expected:?}").into());
        }
    }
    Ok(())
}

/// Fails unless `got` has the bits of `expected`.
#[track_caller]
pub(crate) fn same<T: bytemuck::Pod + std::fmt::Debug>(what: &str, got: &[T], expected: &[T]) -> Checked {
    if bytemuck::cast_slice::<T, u8>(got) == bytemuck::cast_slice::<T, u8>(expected) {
        return Ok(());
    }
    let differs = |&index: &usize| {
        got.get(index).map(bytemuck::bytes_of) != expected.get(index).map(bytemuck::bytes_of)
    };
    let index = (0..).find(differs).unwrap_or_default();
    Err(format!("{what}: element {index} is {:?}, but should be {:?}", got.get(index), expected.get(index))
        .into())
}
