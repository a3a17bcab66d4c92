//! Element types and reduction operators.

use std::any::TypeId;
use std::fmt;

use bytemuck::Pod;
use half::{bf16, f16};
use serde::{Deserialize, Serialize};

mod sealed {
    pub trait Sealed {}
}

/// A number type that can be reduced. Calls that only move data take any [`Pod`] type.
pub trait Element: Pod + Send + Sync + PartialOrd + fmt::Debug + sealed::Sealed {}

macro_rules! elements {
    ($($variant:ident $ty:ident),*) => {
        /// The element type of a call. Other plain-data types travel as bytes, and show as `U8`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[serde(rename_all = "lowercase")]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = concat!("`", stringify!($ty), "`")] $variant),*
        }

        impl DType {
            /// Every element type.
            pub const ALL: &[DType] = &[$(DType::$variant),*];

            /// The type that `T` travels as.
            #[inline]
            pub fn of<T: Pod>() -> DType {
                $(if TypeId::of::<T>() == TypeId::of::<$ty>() { return DType::$variant; })*
                DType::U8
            }

            /// The bytes of one element.
            #[inline]
            pub fn size(self) -> usize {
                match self { $(DType::$variant => size_of::<$ty>()),* }
            }
        }

        impl fmt::Display for DType {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self { $(DType::$variant => stringify!($ty)),* })
            }
        }

        $(impl sealed::Sealed for $ty {} impl Element for $ty {})*
    };
}

elements!(I8 i8, U8 u8, I32 i32, U32 u32, I64 i64, U64 u64, F16 f16, Bf16 bf16, F32 f32, F64 f64);

impl DType {
    /// Whether this is a floating-point type.
    #[inline]
    pub fn is_float(self) -> bool {
        matches!(self, DType::F16 | DType::Bf16 | DType::F32 | DType::F64)
    }
}

/// How the ranks' elements are combined.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ReduceOp {
    /// The sum. Integers wrap.
    Sum,
    /// The product. Integers wrap.
    Prod,
    /// The least value. NaN loses to any number.
    Min,
    /// The greatest value. NaN loses to any number.
    Max,
    /// The mean, for floating-point types only.
    Avg,
}

impl ReduceOp {
    /// Every operator.
    pub const ALL: &[ReduceOp] = &[Self::Sum, Self::Prod, Self::Min, Self::Max, Self::Avg];
}

impl fmt::Display for ReduceOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
