//! Arithmetic that rustc does not emit by itself. The transcendental functions are the hardware's
//! approximations, good to about two units in the last place of an `f32` unless noted.

pub use crate::raw::{and_or, cos, exp2, fma, log2, opaque, permute_bytes, recip, repeat_half, rough_tanh, rsqrt, sin};

/// `a / b`, or 0 when `b` is 0. The `/` operator would leave a call to the panic handler in the kernel.
#[inline(always)]
pub fn div(a: u32, b: u32) -> u32 {
    a.checked_div(b).unwrap_or(0)
}

/// `1 / (1 + e^-x)`.
#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    recip(1.0 + exp2(x * -core::f32::consts::LOG2_E))
}

/// `tanh(x)` with an absolute error near 1e-7. It takes two special functions, and [`rough_tanh`] one.
#[inline(always)]
pub fn tanh(x: f32) -> f32 {
    fma(-2.0, recip(exp2(x * (2.0 * core::f32::consts::LOG2_E)) + 1.0), 1.0)
}
