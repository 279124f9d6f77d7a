//! The accuracy contract. Each measure is that of the worst row, against f64 on the same rounded inputs.

use anyhow::{Context, Result, ensure};
use wustite::DType;

use super::Lab;

/// Attention and GEMM: relative L2 error in every row.
pub const ROW_L2: f64 = 1e-2;
/// Absolute error of a log-sum-exp.
pub const LSE: f64 = 5e-3;
/// Pointwise operators in a 16-bit type: units in the last place of the row's largest value.
pub const ULPS: f64 = 2.0;
/// Pointwise operators in F32: error over the row's largest value.
pub const F32_RELATIVE: f64 = 1e-5;

/// For oracles: `x` times the start of `w`. Sums side by side are several times as quick as one.
pub fn dot<T: Copy + Into<f64>>(x: &[f64], w: &[T]) -> f64 {
    let ((xs, x_rest), (ws, w_rest), mut sums) = (x.as_chunks::<8>(), w[..x.len()].as_chunks::<8>(), [0.0; 8]);
    // No iterator in the inner loop, which a development build would not inline.
    for (x, w) in xs.iter().zip(ws) {
        let mut at = 0;
        while at < 8 {
            sums[at] += x[at] * w[at].into();
            at += 1;
        }
    }
    sums.iter().sum::<f64>() + x_rest.iter().zip(w_rest).map(|(x, &w)| x * w.into()).sum::<f64>()
}

/// The gap between neighbouring values of a 16-bit type, at `magnitude`.
fn unit_in_last_place(dtype: DType, magnitude: f64) -> f64 {
    let (fraction_bits, least_exponent) = if dtype == DType::BF16 { (7.0, -126.0) } else { (10.0, -14.0) };
    (magnitude.log2().floor().max(least_exponent) - fraction_bits).exp2()
}

/// Zero for equal values, infinite ones included. A NaN is infinitely wrong.
fn distance(actual: f32, expected: f64) -> f64 {
    let distance = if actual as f64 == expected { 0.0 } else { (actual as f64 - expected).abs() };
    if distance.is_nan() { f64::INFINITY } else { distance }
}

fn ratio(error: f64, scale: f64) -> f64 {
    if error == 0.0 || error.is_infinite() { error } else { error / scale }
}

fn row_l2(actual: &[f32], expected: &[f64]) -> f64 {
    let error: f64 = actual.iter().zip(expected).map(|(&a, &e)| distance(a, e).powi(2)).sum();
    ratio(error, expected.iter().map(|e| e * e).sum()).sqrt()
}

fn row_pointwise(dtype: DType, actual: &[f32], expected: &[f64]) -> f64 {
    let error = actual.iter().zip(expected).map(|(&a, &e)| distance(a, e)).fold(0.0, f64::max);
    let largest = expected.iter().map(|e| e.abs()).fold(0.0, f64::max);
    ratio(error, if dtype == DType::F32 { largest } else { unit_in_last_place(dtype, largest) })
}

impl Lab {
    fn check_worst_row(
        &mut self,
        what: &str,
        (actual, expected, width): (&[f32], &[f64], usize),
        measure: impl Fn(&[f32], &[f64]) -> f64,
        limit: f64,
    ) -> Result<()> {
        ensure!(actual.len() == expected.len(), "{what} has {} elements, not {}", actual.len(), expected.len());
        let errors = actual.chunks(width).zip(expected.chunks(width)).map(|(a, e)| measure(a, e));
        let (row, error) = errors.enumerate().min_by(|a, b| b.1.abs().total_cmp(&a.1.abs())).unwrap_or((0, 0.0));
        self.check(what, error, limit).with_context(|| {
            let shown = row * width..row * width + width.min(4);
            format!("row {row} starts {:?} and should start {:?}", &actual[shown.clone()], &expected[shown])
        })
    }

    /// Checks the result of attention or a GEMM. A row that should be zero must be exactly zero.
    pub fn check_l2(&mut self, what: &str, actual: &[f32], expected: &[f64], width: usize) -> Result<()> {
        self.check_l2_within(what, actual, expected, width, ROW_L2)
    }

    /// The same, for an operator whose contract has a limit of its own.
    pub fn check_l2_within(
        &mut self,
        what: &str,
        actual: &[f32],
        expected: &[f64],
        width: usize,
        limit: f64,
    ) -> Result<()> {
        self.check_worst_row(what, (actual, expected, width), row_l2, limit)
    }

    /// Checks the result of a norm, RoPE or an activation.
    pub fn check_pointwise(
        &mut self,
        what: &str,
        dtype: DType,
        actual: &[f32],
        expected: &[f64],
        width: usize,
    ) -> Result<()> {
        let limit = if dtype == DType::F32 { F32_RELATIVE } else { ULPS };
        self.check_worst_row(what, (actual, expected, width), |a, e| row_pointwise(dtype, a, e), limit)
    }

    /// Checks each element's absolute error, as for [`LSE`]. An infinity must be met exactly.
    pub fn check_absolute(&mut self, what: &str, actual: &[f32], expected: &[f64], limit: f64) -> Result<()> {
        self.check_worst_row(what, (actual, expected, 1), |a, e| distance(a[0], e[0]), limit)
    }

    /// Checks that values are equal, where a NaN equals a NaN.
    pub fn check_equal(&mut self, what: &str, actual: &[f32], expected: &[f32]) -> Result<()> {
        ensure!(actual.len() == expected.len(), "{what} has {} elements, not {}", actual.len(), expected.len());
        let differs = |&i: &usize| actual[i] != expected[i] && !(actual[i].is_nan() && expected[i].is_nan());
        let first = (0..actual.len()).find(differs);
        self.check(what, (0..actual.len()).filter(differs).count() as f64, 0.0).with_context(|| {
            first.map_or(String::new(), |i| format!("element {i} is {}, not {}", actual[i], expected[i]))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_nan_or_a_nonzero_empty_row_never_passes() {
        assert_eq!(row_l2(&[f32::NAN, 1.0], &[1.0, 1.0]), f64::INFINITY);
        assert_eq!(row_l2(&[1e-20], &[0.0]), f64::INFINITY);
        assert_eq!(row_l2(&[0.0], &[0.0]), 0.0);
        assert_eq!(row_pointwise(DType::BF16, &[1.0, f32::NAN], &[1.0, 0.0]), f64::INFINITY);
    }

    #[test]
    fn units_are_those_of_the_largest_value() {
        assert_eq!(row_pointwise(DType::BF16, &[3.0, 1.0 / 32.0], &[3.0, 0.0]), 2.0);
        assert_eq!(row_pointwise(DType::F16, &[1.0, 1.0 / 1024.0], &[1.0, 0.0]), 1.0);
    }
}
