//! A layer for few tokens in two launches. Each choice is a matrix-vector product of its own, and nothing is sorted.
//!
//! Every block routes its token for itself, and each of its warps streams weights through a ring of its own, so the
//! main loops have no block barrier. A token's bits do not depend on its batch.
//!
//! Warps add up their products in the `quick` way, or with `ORDERED` in the `ordered` one, which gives the grouped
//! algorithm's bits. Where that one rounds its inputs to FP8, the [`rounded`] kernels give them.

mod down;
mod ordered;
mod quick;
#[cfg(any(not(target_arch = "nvptx64"), feature = "hopper"))]
pub mod rounded;
mod stream;
mod up;

pub(super) use down::down;
pub(super) use up::up;
use wustite_simt::{Global, Shared, mma, warp};

use super::choices::{Choices, MAX_SHARED, MAX_TOP_K};
use super::matrix::Matrix;
use super::norm::Norm;
use crate::common::bricks::{BRICK_INPUTS, RUN_INPUTS, STRIP_ROWS};
use crate::common::experts::Gate;
use crate::common::status::Status;

pub const WARPS: u32 = 8;
pub const THREADS: u32 = 32 * WARPS;
pub const LEAST_STAGES: u32 = 2;
const MAX_SLOTS: u32 = MAX_TOP_K + MAX_SHARED;

// Shared memory: each warp's sums, a table of the block's choices, the rings, and then what only one kernel has.
const TABLE_START: u32 = 4 * WARPS * STRIP_ROWS;
const RINGS_START: u32 = 1024;
const _: () = assert!(TABLE_START + 16 * (MAX_SLOTS + 1) <= RINGS_START);

/// Both launches take the same, but for the matrix.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Params {
    pub choices: Choices,
    pub matrix: Matrix,
    /// `x` for the first launch, and `y` for the second.
    pub rows: Global<u8>,
    /// In bytes.
    pub row_stride: u64,
    /// A dense row for each slot of each token, times any factor that the sums want on tokens.
    pub gated: Global<u16>,
    /// Null if the choices have nothing to check.
    pub status: Status,
    /// 1 if the first launch has rejected the run.
    pub verdict: Global<u32>,
    pub norm: Norm,
    pub gate: Gate,
    pub interleaved: u32,
    pub constant_weights: u32,
    pub scale: f32,
    pub accumulate: u32,
    /// Of each warp's ring: at least [`LEAST_STAGES`].
    pub stages: u32,
    /// One over the hidden size.
    pub inverse_width: f32,
}

/// A stage of the second launch also has its step of the inputs.
const STEP_INPUT_BYTES: u32 = 2 * BRICK_INPUTS;

#[inline(always)]
fn rings_end(stages: u32, stage_bytes: u32) -> u32 {
    RINGS_START + WARPS * stages * stage_bytes
}

/// Where the first launch's token ends.
#[inline(always)]
fn token_end(matrix: &Matrix, stages: u32) -> u32 {
    rings_end(stages, matrix.step_bytes()) + 2 * matrix.inputs
}

/// Where the second launch's two factors for each row of each slot end.
#[inline(always)]
fn factors_end(matrix: &Matrix, stages: u32, slots: u32) -> u32 {
    rings_end(stages, matrix.step_bytes() + STEP_INPUT_BYTES) + 2 * 4 * STRIP_ROWS * slots
}

/// Of each launch.
pub fn shared_bytes([up, down]: &[Matrix; 2], stages: [u32; 2], slots: u32, is_ordered: bool) -> [u32; 2] {
    let segments = |matrix, strips| if is_ordered { strips * ordered::strip_bytes(matrix) } else { 0 };
    [token_end(up, stages[0]) + segments(up, 2), factors_end(down, stages[1], slots) + segments(down, slots)]
}

/// One run of a token's `inputs`. Eight lanes give one address, so every column of a product is this token.
#[inline(always)]
fn load_run(inputs: Shared<u8>, run: u32) -> [u32; 4] {
    mma::load_matrices(inputs.offset(2 * RUN_INPUTS * run + warp::lane() / 8 * 16).cast())
}

/// Stores the sums of this lane's top and bottom rows among the 16 at `rows`.
#[inline(always)]
fn store_rows(rows: Shared<f32>, [top, bottom]: [f32; 2]) {
    if warp::lane().is_multiple_of(4) {
        rows.offset(warp::lane() / 4).store(top);
        rows.offset(warp::lane() / 4 + STRIP_ROWS / 2).store(bottom);
    }
}
