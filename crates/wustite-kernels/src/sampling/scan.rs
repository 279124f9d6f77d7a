//! Summarises each group of logits. The grid is blocks of groups by rows.

use core::f32::consts::LOG2_E;

use wustite_simt::math::exp2;
use wustite_simt::{Bf16, F16, block, grid, kernel, warp};

use super::{GROUP, Params, key_of, load_logits, logit_of, setting, sharpness};
use crate::common::chunk::{Chunk, Eight, EightF32, One};

/// Groups in a block: one for each warp.
pub const BLOCK_GROUPS: u32 = 8;

#[inline(always)]
fn scan<Wide: Chunk, Narrow: Chunk>(params: &Params) {
    let (row, group) = (grid::block_y(), grid::block() * BLOCK_GROUPS + block::warp());
    let first = group * GROUP + warp::lane() * 8;
    grid::wait_for_previous();
    grid::launch_dependents();
    let temperature = setting(params.temperatures, row, 1.0);
    let logits = load_logits::<Wide, Narrow>(params, row, first);

    let (mut best, mut token) = (f32::NEG_INFINITY, first);
    for i in 0..8 {
        if logits[i] > best {
            (best, token) = (logits[i], first + i as u32);
        }
    }
    let largest = logit_of(warp::max_u32(key_of(best)));
    // A NaN or an infinite logit makes the sums NaN, which is how the next kernel learns of it.
    let origin = if largest == f32::NEG_INFINITY { 0.0 } else { largest };
    let mass = |sharpness: f32| {
        let mut sum = 0.0;
        for i in 0..8 {
            sum += exp2((logits[i] - origin) * sharpness);
        }
        warp::reduce::<32>(sum, |a, b| a + b)
    };
    let tempered = mass(sharpness(temperature));
    let plain = if params.logprobs.is_null() { 0.0 } else { mass(LOG2_E) };
    let writer = warp::ballot(best == largest).trailing_zeros();
    if warp::lane() == writer && group < params.groups {
        params.summaries.offset(row * params.groups + group).store([largest, f32::from_bits(token), tempered, plain]);
    }
}

kernel!(scan_bf16(Params), threads = 32 * BLOCK_GROUPS, min_blocks = 6, scan::<Eight<Bf16>, One<Bf16>>);
kernel!(scan_f16(Params), threads = 32 * BLOCK_GROUPS, min_blocks = 6, scan::<Eight<F16>, One<F16>>);
kernel!(scan_f32(Params), threads = 32 * BLOCK_GROUPS, min_blocks = 6, scan::<EightF32, f32>);
