//! Both launches for FP8 weights on Hopper, with the bits of a grouped plan that rounds its inputs to FP8.
//!
//! Each block rounds the inputs for itself. A warpgroup takes four neighbouring steps at a time by `wgmma`, whose short
//! sums no other instruction repeats, and those are folded as the `ordered` segments are.

use wustite_simt::{Accumulator, Bf16, F16, Half, Shared, block, grid, kernel, tma, warp};

use super::down::{self, Output, part};
use super::ordered::Segments;
use super::stream::Stream;
use super::up::{self, Outputs};
use super::{Params, THREADS, WARPS, rings_end};
use crate::common::brick_columns::{Codes, multiply_brick, store_column};
use crate::common::bricks::{BRICK_INPUTS, Fp8Decoder, PANEL_INPUTS, STRIP_ROWS};
use crate::common::rounding::{self, Token, UNIT};
use crate::experts::matrix::{Matrix, Packed, Reader};

type Fp8<H> = Packed<H, Fp8Decoder>;

/// That round one part's gated row.
const PART_LANES: u32 = 16;

const _: () = assert!(THREADS == rounding::THREADS, "the squares are added up in the same order");

/// What follows the rings: the codes, two factors for each row of each strip, and the segments.
#[derive(Clone, Copy)]
struct Layout {
    codes: Codes,
    segments: u32,
}

impl Layout {
    /// For so many rows of inputs, and so many strips.
    #[inline(always)]
    fn of(matrix: &Matrix, stages: u32, rows: u32, strips: u32) -> Self {
        let codes = Codes::after(rings_end(stages, matrix.step_bytes()), rows * matrix.steps.get());
        Self { codes, segments: codes.end() + 2 * 4 * STRIP_ROWS * strips }
    }

    #[inline(always)]
    fn segments(self) -> Segments {
        Segments(Shared::at(self.segments))
    }
}

/// Of each launch.
pub fn shared_bytes([up, down]: &[Matrix; 2], stages: [u32; 2], slots: u32) -> [u32; 2] {
    let end = |matrix, stages, rows, strips| {
        Layout::of(matrix, stages, rows, strips).segments + strips * super::ordered::strip_bytes(matrix)
    };
    [end(up, stages[0], 1, 2), end(down, stages[1], slots, slots)]
}

/// Steps that `warps` neighbouring warps take in turn, each against the line of codes that has its number.
struct Turns {
    steps: u32,
    warps: u32,
}

impl Turns {
    #[inline(always)]
    fn stream(&self, params: &Params) -> Stream {
        Stream::new(0..self.steps.div_ceil(self.warps), params.stages, params.matrix.step_bytes())
    }

    #[inline(always)]
    fn own_step(&self, turn: u32) -> u32 {
        turn * self.warps + block::warp() % self.warps
    }

    /// A warp with nothing to do repeats the last step, since its warpgroup needs it.
    #[inline(always)]
    fn step(&self, turn: u32) -> u32 {
        self.own_step(turn).min(self.steps - 1)
    }

    #[inline(always)]
    fn sum(&self, params: &Params, codes: Codes, segments: Segments, start: impl Fn(u32, Shared<u8>)) {
        let (matrix, mut sums) = (&params.matrix, Accumulator::zero());
        self.stream(params).for_each(start, |turn, stage| {
            let is_whole = matrix.steps.div_rem(self.step(turn)).1 * BRICK_INPUTS + PANEL_INPUTS < matrix.inputs;
            let scale = multiply_brick((stage, &matrix.bricks, is_whole), codes.tile(turn * self.warps), &mut sums);
            let step = self.own_step(turn);
            if step < self.steps {
                store_column(&sums, step, segments.at(step));
                segments.store_scale(step, scale);
            }
        });
    }
}

#[inline(always)]
fn up<H: Half, const NORM: bool>(params: &Params) {
    let (Params { matrix, norm, .. }, warp) = (params, block::warp());
    let (layout, (token, slot)) = (Layout::of(matrix, params.stages, 1, 2), up::token_and_slot(params));
    let rounding = rounding::Params {
        x: params.rows,
        gains: norm.weight,
        x_stride: params.row_stride,
        units: matrix.inputs / UNIT,
        threads_log2: THREADS.ilog2(),
        inverse_width: params.inverse_width,
        epsilon: norm.epsilon,
        gain_offset: norm.weight_offset,
        ..rounding::Params::NONE
    };
    rounding.prefetch_gains::<NORM>();
    layout.codes.clear(rounding.units + block::thread(), THREADS);
    // The last warp has the least of the token, and most often none.
    if warp == WARPS - 1 {
        up::route(params, token, slot);
    } else {
        grid::wait_for_previous();
    }
    let token = Token::<H, NORM>::load(&rounding, token, block::thread(), rounding.units);
    let range = token.measure(Shared::at(0), block::sync);
    up::check_choices(params);
    let Some(outputs) = Outputs::of_block(params) else { return };

    let (turns, half) = (Turns { steps: matrix.steps.get(), warps: WARPS / 2 }, warp / (WARPS / 2));
    let strip = outputs.strip(params, half);
    let start = |turn, stage| Fp8::<H>::start(matrix, strip, turns.step(turn), stage);
    turns.stream(params).prime(true, start);
    token.round(range, |unit, codes| layout.codes.store(unit, codes));
    tma::fence_async_proxy();
    block::sync();
    let segments = |half: u32| layout.segments().after::<Fp8<H>>(matrix, half);
    turns.sum(params, layout.codes, segments(half), start);
    block::sync();
    if warp == 0 {
        let sum = segments(warp::lane() / STRIP_ROWS).total::<Fp8<H>>(matrix, warp::lane() % STRIP_ROWS);
        outputs.store::<H>(params, sum * token.scale(range), 1.0);
    }
}

/// Leaves each part's gated row in `codes`, and its scale in its entry of the table.
#[inline(always)]
fn round_parts<H: Half>(params: &Params, token: u32, parts: u32, codes: Codes) {
    let (matrix, lane) = (&params.matrix, block::thread() % PART_LANES);
    let rounding = rounding::Params {
        x: params.gated.cast(),
        x_stride: 2 * matrix.inputs as u64,
        units: matrix.inputs / UNIT,
        threads_log2: PART_LANES.ilog2(),
        ..rounding::Params::NONE
    };
    let mut first = 0;
    while first < parts {
        wustite_simt::keep_rolled();
        let index = first + block::thread() / PART_LANES;
        let (slot, units) = if index < parts { (down::slot_of(index), rounding.units) } else { (0, 0) };
        let row = Token::<H, false>::load(&rounding, token * params.choices.slots + slot, lane, units);
        let range = row.measure_in_lanes::<PART_LANES>();
        row.round(range, |unit, bits| codes.store(index * matrix.steps.get() * (BRICK_INPUTS / UNIT) + unit, bits));
        if index < parts && lane == 0 {
            input_scale(index).store(row.scale(range));
        }
        first += THREADS / PART_LANES;
    }
}

#[inline(always)]
fn input_scale(index: u32) -> Shared<f32> {
    part(index).cast().offset(3)
}

#[inline(always)]
fn down<H: Half>(params: &Params) {
    let (matrix, token, slots) = (&params.matrix, grid::block(), params.choices.slots);
    let layout = Layout::of(matrix, params.stages, slots, slots);
    let parts = down::list_parts(params, token, 1.0);
    let turns = Turns { steps: parts * matrix.steps.get(), warps: WARPS };
    let start = |turn, stage| down::start_weights::<Fp8<H>>(matrix, turns.step(turn), stage);
    turns.stream(params).prime(true, start);
    let factors = Shared::at(layout.codes.end());
    layout.codes.clear(block::thread(), THREADS);
    down::load_factors::<H>(matrix, factors, parts, false);

    grid::wait_for_previous();
    grid::launch_dependents();
    let output = Output::<H>::load(params, token);
    round_parts::<H>(params, token, parts, layout.codes);
    tma::fence_async_proxy();
    block::sync();
    turns.sum(params, layout.codes, layout.segments(), start);
    block::sync();
    let sum = down::combine::<H>(factors, parts, |index, row| {
        layout.segments().after::<Fp8<H>>(matrix, index).total::<Fp8<H>>(matrix, row) * input_scale(index).load()
    });
    output.store(sum, params.scale);
}

kernel!(experts_rounded_up_bf16(Params), threads = THREADS, min_blocks = 3, up::<Bf16, false>);
kernel!(experts_rounded_up_f16(Params), threads = THREADS, min_blocks = 3, up::<F16, false>);
kernel!(experts_rounded_up_norm_bf16(Params), threads = THREADS, min_blocks = 3, up::<Bf16, true>);
kernel!(experts_rounded_up_norm_f16(Params), threads = THREADS, min_blocks = 3, up::<F16, true>);
kernel!(experts_rounded_down_bf16(Params), threads = THREADS, min_blocks = 3, down::<Bf16>);
kernel!(experts_rounded_down_f16(Params), threads = THREADS, min_blocks = 3, down::<F16>);

/// The first launch without the norm and with it, and the second.
#[cfg(not(target_arch = "nvptx64"))]
pub static KERNELS: crate::Table<3, Params> = &[
    (wustite_simt::Format::Bf16, [&experts_rounded_up_bf16, &experts_rounded_up_norm_bf16, &experts_rounded_down_bf16]),
    (wustite_simt::Format::F16, [&experts_rounded_up_f16, &experts_rounded_up_norm_f16, &experts_rounded_down_f16]),
];
