//! `sigmoid(gate) * up`, over rows that two indices find. It gates attention's output, whose gates lie between the
//! heads of Q.

use wustite_simt::math::sigmoid;
use wustite_simt::{Bf16, Divisor, F16, block, grid, kernel};

use super::Rows;
use super::activation::THREADS;
use crate::common::chunk::{Chunk, Eight, One};

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Params {
    pub gate: Rows,
    pub up: Rows,
    pub output: Rows,
    pub row_chunks: Divisor,
    /// Rows for each outer index.
    pub heads: Divisor,
    pub chunks: u32,
}

#[inline(always)]
fn gate_chunk<C: Chunk>(params: &Params) {
    let chunk = grid::block() * THREADS + block::thread();
    let (row, index) = params.row_chunks.div_rem(chunk);
    let (token, head) = params.heads.div_rem(row);
    // At once, so that the next product's weights are on their way while attention still runs.
    grid::launch_dependents();
    grid::wait_for_previous();
    if chunk < params.chunks {
        let (gate, up) = (C::load(params.gate.row(token, head), index), C::load(params.up.row(token, head), index));
        C::from_fn(|i| sigmoid(gate.get(i)) * up.get(i)).store(params.output.row(token, head), index);
    }
}

kernel!(sigmoid_bf16(Params), threads = THREADS, min_blocks = 12, gate_chunk::<Eight<Bf16>>);
kernel!(sigmoid_f16(Params), threads = THREADS, min_blocks = 12, gate_chunk::<Eight<F16>>);
kernel!(sigmoid_scalar_bf16(Params), threads = THREADS, min_blocks = 12, gate_chunk::<One<Bf16>>);
kernel!(sigmoid_scalar_f16(Params), threads = THREADS, min_blocks = 12, gate_chunk::<One<F16>>);

/// For aligned rows, and for others.
#[cfg(not(target_arch = "nvptx64"))]
pub static KERNELS: crate::Table<2, Params> = &[
    (wustite_simt::Format::Bf16, [&sigmoid_bf16, &sigmoid_scalar_bf16]),
    (wustite_simt::Format::F16, [&sigmoid_f16, &sigmoid_scalar_f16]),
];
