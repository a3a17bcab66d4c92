//! The arithmetic of each element type.

use bytemuck::Pod;
use half::{bf16, f16};

/// A type that reductions compute in.
pub(super) trait Number: Pod {
    fn add(self, other: Self) -> Self;
    fn mul(self, other: Self) -> Self;
    fn least(self, other: Self) -> Self;
    fn greatest(self, other: Self) -> Self;
    fn div(self, other: Self) -> Self;
    fn from_f64(value: f64) -> Self;
}

macro_rules! numbers {
    ($($ty:ty),*: |$a:ident, $b:ident| $add:expr, $mul:expr, $least:expr, $greatest:expr) => {$(
        impl Number for $ty {
            #[inline(always)]
            fn add(self, $b: Self) -> Self { let $a = self; $add }
            #[inline(always)]
            fn mul(self, $b: Self) -> Self { let $a = self; $mul }
            #[inline(always)]
            fn least(self, $b: Self) -> Self { let $a = self; $least }
            #[inline(always)]
            fn greatest(self, $b: Self) -> Self { let $a = self; $greatest }
            #[inline(always)]
            fn div(self, other: Self) -> Self { self / other }
            #[inline(always)]
            fn from_f64(value: f64) -> Self { value as Self }
        }

        impl Stored for $ty {
            type Wide = $ty;
            #[inline(always)]
            fn widen(self) -> Self { self }
            #[inline(always)]
            fn narrow(wide: Self) -> Self { wide }
        }
    )*};
}

numbers!(i8, u8, i32, u32, i64, u64: |a, b| a.wrapping_add(b), a.wrapping_mul(b), a.min(b), a.max(b));
// Not `f32::min`, which may give either of two zeros, and so other bits on other machines.
numbers!(f32, f64: |a, b| a + b, a * b, if (b < a) | a.is_nan() { b } else { a }, if (b > a) | a.is_nan() { b } else { a });

/// A type that buffers hold.
pub(super) trait Stored: Pod {
    type Wide: Number;
    /// Whether a sum can overflow `Wide` though the mean fits `Self`, so that a mean scales its inputs down.
    const SCALED: bool = false;
    /// Whether the processor's F16C instructions convert it.
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
    const F16: bool = false;
    fn widen(self) -> Self::Wide;
    fn narrow(wide: Self::Wide) -> Self;
}

impl Stored for f16 {
    type Wide = f32;
    const F16: bool = true;

    #[inline(always)]
    fn widen(self) -> f32 {
        self.to_f32()
    }

    #[inline(always)]
    fn narrow(wide: f32) -> f16 {
        f16::from_f32(wide)
    }
}

/// The conversions of `half` branch; these are the same, in a form that vectorises.
impl Stored for bf16 {
    type Wide = f32;
    const SCALED: bool = true;

    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    #[inline(always)]
    fn narrow(wide: f32) -> bf16 {
        let bits = wide.to_bits();
        let to_even = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
        bf16::from_bits(((if wide.is_nan() { bits | 0x40_0000 } else { to_even }) >> 16) as u16)
    }
}
