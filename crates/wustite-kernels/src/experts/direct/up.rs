//! The first launch: routing, the norm, and the gated product. A block has 16 outputs of one choice.
//!
//! That is two strips, with four warps over the depth of each. One warp routes while the others bring the token.
//! A strip that is one ordered segment has only one warp.

use wustite_simt::math::{div, fma};
use wustite_simt::{Half, Shared, block, copy, grid, keep_rolled, warp};

use super::ordered::Segments;
use super::stream::Stream;
use super::{Params, RINGS_START, TABLE_START, THREADS, WARPS, quick, rings_end, token_end};
use crate::common::bricks::STRIP_ROWS;
use crate::common::chunk::{Chunk, Eight};
use crate::experts::matrix::Reader;
use crate::experts::norm;
use crate::experts::select::SKIPPED;

const SHARES: u32 = WARPS / 2;
/// The threads that bring the token, and their barrier.
const BRINGERS: u32 = 32 * norm::WARPS;
const BARRIER: u32 = 1;

const _: () = assert!(BRINGERS + 32 == THREADS, "one warp routes");

#[inline(always)]
pub fn up<R: Reader, const ORDERED: bool>(params: &Params) {
    let (Params { choices, matrix, .. }, stages) = (params, params.stages);
    let (choice, warp, lane) = (grid::block(), block::warp(), warp::lane());
    let token = div(choice, choices.slots);
    let (slot, table) = (choice - token * choices.slots, Shared::<i32>::at(TABLE_START));
    let inputs = Shared::<u8>::at(rings_end(stages, matrix.step_bytes()));
    let token_factor = if ORDERED { 1.0 } else { R::TOKEN_FACTOR };
    if warp == 0 {
        grid::wait_for_previous();
        // No sooner, so that the second launch may read the choices at once.
        grid::launch_dependents();
        let chosen = choices.choose(token, if slot < choices.top_k { slot + 1 } else { 0 });
        if lane == slot {
            table.store(chosen.expert);
        }
    } else {
        bring_token::<R::Format>(params, token, token_factor, inputs.cast());
    }
    if warp == WARPS - 1 && choice == 0 && grid::block_y() == 0 && !params.status.0.is_null() {
        let is_rejected = warp::any(choices.report_faults(params.status, lane, 32));
        params.verdict.store(is_rejected as u32);
    }
    block::sync();
    if table.load() == SKIPPED {
        return;
    }

    let (expert, first_output, width) = (table.load() as u32, grid::block_y() * STRIP_ROWS, matrix.rows / 2);
    let first_row = |half: u32| match params.interleaved != 0 {
        true => 2 * first_output + half * STRIP_ROWS,
        false => half * width + first_output,
    };
    let (half, row) = (lane / STRIP_ROWS, lane % STRIP_ROWS);
    let (row_scale, bias) = if warp == 0 { matrix.factors(expert, first_row(half) + row) } else { (0.0, 0) };
    let (own_half, stream) = if ORDERED && !R::SCALES_STEPS {
        // Blocks differ in their two warps, so that those of a multiprocessor use all its schedulers.
        let steps = if warp / 2 == grid::block_y() % 2 { matrix.steps.get() } else { 0 };
        (warp % 2, Stream::deep(0..steps, warp % 2, stages, matrix.step_bytes()))
    } else {
        (warp / SHARES, Stream::share(matrix.steps.get(), warp % SHARES, SHARES, stages, matrix.step_bytes()))
    };
    let strip = matrix.strip(expert, first_row(own_half));
    let start = |step, stage| R::start(matrix, strip, step, stage);
    stream.prime(true, start);
    let inputs = |step: u32| inputs.offset(2 * R::STEP_INPUTS * step);
    let segments = |half: u32| Segments(Shared::at(token_end(matrix, stages))).after::<R>(matrix, half);
    if ORDERED {
        segments(own_half).sum::<R>(matrix, stream, start, |step, _| inputs(step));
    } else {
        quick::sum(stream, start, |step, stage| quick::multiply::<R>(matrix, step, stage, inputs(step)));
    }
    block::sync();
    if warp != 0 {
        return;
    }

    let sum = if ORDERED { segments(half).total::<R>(matrix, row) } else { quick::total(half * SHARES, SHARES, row) };
    let projected = fma(sum, row_scale, R::Format::unpack(bias)[0]).to_bits();
    let lanes = if params.interleaved != 0 { [2 * row, 2 * row + 1] } else { [row, STRIP_ROWS + row] };
    let [gate, up] = lanes.map(|lane| f32::from_bits(warp::shuffle(projected, lane)));
    if half == 0 {
        let place = params.gated.offset(choice as u64 * width as u64).offset(first_output + row);
        place.store(R::Format::pack(params.gate.apply(gate, up) * token_factor, 0.0) as u16);
    }
}

/// Leaves the token in shared memory, normalised and times `token_factor`. The rings hold the norm's weight.
#[inline(always)]
fn bring_token<H: Half>(params: &Params, token: u32, token_factor: f32, inputs: Shared<[u32; 4]>) {
    let (gains, has_norm) = (Shared::<[u32; 4]>::at(RINGS_START), !params.norm.weight.is_null());
    let (x, squares) = (params.rows.offset(token as u64 * params.row_stride), Shared::<f32>::at(0));
    if params.constant_weights != 0 {
        params.norm.weight.assume_constant();
    } else {
        grid::wait_for_previous();
    }
    if has_norm {
        for_each_chunk(params, |chunk| copy::start(gains.offset(chunk), params.norm.weight.offset(16 * chunk), true));
    }
    grid::wait_for_previous();
    for_each_chunk(params, |chunk| copy::start(inputs.offset(chunk), x.offset(16 * chunk), true));
    copy::commit();
    copy::wait::<0>();

    let load = |from: Shared<[u32; 4]>, chunk| Eight::<H>::from_bits(from.offset(chunk).load());
    if has_norm {
        let mut own = 0.0;
        for_each_chunk(params, |chunk| own = load(inputs, chunk).add_squares(own));
        squares.offset(block::thread() / 32).store(warp::reduce::<32>(own, |a, b| a + b));
        block::barrier_sync(BARRIER, BRINGERS);
        let factor = params.norm.factor(params.matrix.inputs, |warp| squares.offset(1 + warp).load());
        for_each_chunk(params, |chunk| {
            let (x, gains) = (load(inputs, chunk), load(gains, chunk));
            let normed = |i| params.norm.element(x, gains, factor, i) * token_factor;
            inputs.offset(chunk).store(Eight::<H>::from_fn(normed).bits());
        });
    } else if token_factor != 1.0 {
        let factors = H::pack(token_factor, token_factor);
        for_each_chunk(params, |chunk| {
            let place = inputs.offset(chunk);
            place.store(place.load().map(|pair| H::multiply_pairs(pair, factors)));
        });
    }
}

/// Of the token's chunks, those that are this thread's.
#[inline(always)]
fn for_each_chunk(params: &Params, mut visit: impl FnMut(u32)) {
    let mut chunk = block::thread() - (THREADS - BRINGERS);
    while chunk < params.matrix.inputs / 8 {
        keep_rolled();
        visit(chunk);
        chunk += BRINGERS;
    }
}
