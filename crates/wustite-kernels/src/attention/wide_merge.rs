//! A second launch that merges the tiles of a 512-column head that were split into many pieces.
//!
//! The work kernel leaves a tile's merge to one block, and such a tile's partial results can be megabytes. Here a block
//! takes one row at a time. Each warp has 64 of its columns, and eight lanes take every fourth piece.

use core::array::from_fn;

use wustite_simt::math::{exp2, fma};
use wustite_simt::{Bf16, F16, Half, N, Shared, block, grid, keep_rolled, kernel, warp};

use super::extras::Options;
use super::general_warps::GeneralParams;
use super::merge::MOST_WIDE_PARTS;
use super::output::{Destination, Weight};
use super::params::Params;
use super::planner::{self, FIRST_TILE};
use super::shape::{General, Shape};
use super::softmax::finite;
use super::work::{HEADER_FLAGS, Piece, VACANT};

type Wide<H> = General<H, N<512>>;

const THREADS: u32 = 256;
pub const BLOCKS_PER_SM: u32 = 2;
/// The pieces that a lane has in flight.
const BATCH: usize = 16;
/// For each 32 workers, a bit for each whose tile is to be merged.
const WORDS: u32 = planner::THREADS / 32;
pub const SHARED_BYTES: u32 = 4 * WORDS;

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct WideMergeParams {
    pub work: GeneralParams,
    pub workers: u32,
    /// Equal captures must be equal to the byte.
    pub padding: u32,
}

/// What a worker kept of the tile that it may have split.
#[inline(always)]
fn kept_by(params: &WideMergeParams, worker: u32) -> Piece {
    Piece::load(params.work.params.workspace.pieces.offset(FIRST_TILE * params.workers + worker))
}

/// Over the four runs of eight lanes.
#[inline(always)]
fn across_runs(value: f32, combine: impl Fn(f32, f32) -> f32) -> f32 {
    let value = combine(value, warp::shuffle_xor_f32(value, 8));
    combine(value, warp::shuffle_xor_f32(value, 16))
}

#[inline(always)]
fn merge_row<H: Half>(GeneralParams { params, extras }: &GeneralParams, piece: &Piece, row: u32) {
    let (chunk, run) = (block::thread() / 32 * 8 + warp::lane() % 8, warp::lane() / 8);
    let partial = |part: u32| params.partial::<Wide<H>>(piece.slot + part, row, 0);
    let (mut weight, mut sums, mut first) = (Weight::NONE, [0.0; 8], 0);
    while first < piece.parts() {
        keep_rolled();
        let ((first_lse, first_values), left) = (partial(first + run), piece.parts().saturating_sub(first + run));
        let place = |index: usize| first_values.offset(chunk).offset(4 * index as u32 * Wide::<H>::OUTPUT_CHUNKS);
        let (mut lse, mut values) = ([f32::NEG_INFINITY; BATCH], [[0; 4]; BATCH]);
        for i in 0..BATCH {
            if 4 * (i as u32) < left {
                lse[i] = f32::from_bits(first_lse.offset(4 * 2 * i as u32).load_from_l2());
                values[i] = place(i).load_from_l2();
            }
        }
        let reference = across_runs(lse.iter().fold(weight.reference, |top, &lse| top.max(lse)), f32::max);
        let kept = exp2(weight.reference - finite(reference));
        (weight, sums) = (Weight { reference, total: weight.total * kept }, sums.map(|sum| sum * kept));
        for i in 0..BATCH {
            let share = exp2(lse[i] - finite(reference));
            weight.total += share;
            sums = from_fn(|column| fma(H::unpack(values[i][column / 2])[column % 2], share, sums[column]));
            if 4 * (i as u32) < left {
                place(i).store([VACANT; 4]);
            }
        }
        first += 4 * BATCH as u32;
    }
    weight.total = across_runs(weight.total, |a, b| a + b);
    for column in 0..8 {
        sums[column] = across_runs(sums[column], |a, b| a + b);
    }
    let to = Destination::output::<Wide<H>>(params, piece, row, weight, block::thread() == 0);
    if run == 0 && extras.has_output_chunk(chunk) {
        to.store::<H>(chunk, sums);
    }
    // Every warp reads each log-sum-exp.
    block::sync();
    let mut part = block::thread();
    while part < piece.parts() {
        partial(part).0.cast().store([VACANT; 2]);
        part += THREADS;
    }
}

/// Whether the work kernel has run.
#[inline(always)]
fn was_accepted(params: &Params) -> bool {
    let lane = warp::lane();
    let limit = if lane == 0 { params.tokens } else { params.pool_pages };
    !warp::any(params.workspace.header.offset(lane).load() > if lane < HEADER_FLAGS { limit } else { 0 })
}

#[inline(always)]
fn merge<H: Half>(params: &WideMergeParams) {
    grid::launch_dependents();
    grid::wait_for_previous();
    let words = Shared::<u32>::at(0);
    let wanted: [bool; (planner::THREADS / THREADS) as usize] = from_fn(|round| {
        let worker = round as u32 * THREADS + block::thread();
        worker < params.workers && kept_by(params, worker).parts() > MOST_WIDE_PARTS
    });
    if !was_accepted(&params.work.params) {
        return;
    }
    for round in 0..wanted.len() {
        let bits = warp::ballot(wanted[round]);
        if warp::lane() == 0 {
            words.offset((round as u32 * THREADS + block::thread()) / 32).store(bits);
        }
    }
    block::sync();
    // The blocks take the rows of all those tiles in turn.
    let mut row = grid::block();
    for word in 0..params.workers.div_ceil(32) {
        keep_rolled();
        let mut bits = words.offset(word).load();
        while bits != 0 {
            let piece = kept_by(params, 32 * word + bits.trailing_zeros());
            while row < piece.rows {
                merge_row::<H>(&params.work, &piece, row);
                row += grid::blocks();
            }
            (row, bits) = (row - piece.rows, bits & (bits - 1));
        }
    }
}

kernel!(merge_wide_bf16(WideMergeParams), threads = THREADS, min_blocks = BLOCKS_PER_SM, merge::<Bf16>);
kernel!(merge_wide_f16(WideMergeParams), threads = THREADS, min_blocks = BLOCKS_PER_SM, merge::<F16>);

#[cfg(not(target_arch = "nvptx64"))]
pub static KERNELS: crate::Table<1, WideMergeParams> =
    &[(wustite_simt::Format::Bf16, [&merge_wide_bf16]), (wustite_simt::Format::F16, [&merge_wide_f16])];
