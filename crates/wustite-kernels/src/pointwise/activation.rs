//! Gated activations: `activation(gate) * up`.

use core::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};

use wustite_simt::math::{exp2, fma, recip, sigmoid};
use wustite_simt::{Bf16, Divisor, F16, Half, block, grid, kernel};

use super::Rows;
use crate::common::chunk::{Chunk, Eight, One};

pub const THREADS: u32 = 128;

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
    /// One if the next kernel may start only once this one has stored its results, and otherwise zero.
    pub crowded: u32,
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
fn gated<C: Chunk>(function: Function, gate: impl Fn(usize) -> f32, up: impl Fn(usize) -> f32) -> C {
    match function {
        Function::Silu => C::from_fn(|i| gate(i) * sigmoid(gate(i)) * up(i)),
        Function::Gelu => C::from_fn(|i| gate(i) * normal_cdf(gate(i)) * up(i)),
        Function::GeluTanh => C::from_fn(|i| gate(i) * normal_cdf_by_tanh(gate(i)) * up(i)),
    }
}

/// Each thread takes `CHUNKS` chunks of eight.
#[inline(always)]
fn activate<H: Half, const CHUNKS: usize>(params: &Params) {
    let chunk = |i: usize| (grid::block() * CHUNKS as u32 + i as u32) * THREADS + block::thread();
    grid::wait_for_previous();
    if params.crowded == 0 {
        grid::launch_dependents();
    }
    let mut inputs = [[[0; 4]; 2]; CHUNKS];
    for i in 0..CHUNKS {
        let (row, index) = params.row_chunks.div_rem(chunk(i));
        // Nothing is read twice, and going past L1 is 3% faster on large inputs.
        let load = |rows: &Rows| rows.row(row, 0).cast::<[u32; 4]>().offset(index).load_from_l2();
        if chunk(i) < params.chunks {
            inputs[i] = [load(&params.gate), load(&params.up)];
        }
    }
    for i in 0..CHUNKS {
        let (row, index) = params.row_chunks.div_rem(chunk(i));
        let element = |which: usize| move |j: usize| H::unpack(inputs[i][which % 2][j / 2 % 4])[j % 2];
        if chunk(i) < params.chunks {
            gated::<Eight<H>>(params.function, element(0), element(1)).store(params.output.row(row, 0), index);
        }
    }
    grid::launch_dependents();
}

#[inline(always)]
fn activate_one<H: Half>(params: &Params) {
    let element = grid::block() * THREADS + block::thread();
    let (row, index) = params.row_chunks.div_rem(element);
    grid::wait_for_previous();
    grid::launch_dependents();
    if element < params.chunks {
        let load = |rows: &Rows| One::<H>::load(rows.row(row, 0), index).get(0);
        let (gate, up) = (load(&params.gate), load(&params.up));
        gated::<One<H>>(params.function, |_| gate, |_| up).store(params.output.row(row, 0), index);
    }
}

kernel!(gated_bf16(Params), threads = THREADS, min_blocks = 12, activate::<Bf16, 1>);
kernel!(gated_f16(Params), threads = THREADS, min_blocks = 12, activate::<F16, 1>);
kernel!(gated_twice_bf16(Params), threads = THREADS, min_blocks = 10, activate::<Bf16, 2>);
kernel!(gated_twice_f16(Params), threads = THREADS, min_blocks = 10, activate::<F16, 2>);
kernel!(gated_scalar_bf16(Params), threads = THREADS, min_blocks = 12, activate_one::<Bf16>);
kernel!(gated_scalar_f16(Params), threads = THREADS, min_blocks = 12, activate_one::<F16>);

/// For one chunk a thread, for two, and for unaligned rows.
#[cfg(not(target_arch = "nvptx64"))]
pub static KERNELS: crate::Table<3, Params> = &[
    (wustite_simt::Format::Bf16, [&gated_bf16, &gated_twice_bf16, &gated_scalar_bf16]),
    (wustite_simt::Format::F16, [&gated_f16, &gated_twice_f16, &gated_scalar_f16]),
];
