//! The first launch: routing, the norm, and the gated product. A block has 16 outputs of one choice.
//!
//! That is two strips, with four warps over the depth of each. One warp routes while the others bring the token.
//! A strip that is one ordered segment has only one warp.

use wustite_simt::math::{div, fma};
use wustite_simt::{Global, Half, Shared, block, copy, grid, keep_rolled, warp};

use super::ordered::Segments;
use super::stream::Stream;
use super::{Params, RINGS_START, TABLE_START, THREADS, WARPS, quick, rings_end, token_end};
use crate::common::bricks::STRIP_ROWS;
use crate::common::chunk::{Chunk, Eight};
use crate::experts::matrix::Reader;
use crate::experts::norm;
use crate::experts::select::SKIPPED;

const SHARES: u32 = WARPS / 2;
/// The threads that bring the token.
const BRINGERS: u32 = 32 * norm::WARPS;
/// The norm's. The warp that routes waits there too, or racecheck would lose count of the block's later barriers.
const BARRIER: u32 = 1;

const _: () = assert!(BRINGERS + 32 == THREADS, "one warp routes");

/// Of this block's choice.
#[inline(always)]
pub(super) fn token_and_slot(params: &Params) -> (u32, u32) {
    let token = div(grid::block(), params.choices.slots);
    (token, grid::block() - token * params.choices.slots)
}

/// One warp waits for the previous kernel, and leaves the choice's expert in the table.
#[inline(always)]
pub(super) fn route(Params { choices, .. }: &Params, token: u32, slot: u32) {
    grid::wait_for_previous();
    // No sooner, so that the second launch may read the choices at once.
    grid::launch_dependents();
    let chosen = choices.choose(token, if slot < choices.top_k { slot + 1 } else { 0 });
    if warp::lane() == slot {
        Shared::at(TABLE_START).store(chosen.expert);
    }
}

/// One warp of the grid gives the verdict.
#[inline(always)]
pub(super) fn check_choices(params: &Params) {
    if block::warp() == WARPS - 1 && grid::block() == 0 && grid::block_y() == 0 && !params.status.0.is_null() {
        let is_rejected = warp::any(params.choices.report_faults(params.status, warp::lane(), 32));
        params.verdict.store(is_rejected as u32);
    }
}

/// A block's outputs. Each lane of its first warp has one row of the two strips.
pub(super) struct Outputs {
    expert: u32,
    row_scale: f32,
    bias: u32,
}

impl Outputs {
    /// None if the routing has skipped the choice.
    #[inline(always)]
    pub(super) fn of_block(params: &Params) -> Option<Self> {
        let expert = Some(Shared::<i32>::at(TABLE_START).load()).filter(|&expert| expert != SKIPPED)? as u32;
        let row = Self::first_row(params, warp::lane() / STRIP_ROWS) + warp::lane() % STRIP_ROWS;
        let (row_scale, bias) = if block::warp() == 0 { params.matrix.factors(expert, row) } else { (0.0, 0) };
        Some(Self { expert, row_scale, bias })
    }

    #[inline(always)]
    fn first_row(params: &Params, half: u32) -> u32 {
        match params.interleaved != 0 {
            true => (2 * grid::block_y() + half) * STRIP_ROWS,
            false => half * (params.matrix.rows / 2) + grid::block_y() * STRIP_ROWS,
        }
    }

    #[inline(always)]
    pub(super) fn strip(&self, params: &Params, half: u32) -> Global<u8> {
        params.matrix.strip(self.expert, Self::first_row(params, half))
    }

    /// The first warp gates its lanes' sums, and stores them times `factor`.
    #[inline(always)]
    pub(super) fn store<H: Half>(&self, params: &Params, sum: f32, factor: f32) {
        let (projected, row) = (fma(sum, self.row_scale, H::unpack(self.bias)[0]).to_bits(), warp::lane() % STRIP_ROWS);
        let lanes = if params.interleaved != 0 { [2 * row, 2 * row + 1] } else { [row, STRIP_ROWS + row] };
        let [gate, up] = lanes.map(|lane| f32::from_bits(warp::shuffle(projected, lane)));
        if warp::lane() < STRIP_ROWS {
            let gated = params.gated.offset(grid::block() as u64 * (params.matrix.rows / 2) as u64);
            let bits = H::pack(params.gate.apply(gate, up) * factor, 0.0) as u16;
            gated.offset(grid::block_y() * STRIP_ROWS + row).store(bits);
        }
    }
}

#[inline(always)]
pub fn up<R: Reader, const ORDERED: bool>(params: &Params) {
    let (matrix, stages, warp, (token, slot)) = (&params.matrix, params.stages, block::warp(), token_and_slot(params));
    let inputs = Shared::<u8>::at(rings_end(stages, matrix.step_bytes()));
    let token_factor = if ORDERED { 1.0 } else { R::TOKEN_FACTOR };
    if warp == 0 {
        route(params, token, slot);
        if !params.norm.weight.is_null() {
            block::barrier_meet(BARRIER, THREADS);
        }
    } else {
        bring_token::<R::Format>(params, token, token_factor, inputs.cast());
    }
    check_choices(params);
    block::sync();
    let Some(outputs) = Outputs::of_block(params) else { return };

    let (own_half, stream) = if ORDERED && !R::SCALES_STEPS {
        // Blocks differ in their two warps, so that those of a multiprocessor use all its schedulers.
        let steps = if warp / 2 == grid::block_y() % 2 { matrix.steps.get() } else { 0 };
        (warp % 2, Stream::deep(0..steps, warp % 2, stages, matrix.step_bytes()))
    } else {
        (warp / SHARES, Stream::share(matrix.steps.get(), warp % SHARES, SHARES, stages, matrix.step_bytes()))
    };
    let strip = outputs.strip(params, own_half);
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
    if warp == 0 {
        let (half, row) = (warp::lane() / STRIP_ROWS, warp::lane() % STRIP_ROWS);
        let sum =
            if ORDERED { segments(half).total::<R>(matrix, row) } else { quick::total(half * SHARES, SHARES, row) };
        outputs.store::<R::Format>(params, sum, token_factor);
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
        block::barrier_meet(BARRIER, THREADS);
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
