//! The experts' weights, and how a warp brings a strip of them to `mma.sync`, a step of the inputs at a time.

use core::marker::PhantomData;

use wustite_simt::{Divisor, Global, Half, LINE_BYTES, Shared, copy, mma, warp};

use crate::common::bricks::{BRICK_INPUTS, Bricks, Codec, Decoder, PANEL_INPUTS, RUN_INPUTS, STRIP_ROWS};

/// One of the two matrices of every expert, one below another.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Matrix {
    pub w: Global<u8>,
    /// One for each row, or null.
    pub row_scales: Global<f32>,
    pub bias: Global<u16>,
    /// Of packed weights, and otherwise all zeros.
    pub bricks: Bricks,
    /// Of one expert.
    pub rows: u32,
    pub inputs: u32,
    /// Of 16 rows.
    pub strip_bytes: u32,
    /// Those that cover the inputs: bricks, or panels of weights that are not packed.
    pub steps: Divisor,
}

impl Matrix {
    /// Of one step of a strip.
    #[inline(always)]
    pub fn step_bytes(&self) -> u32 {
        if self.bricks.panel_bytes == 0 { STRIP_ROWS * LINE_BYTES } else { self.bricks.brick_bytes() }
    }

    /// The one that starts at an expert's `row`.
    #[inline(always)]
    pub(super) fn strip(&self, expert: u32, row: u32) -> Global<u8> {
        self.w.offset(((expert * self.rows + row) / STRIP_ROWS) as u64 * self.strip_bytes as u64)
    }

    /// The scale of an expert's row, and the bits of its bias.
    #[inline(always)]
    pub(super) fn factors(&self, expert: u32, row: u32) -> (f32, u32) {
        let row = expert * self.rows + row;
        let scale = if self.row_scales.is_null() { 1.0 } else { self.row_scales.offset(row).load() };
        (scale, if self.bias.is_null() { 0 } else { self.bias.offset(row).load() as u32 })
    }
}

/// One run of a strip, as two left factors.
pub type Run = [[u32; 4]; 2];

/// `sums` plus a run times the same inputs of eight tokens.
#[inline(always)]
pub fn add_run<H: Half>(sums: [f32; 4], weights: Run, [a, b, c, d]: [u32; 4]) -> [f32; 4] {
    mma::multiply::<H>(weights[1], [c, d], mma::multiply::<H>(weights[0], [a, b], sums))
}

/// A format of the weights.
pub trait Reader {
    type Format: Half;
    /// None if the weights have that format too.
    const CODEC: Option<Codec>;
    const STEP_INPUTS: u32;
    /// Whether [`Self::read`] leaves out a step's scale. Each step is then summed from zero, and scaled as it is added.
    const SCALES_STEPS: bool;
    /// What [`Self::read_exactly`] wants the tokens multiplied by.
    const TOKEN_FACTOR: f32;
    /// What [`Self::read`] wants the sums multiplied by.
    const SUM_FACTOR: f32 = 1.0;

    /// Has the warp start to copy a step of a strip.
    fn start(matrix: &Matrix, strip: Global<u8>, step: u32, to: Shared<u8>);

    /// A run of a step that has landed, as the persistent product has it.
    fn read(matrix: &Matrix, step: Shared<u8>, run: u32) -> Run;

    /// The same run less what its top and bottom rows' sums must then be multiplied by. This rounds no weight, and is
    /// the quicker for few tokens.
    #[inline(always)]
    fn read_exactly(matrix: &Matrix, step: Shared<u8>, run: u32) -> (Run, Option<[f32; 2]>) {
        (Self::read(matrix, step, run), None)
    }

    /// Calls `visit` with each run that a step has.
    #[inline(always)]
    fn for_each_run(matrix: &Matrix, step: u32, mut visit: impl FnMut(u32)) {
        const PANEL_RUNS: u32 = PANEL_INPUTS / RUN_INPUTS;
        (0..PANEL_RUNS).for_each(&mut visit);
        if Self::STEP_INPUTS > PANEL_INPUTS && step * BRICK_INPUTS + PANEL_INPUTS < matrix.inputs {
            (PANEL_RUNS..2 * PANEL_RUNS).for_each(visit);
        }
    }
}

/// Weights in 16 bits. A step is a swizzled line of each row.
pub struct Plain<H>(PhantomData<H>);

/// Chunk `chunk` of a line, for lines that lie one after another.
#[inline(always)]
pub fn swizzled(lines: Shared<u8>, line: u32, chunk: u32) -> Shared<[u32; 4]> {
    lines.offset(line * LINE_BYTES + (chunk ^ line) % 8 * 16).cast()
}

impl<H: Half> Reader for Plain<H> {
    type Format = H;
    const CODEC: Option<Codec> = None;
    const STEP_INPUTS: u32 = PANEL_INPUTS;
    const SCALES_STEPS: bool = false;
    const TOKEN_FACTOR: f32 = 1.0;

    #[inline(always)]
    fn start(matrix: &Matrix, strip: Global<u8>, step: u32, to: Shared<u8>) {
        let chunk = warp::lane() % 8;
        for quarter in 0..4 {
            let row = 4 * quarter + warp::lane() / 8;
            let from = strip.offset(2 * row * matrix.inputs + step * LINE_BYTES + 16 * chunk);
            copy::start_streaming(swizzled(to, row, chunk), from);
        }
    }

    #[inline(always)]
    fn read(_: &Matrix, step: Shared<u8>, run: u32) -> Run {
        let load =
            |half: u32| mma::load_matrices(swizzled(step, warp::lane() % 16, 4 * run + 2 * half + warp::lane() / 16));
        [load(0), load(1)]
    }
}

/// Packed weights. A step is a brick.
pub struct Packed<H, D>(PhantomData<(H, D)>);

impl<H: Half, D: Decoder<H>> Reader for Packed<H, D> {
    type Format = H;
    const CODEC: Option<Codec> = Some(D::CODEC);
    const STEP_INPUTS: u32 = BRICK_INPUTS;
    const SCALES_STEPS: bool = D::SCALES_SUMS;
    const TOKEN_FACTOR: f32 = (1u64 << D::TOKEN_EXPONENT) as f32;
    const SUM_FACTOR: f32 = D::SUM_FACTOR;

    #[inline(always)]
    fn start(matrix: &Matrix, strip: Global<u8>, step: u32, to: Shared<u8>) {
        const TURN_BYTES: u32 = 32 * 16;
        const { assert!(Bricks::int4(32, true).header_bytes <= TURN_BYTES, "any header takes one more turn") };
        let (whole, own) = (matrix.bricks.brick_bytes(), 16 * warp::lane());
        let (from, bytes) = (strip.offset(step * whole + own), whole.min(matrix.strip_bytes - step * whole));
        for turn in 0..D::LANE_BYTES[0] / 4 + 1 {
            if own + turn * TURN_BYTES < bytes {
                copy::start_streaming(to.offset(own + turn * TURN_BYTES), from.offset(turn * TURN_BYTES));
            }
        }
    }

    #[inline(always)]
    fn read(matrix: &Matrix, step: Shared<u8>, run: u32) -> Run {
        let weights = D::widen_run(step, &matrix.bricks, run);
        [weights[0], weights[1]]
    }

    #[inline(always)]
    fn read_exactly(matrix: &Matrix, step: Shared<u8>, run: u32) -> (Run, Option<[f32; 2]>) {
        let (bricks, place) = (&matrix.bricks, D::locate(step, &matrix.bricks, run));
        let group = D::load_group(place, bricks);
        let weights = D::widen_exactly(place, bricks, group);
        ([weights[0], weights[1]], group.factors)
    }
}
