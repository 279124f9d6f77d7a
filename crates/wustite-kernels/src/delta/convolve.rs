//! The convolution alone. A warp takes one head of a short request or of a chunk.

use wustite_simt::{Bf16, F16, Half, block, grid, kernel, math};

use super::CHUNK;
use super::gates::silu;
use super::params::Params;
use super::request::{CONTINUES, Request};
use super::window::{Channels, Four, narrow};

pub const WARPS: u32 = 4;
pub const BLOCKS_PER_SM: u32 = 8;
/// Tokens that are loaded at once.
const RUN: usize = 4;

#[inline(always)]
fn convolve<H: Half>(params: &Params) {
    grid::wait_for_previous();
    grid::launch_dependents();
    let (counts, heads) = (params.counts(), 2 * params.key_heads.get() + params.value_heads.get());
    let mut item = grid::block() * WARPS + block::warp();
    while item < (counts.chunks + counts.short) * heads {
        let index = math::div(item, heads);
        let is_chunk = index < counts.chunks;
        let request = match is_chunk {
            true => Request::load(params.lists.chunks, index),
            false => Request::load(params.lists.short, index - counts.chunks),
        };
        // The three parts lie side by side, and so count as heads of the first.
        let channels = Channels::new(params, 0, item - index * heads);
        let (out, tokens) = (params.out.columns(channels.index), request.tokens.min(if is_chunk { CHUNK } else { !0 }));
        let mut position = 0;
        while position < tokens {
            let outputs = channels.load::<H, RUN>(params, request, position, silu);
            for &output in &outputs {
                if position < tokens {
                    out.row(request.first_token + position).cast::<Four>().store(narrow::<H>(output));
                }
                position += 1;
            }
        }
        if request.source != CONTINUES {
            channels.keep_history(params, request);
        }
        item += grid::blocks() * WARPS;
    }
}

kernel!(delta_convolve_bf16(Params), threads = 32 * WARPS, min_blocks = BLOCKS_PER_SM, convolve::<Bf16>);
kernel!(delta_convolve_f16(Params), threads = 32 * WARPS, min_blocks = BLOCKS_PER_SM, convolve::<F16>);

#[cfg(not(target_arch = "nvptx64"))]
pub static KERNELS: crate::Table<1, Params> =
    &[(wustite_simt::Format::Bf16, [&delta_convolve_bf16]), (wustite_simt::Format::F16, [&delta_convolve_f16])];
