//! Routing as a launch of its own: a warp for each token, and with a norm another beside it.

use wustite_simt::{Bf16, F16, Global, Half, block, grid, kernel, warp};

use super::choices::Choices;
use super::norm::Norm;

pub const TOKENS_IN_BLOCK: u32 = 4;

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Params {
    pub choices: Choices,
    /// Both have a dense row of slots for each token.
    pub experts: Global<i32>,
    pub weights: Global<f32>,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct NormParams {
    pub routing: Params,
    pub norm: Norm,
    pub x: Global<u8>,
    /// Dense rows.
    pub normed: Global<u16>,
    /// In bytes.
    pub x_stride: u32,
    pub inputs: u32,
}

/// For the tokens of block number `index`.
#[inline(always)]
pub(super) fn route(Params { choices, experts, weights }: &Params, index: u32) {
    let token = index * TOKENS_IN_BLOCK + block::warp();
    grid::wait_for_previous();
    grid::launch_dependents();
    if token >= choices.tokens {
        return;
    }
    let chosen = choices.choose(token, choices.top_k);
    let (weight, place) = (choices.weigh(token, chosen), token * choices.slots + warp::lane());
    if warp::lane() < choices.slots {
        experts.offset(place).store(chosen.expert);
        weights.offset(place).store(weight);
    }
}

#[inline(always)]
fn route_and_norm<H: Half>(params: &NormParams) {
    let Some(own) = block::warp().checked_sub(TOKENS_IN_BLOCK) else { return route(&params.routing, grid::block()) };
    let token = grid::block() * TOKENS_IN_BLOCK + own;
    if grid::block() == 0 && own == 0 && warp::lane() == 0 {
        params.norm.weight.prefetch_span(2 * params.inputs);
    }
    grid::wait_for_previous();
    if token < params.routing.choices.tokens {
        let x = params.x.offset(token as u64 * params.x_stride as u64);
        let normed = params.normed.offset(token as u64 * params.inputs as u64);
        params.norm.apply_by_warp::<H>(x, normed.cast(), params.inputs);
    }
}

kernel!(experts_route(Params), threads = 32 * TOKENS_IN_BLOCK, min_blocks = 1, |params| route(params, grid::block()));
kernel!(experts_route_norm_bf16(NormParams), threads = 64 * TOKENS_IN_BLOCK, min_blocks = 2, route_and_norm::<Bf16>);
kernel!(experts_route_norm_f16(NormParams), threads = 64 * TOKENS_IN_BLOCK, min_blocks = 2, route_and_norm::<F16>);

#[cfg(not(target_arch = "nvptx64"))]
pub static NORM_KERNELS: crate::Table<1, NormParams> =
    &[(wustite_simt::Format::Bf16, [&experts_route_norm_bf16]), (wustite_simt::Format::F16, [&experts_route_norm_f16])];
