//! Routing in the launch that rounds the tokens to FP8, which saves a small step the wait for one more launch.

use wustite_simt::{Bf16, F16, Half, block, grid, kernel};

use super::route::{self, TOKENS_IN_BLOCK};
use crate::common::rounding::{self, THREADS};

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Params {
    pub routing: route::Params,
    pub rounding: rounding::Params,
    /// The blocks that round come first, and the others route.
    pub rounding_blocks: u64,
}

#[inline(always)]
fn route_or_round<H: Half, const NORM: bool>(params: &Params) {
    match grid::block().checked_sub(params.rounding_blocks as u32) {
        None => rounding::quantize::<H, NORM>(&params.rounding),
        Some(index) if block::warp() < TOKENS_IN_BLOCK => route::route(&params.routing, index),
        Some(_) => {}
    }
}

kernel!(experts_route_round_bf16(Params), threads = THREADS, min_blocks = 2, route_or_round::<Bf16, false>);
kernel!(experts_route_round_f16(Params), threads = THREADS, min_blocks = 2, route_or_round::<F16, false>);
kernel!(experts_route_round_norm_bf16(Params), threads = THREADS, min_blocks = 2, route_or_round::<Bf16, true>);
kernel!(experts_route_round_norm_f16(Params), threads = THREADS, min_blocks = 2, route_or_round::<F16, true>);

/// Without the norm, and with it.
#[cfg(not(target_arch = "nvptx64"))]
pub static KERNELS: crate::Table<2, Params> = &[
    (wustite_simt::Format::Bf16, [&experts_route_round_bf16, &experts_route_round_norm_bf16]),
    (wustite_simt::Format::F16, [&experts_route_round_f16, &experts_route_round_norm_f16]),
];
