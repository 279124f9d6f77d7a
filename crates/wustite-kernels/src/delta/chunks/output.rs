//! Turns what a chunk's queries recalled into rows of the output, through the gated norm if the run has one.
//!
//! It arrives with a row for each value channel. `ldmatrix` transposes it, with its rows so chosen that each lane gets
//! eight neighbouring channels of a token, and four lanes get all of them.

use core::array::from_fn;

use wustite_simt::math::{fma, opaque, rsqrt};
use wustite_simt::{Accumulator, F16, Half, LINE_BYTES, N, Shared, copy, keep_rolled, mma, warp};

use super::fresh_lane;
use super::scan::{arrive_in_two, norm, parked_gates, read_record, recalled, stages};
use crate::common::ring::Slot;
use crate::delta::gates::quick_silu;
use crate::delta::params::{Matrix, Params};
use crate::delta::{CHUNK, DIM};

pub const WARPS: u32 = 4;
pub const RECALLED_BYTES: u32 = DIM * LINE_BYTES;
pub const PARKED_BYTES: u32 = 32 * WARPS * size_of::<Channels>() as u32;

/// A lane's channels of a token: eight of every 32.
type Channels = [[u32; 4]; 4];

/// Eight tokens of a channel. The swizzle keeps apart both eight neighbouring channels, which are stored together, and
/// the same pair from four runs of eight, which are loaded together.
#[inline(always)]
fn place(slot: Slot, channel: u32, octet: u32) -> Shared<[u32; 4]> {
    slot.bytes().offset(channel * LINE_BYTES).cast().offset(octet ^ (channel % 8) ^ (channel / 8 % 4 * 2))
}

/// Passes on the 16 channels of one of `update`'s warps.
#[inline(always)]
pub fn hand_over(slot: Slot, recalled: &Accumulator<N<CHUNK>>, warp: u32) {
    let lane = fresh_lane();
    slot.wait_empty();
    for (octet, sums) in recalled.iter().enumerate() {
        for half in 0..2 {
            let at = place(slot, 16 * warp + 8 * half as u32 + lane / 4, octet as u32);
            at.cast::<u32>().offset(lane % 4).store(F16::pack(sums[2 * half], sums[2 * half + 1]));
        }
    }
    arrive_in_two(slot.full());
}

#[inline(always)]
fn load_recalled(slot: Slot, octet: u32) -> Channels {
    let (matrix, row) = (warp::lane() / 8, warp::lane() % 8);
    let first = place(slot, row / 2 * 8 + 2 * matrix + row % 2, octet);
    from_fn(|run| mma::load_matrices_transposed(first.offset(run as u32 * 32 * LINE_BYTES / 16)))
}

#[inline(always)]
fn scaled<H: Half>(params: &Params, recalled: Channels) -> Channels {
    let scale = |pair: u32| H::pack(F16::unpack(pair)[0] * params.scale, F16::unpack(pair)[1] * params.scale);
    recalled.map(|pairs| pairs.map(scale))
}

#[inline(always)]
fn normed_and_gated<H: Half>(params: &Params, mut channels: Channels, z: Channels) -> Channels {
    let mut squares = [0.0; 2];
    for &pair in channels.as_flattened() {
        let [low, high] = F16::unpack(pair);
        squares = [fma(low, low, squares[0]), fma(high, high, squares[1])];
    }
    let squares = warp::reduce::<4>(squares[0] + squares[1], |a, b| a + b);
    let factor = params.scale * rsqrt(fma(squares, params.scale * params.scale * (1.0 / DIM as f32), params.epsilon));
    for run in 0..4 {
        let weights = norm().offset(warp::lane() % 4 * 8).offset(32 * run as u32).cast::<[f32; 4]>();
        let weights = [weights.load(), weights.offset(1).load()];
        for at in 0..4 {
            let (values, z) = (F16::unpack(channels[run][at]), H::unpack(z[run][at]));
            let gated = |i: usize| values[i] * factor * weights[at / 2][at % 2 * 2 + i] * quick_silu(z[i]);
            channels[run][at] = H::pack(gated(0), gated(1));
        }
    }
    channels
}

/// Each warp writes two octets of every chunk's tokens.
#[inline(always)]
pub fn write<H: Half>(params: &Params, warp: u32) {
    let (mut stages, mut outputs) = (stages(), recalled());
    loop {
        let stage = stages.take();
        stage.wait_full();
        let (request, head) = read_record(stage);
        stage.empty().arrive(1);
        if request.tokens == 0 {
            return;
        }
        // A later chunk's gates, which there will be no time to fetch from memory.
        let ahead = 2 * CHUNK + 16 * warp + warp::lane() / 2;
        if params.is_fused() && ahead < request.tokens {
            params.z.columns(head * DIM + warp::lane() % 2 * 64).row(request.first_token + ahead).prefetch();
        }
        // The second octet's gates would otherwise be waited for, and there are no registers for them yet.
        let parked = |run: usize| parked_gates().offset(32 * (4 * warp + run as u32) + warp::lane());
        if params.is_fused() {
            let token = request.first_token + (16 * warp + 8 + fresh_lane() / 4).min(request.tokens - 1);
            let first = params.z.columns(head * DIM + fresh_lane() % 4 * 8).row(token);
            (0..4).for_each(|run| copy::start(parked(run), first.offset(64 * run as u32), true));
            copy::commit();
        }
        let slot = outputs.take();
        for half in 0..opaque(2) {
            keep_rolled();
            let (octet, lane) = (2 * warp + half, fresh_lane());
            let (position, mut z) = (8 * octet + lane / 4, [[0; 4]; 4]);
            let token = request.first_token + position.min(request.tokens - 1);
            let run = |of: Matrix, run: usize| {
                of.columns(head * DIM + lane % 4 * 8).row(token).cast::<[u32; 4]>().offset(4 * run as u32)
            };
            if params.is_fused() && half == 0 {
                z = from_fn(|at| run(params.z, at).load_from_l2());
            } else if params.is_fused() {
                copy::wait::<0>();
                z = from_fn(|at| parked(at).load());
            }
            if half == 0 {
                slot.wait_full();
            }
            let recalled = load_recalled(slot, octet);
            if half == 1 {
                slot.empty().arrive(1);
            }
            let out = if params.is_fused() {
                normed_and_gated::<H>(params, recalled, z)
            } else {
                scaled::<H>(params, recalled)
            };
            if position < request.tokens {
                (0..4).for_each(|at| run(params.out, at).store(out[at]));
            }
        }
    }
}
