//! Gated activations: `activation(gate) * up`.

use core::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};

use wustite_simt::math::{exp2, fma, recip};
use wustite_simt::{Bf16, Divisor, F16, block, grid, kernel};

use super::Rows;
use crate::common::chunk::{Chunk, Eight, One};

/// Each thread takes one chunk.
pub const THREADS: u32 = 256;

#[repr(u32)]
#[derive(Clone, Copy, Debug)]
pub enum Function {
    Silu,
    Gelu,
    GeluTanh,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Params {
    pub gate: Rows,
    pub up: Rows,
    pub output: Rows,
    pub row_chunks: Divisor,
    pub chunks: u32,
    pub function: Function,
    /// Zero, so that equal launches have equal bytes.
    pub padding: u32,
}

#[inline(always)]
fn sigmoid(x: f32) -> f32 {
    recip(1.0 + exp2(x * -LOG2_E))
}

/// The normal distribution function, from a Chebyshev fit of `erfc` (Numerical Recipes, 6.2) whose *relative*
/// error is 1.2e-7, so that the negative tail is right too.
#[inline(always)]
fn normal_cdf(x: f32) -> f32 {
    #[allow(clippy::excessive_precision, reason = "as published")]
    const FIT: [f32; 10] = [
        0.17087277,
        -0.82215223,
        1.48851587,
        -1.13520398,
        0.27886807,
        -0.18628806,
        0.09678418,
        0.37409196,
        1.00002368,
        -1.26551223,
    ];
    let z = x.abs() * FRAC_1_SQRT_2;
    let t = recip(fma(0.5, z, 1.0));
    let mut exponent = FIT[0];
    for i in 1..FIT.len() {
        exponent = fma(exponent, t, FIT[i]);
    }
    let tail = 0.5 * t * exp2(fma(-z, z, exponent) * LOG2_E);
    if x < 0.0 { tail } else { 1.0 - tail }
}

#[inline(always)]
fn normal_cdf_by_tanh(x: f32) -> f32 {
    const SLOPE: f32 = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
    sigmoid(x * fma(x * x, SLOPE * 0.044715, SLOPE))
}

#[inline(always)]
fn gated<C: Chunk>(gate: C, up: C, fraction: impl Fn(f32) -> f32) -> C {
    C::from_fn(|i| gate.get(i) * fraction(gate.get(i)) * up.get(i))
}

#[inline(always)]
fn activate<C: Chunk>(params: &Params) {
    let chunk = grid::block() * THREADS + block::thread();
    let (row, index) = params.row_chunks.div_rem(chunk);
    grid::wait_for_previous();
    grid::launch_dependents();
    if chunk < params.chunks {
        let (gate, up) = (C::load(params.gate.row(row, 0), index), C::load(params.up.row(row, 0), index));
        let result = match params.function {
            Function::Silu => gated(gate, up, sigmoid),
            Function::Gelu => gated(gate, up, normal_cdf),
            Function::GeluTanh => gated(gate, up, normal_cdf_by_tanh),
        };
        result.store(params.output.row(row, 0), index);
    }
}

kernel!(gated_bf16(Params), threads = THREADS, min_blocks = 6, activate::<Eight<Bf16>>);
kernel!(gated_f16(Params), threads = THREADS, min_blocks = 6, activate::<Eight<F16>>);
kernel!(gated_scalar_bf16(Params), threads = THREADS, min_blocks = 6, activate::<One<Bf16>>);
kernel!(gated_scalar_f16(Params), threads = THREADS, min_blocks = 6, activate::<One<F16>>);
