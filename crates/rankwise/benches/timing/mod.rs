//! What the benchmarks share.

/// The middle of `values`, which a noisy machine disturbs least.
pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
