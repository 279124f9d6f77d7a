//! The second launch: the down product and the weighted sum. A block has 16 outputs of one token.
//!
//! Its experts' strips, end to end, are one long depth for the warps to share. The first launch lets it start only
//! when all earlier kernels are done, so it routes again and loads its weights before it waits.

use core::marker::PhantomData;

use wustite_simt::math::fma;
use wustite_simt::{Global, Half, Shared, block, copy, grid, keep_rolled, warp};

use super::ordered::Segments;
use super::stream::Stream;
use super::{MAX_SLOTS, Params, STEP_INPUT_BYTES, TABLE_START, THREADS, WARPS, factors_end, quick, rings_end};
use crate::common::bricks::STRIP_ROWS;
use crate::experts::matrix::{Matrix, Reader};
use crate::experts::select::SKIPPED;

/// One of the token's slots that is not skipped: its expert, its number, the bits of its weight, and a spare word.
#[inline(always)]
pub(super) fn part(index: u32) -> Shared<[u32; 4]> {
    Shared::at(TABLE_START).offset(index)
}

#[inline(always)]
pub(super) fn slot_of(index: u32) -> u32 {
    part(index).cast::<u32>().offset(1).load()
}

/// Lists the token's parts, with their weights times `scale`, and returns their number.
#[inline(always)]
pub(super) fn list_parts(Params { choices, matrix, .. }: &Params, token: u32, scale: f32) -> u32 {
    let count = part(MAX_SLOTS).cast::<u32>();
    choices.assume_constant();
    [matrix.w, matrix.row_scales.cast(), matrix.bias.cast()].into_iter().for_each(|array| array.assume_constant());
    if block::warp() == 0 {
        let chosen = choices.choose(token, choices.top_k);
        let (weight, taken) = (choices.weigh(token, chosen), warp::ballot(chosen.expert != SKIPPED));
        if chosen.expert != SKIPPED {
            let index = (taken & ((1 << warp::lane()) - 1)).count_ones();
            part(index).store([chosen.expert as u32, warp::lane(), (weight * scale).to_bits(), 0]);
        }
        count.store(taken.count_ones());
    }
    block::sync();
    count.load()
}

/// Of all the rows of all the parts, those that are this thread's.
#[inline(always)]
fn for_each_entry(parts: u32, visit: impl Fn(u32)) {
    let mut entry = block::thread();
    while entry < parts * STRIP_ROWS {
        keep_rolled();
        visit(entry);
        entry += THREADS;
    }
}

/// The steps count through the parts' strips.
#[inline(always)]
pub(super) fn start_weights<R: Reader>(matrix: &Matrix, step: u32, stage: Shared<u8>) {
    let (index, step) = matrix.steps.div_rem(step);
    R::start(matrix, matrix.strip(part(index).load()[0], grid::block_y() * STRIP_ROWS), step, stage);
}

/// Gives each row of each part its scale and its bias, and if `weighs` both times the part's weight.
#[inline(always)]
pub(super) fn load_factors<H: Half>(matrix: &Matrix, factors: Shared<[f32; 2]>, parts: u32, weighs: bool) {
    for_each_entry(parts, |entry| {
        let [expert, _, weight, _] = part(entry / STRIP_ROWS).load();
        let (scale, bias) = matrix.factors(expert, grid::block_y() * STRIP_ROWS + entry % STRIP_ROWS);
        let weight = if weighs { f32::from_bits(weight) } else { 1.0 };
        factors.offset(entry).store([scale, H::unpack(bias)[0]].map(|factor| factor * weight));
    });
    block::sync();
}

/// The weighted sum of this thread's row, as the grouped product and `combine` give it: each part's result is rounded
/// first. That takes the place of the part's `factors`. `sum_of` is given a part and a row.
#[inline(always)]
pub(super) fn combine<H: Half>(factors: Shared<[f32; 2]>, parts: u32, sum_of: impl Fn(u32, u32) -> f32) -> f32 {
    for_each_entry(parts, |entry| {
        let sum = sum_of(entry / STRIP_ROWS, entry % STRIP_ROWS);
        let ([scale, bias], [_, _, weight, _]) = (factors.offset(entry).load(), part(entry / STRIP_ROWS).load());
        let result = H::unpack(H::pack(fma(sum, scale, bias), 0.0))[0];
        factors.offset(entry).store([result, f32::from_bits(weight)]);
    });
    block::sync();
    (0..parts).fold(0.0, |sum, index| {
        let [result, weight] = factors.offset(index * STRIP_ROWS + block::thread() % STRIP_ROWS).load();
        fma(result, weight, sum)
    })
}

/// The element of `y` that each of a block's first 16 threads has.
pub(super) struct Output<H> {
    place: Global<u16>,
    /// What the result is added to.
    old: u32,
    verdict: u32,
    format: PhantomData<H>,
}

impl<H: Half> Output<H> {
    #[inline(always)]
    pub(super) fn load(params: &Params, token: u32) -> Self {
        let row = params.rows.offset(token as u64 * params.row_stride).cast::<u16>();
        let (place, stores) =
            (row.offset(grid::block_y() * STRIP_ROWS + block::thread()), block::thread() < STRIP_ROWS);
        let old = if stores && params.accumulate != 0 { place.load_from_l2() as u32 } else { 0 };
        let verdict = if stores && !params.status.0.is_null() { params.verdict.load_from_l2() } else { 0 };
        Self { place, old, verdict, format: PhantomData }
    }

    /// Stores `sum` times `scale`, plus the old value.
    #[inline(always)]
    pub(super) fn store(&self, sum: f32, scale: f32) {
        if block::thread() < STRIP_ROWS && self.verdict == 0 {
            self.place.store(H::pack(fma(sum, scale, H::unpack(self.old)[0]), 0.0) as u16);
        }
    }
}

#[inline(always)]
pub fn down<R: Reader, const ORDERED: bool>(params: &Params) {
    let (Params { choices, matrix, .. }, stages) = (params, params.stages);
    let (token, thread, lane) = (grid::block(), block::thread(), warp::lane());
    let parts = list_parts(params, token, if ORDERED { 1.0 } else { params.scale });
    let (steps, stage_bytes) = (parts * matrix.steps.get(), matrix.step_bytes() + STEP_INPUT_BYTES);

    let start_inputs = |step, stage: Shared<u8>| {
        let (index, step) = matrix.steps.div_rem(step);
        let (choice, input) = (token * choices.slots + slot_of(index), step * R::STEP_INPUTS + 8 * lane);
        if 8 * lane < R::STEP_INPUTS && input < matrix.inputs {
            let from = params.gated.offset(choice as u64 * matrix.inputs as u64).offset(input);
            copy::start(stage.offset(matrix.step_bytes() + 16 * lane), from, true);
        }
    };
    let stream = if ORDERED && !R::SCALES_STEPS {
        let each = parts.div_ceil(WARPS) * matrix.steps.get();
        Stream::new(block::warp() * each..steps.min((block::warp() + 1) * each), stages, stage_bytes)
    } else {
        Stream::share(steps, block::warp(), WARPS, stages, stage_bytes)
    };
    stream.prime(false, |step, stage| start_weights::<R>(matrix, step, stage));
    let factors = Shared::<[f32; 2]>::at(rings_end(stages, stage_bytes));
    load_factors::<R::Format>(matrix, factors, parts, !ORDERED);
    let bias = (0..if ORDERED { 0 } else { parts }).fold(0.0, |sum, index| {
        keep_rolled();
        sum + factors.offset(index * STRIP_ROWS + thread % STRIP_ROWS).load()[1]
    });

    grid::wait_for_previous();
    stream.prime(true, start_inputs);
    grid::launch_dependents();
    let output = Output::<R::Format>::load(params, token);
    let start = |step, stage| {
        start_weights::<R>(matrix, step, stage);
        start_inputs(step, stage);
    };
    let inputs = |stage: Shared<u8>| stage.offset(matrix.step_bytes());
    if ORDERED {
        let segments = Segments(Shared::at(factors_end(matrix, stages, choices.slots)));
        segments.sum::<R>(matrix, stream, start, |_, stage| inputs(stage));
        block::sync();
        let sum_of = |index, row| segments.after::<R>(matrix, index).total::<R>(matrix, row);
        output.store(combine::<R::Format>(factors, parts, sum_of), params.scale);
    } else {
        quick::sum(stream, start, |step, stage| {
            let (index, step) = matrix.steps.div_rem(step);
            let sums = quick::multiply::<R>(matrix, step, stage, inputs(stage));
            let scale = |row: u32| factors.offset(index * STRIP_ROWS + row + lane / 4).cast::<f32>().load();
            [sums[0] * scale(0), sums[1] * scale(STRIP_ROWS / 2)]
        });
        block::sync();
        output.store(quick::total(0, WARPS, thread % STRIP_ROWS) + bias, 1.0);
    }
}
