//! FP8 E4M3, from its definition.

use std::sync::LazyLock;

/// A code's value. The one that stands for NaN gives 480.
pub fn e4m3(code: u8) -> f64 {
    let (exponent, fraction) = (i32::from(code >> 3 & 15), f64::from(code & 7) / 8.0);
    let size = if exponent == 0 { fraction / 64.0 } else { (1.0 + fraction) * f64::from(1 << exponent) / 128.0 };
    if code < 128 { size } else { -size }
}

static SIZES: LazyLock<Vec<f64>> = LazyLock::new(|| (0..0x7f).map(e4m3).collect());

/// The nearest code, or the even one of two.
pub fn e4m3_code(value: f64) -> u8 {
    if value.is_nan() {
        return 0xff;
    }
    let above = SIZES.partition_point(|&size| size < value.abs()).clamp(1, SIZES.len() - 1);
    let middle = (SIZES[above - 1] + SIZES[above]) / 2.0;
    let down = value.abs() < middle || value.abs() == middle && above % 2 == 1;
    (above - usize::from(down)) as u8 | if value.is_sign_negative() { 0x80 } else { 0 }
}

pub(super) fn widen(code: u8) -> f32 {
    SIZES.get(usize::from(code % 128)).map_or(f32::NAN, |&size| if code < 128 { size } else { -size } as f32)
}
