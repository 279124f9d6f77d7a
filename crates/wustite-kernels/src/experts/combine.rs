//! Adds up each token's sorted rows, in the order of its slots. A thread has eight outputs.

use core::array::from_fn;

use wustite_simt::math::fma;
use wustite_simt::{Bf16, Divisor, F16, Global, Half, block, grid, keep_rolled, kernel};

use super::select::SKIPPED;
use crate::common::chunk::{Chunk, Eight};

pub const THREADS: u32 = 256;
/// Rows that a thread has in flight: at once for up to eight choices and a shared expert.
const BATCH: usize = 9;

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Params {
    /// Dense, sorted rows.
    pub results: Global<[u32; 4]>,
    /// Each choice's row, or `SKIPPED`, and its weight.
    pub rows: Global<i32>,
    pub weights: Global<f32>,
    /// The sort's.
    pub summary: Global<[u32; 2]>,
    pub y: Global<u8>,
    /// In bytes.
    pub y_stride: u64,
    pub row_chunks: Divisor,
    pub tokens: u32,
    pub slots: u32,
    pub scale: f32,
    pub accumulate: u32,
    /// Equal captures must be equal to the byte.
    pub padding: u32,
}

#[inline(always)]
fn combine<H: Half>(params: &Params) {
    let (token, chunk) = params.row_chunks.div_rem(grid::block() * THREADS + block::thread());
    grid::wait_for_previous();
    grid::launch_dependents();
    if token >= params.tokens {
        return;
    }
    let (y, [_, is_rejected]) = (params.y.offset(token as u64 * params.y_stride), params.summary.load());
    let old = if params.accumulate != 0 { Eight::<H>::load(y, chunk) } else { Eight::ZERO };
    let (mut sums, mut first) = ([0.0; 8], 0);
    while first < params.slots {
        keep_rolled();
        let choice = |i: usize| token * params.slots + (first + i as u32).min(params.slots - 1);
        let rows: [i32; BATCH] = from_fn(|i| params.rows.offset(choice(i)).load());
        let weights: [f32; BATCH] = from_fn(|i| params.weights.offset(choice(i)).load());
        let counts = |i: usize| first + (i as u32) < params.slots && rows[i] != SKIPPED;
        let row = |i: usize| params.results.offset(rows[i] as u64 * params.row_chunks.get() as u64).cast();
        let results: [_; BATCH] = from_fn(|i| if counts(i) { Eight::<H>::load(row(i), chunk) } else { Eight::ZERO });
        for i in 0..BATCH {
            let weight = if counts(i) { weights[i] } else { 0.0 };
            sums = from_fn(|element| fma(results[i].get(element), weight, sums[element]));
        }
        first += BATCH as u32;
    }
    if is_rejected == 0 {
        Eight::<H>::from_fn(|element| fma(sums[element % 8], params.scale, old.get(element))).store(y, chunk);
    }
}

kernel!(experts_combine_bf16(Params), threads = THREADS, min_blocks = 3, combine::<Bf16>);
kernel!(experts_combine_f16(Params), threads = THREADS, min_blocks = 3, combine::<F16>);

#[cfg(not(target_arch = "nvptx64"))]
pub static KERNELS: crate::Table<1, Params> =
    &[(wustite_simt::Format::Bf16, [&experts_combine_bf16]), (wustite_simt::Format::F16, [&experts_combine_f16])];
