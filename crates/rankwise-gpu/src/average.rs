//! Means of half-precision values that do not overflow.
//!
//! The vendors' `Avg` multiplies each input by 1/n, rounded to the nearest half, and adds up in halves. Where
//! that rounds up, as 1/3 does in bf16, the mean of large values becomes infinite. So this finds the largest
//! factor up to 1/n with which the mean of the type's greatest value stays finite.

use rankwise_core::{DType, bf16, f16};

macro_rules! factor {
    ($half:ty, $ranks:expr) => {{
        let fits = |factor: &$half| {
            let sum = (0..$ranks).fold(<$half>::ZERO, |sum, _| sum + <$half>::MAX * *factor);
            factor.to_f64() * $ranks as f64 <= 1.0 && sum.is_finite()
        };
        (0..=<$half>::from_f64(1.0 / $ranks as f64).to_bits())
            .rev()
            .map(<$half>::from_bits)
            .find(fits)
            .map_or(0, <$half>::to_bits)
    }};
}

/// The bits of the factor for a mean over `ranks` ranks, where the vendor's own will not do.
pub(crate) fn factor(dtype: DType, ranks: usize) -> Option<u16> {
    match dtype {
        _ if ranks.is_power_of_two() => None,
        DType::F16 => Some(factor!(f16, ranks)),
        DType::Bf16 => Some(factor!(bf16, ranks)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_factor_is_just_under_the_true_one() {
        assert_eq!(factor(DType::Bf16, 3).map(|bits| bf16::from_bits(bits).to_f64()), Some(0.33203125));
        for ranks in (3..=24).filter(|ranks: &usize| !ranks.is_power_of_two()) {
            let share = f16::from_bits(factor(DType::F16, ranks).unwrap()).to_f64() * ranks as f64;
            assert!((0.99..=1.0).contains(&share), "{ranks} ranks give {share}");
        }
    }
}
