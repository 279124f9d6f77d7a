//! Writing a piece's result, and merging the pieces of a split tile.
//!
//! Whichever warp finishes a set of rows last merges them, always in the order of their keys. So no block waits
//! for another, and the bits do not depend on timing.

use core::f32::consts::LOG2_E;

use wustite_simt::math::{exp2, fma, log2, recip};
use wustite_simt::{Global, Half, warp};

use super::params::Params;
use super::softmax::{Softmax, finite};
use super::work::{COUNTERS_PER_SLOT, Piece};

/// A row's weights sum to `total`, relative to the base-2 logit `reference`.
#[derive(Clone, Copy)]
pub struct Weight {
    pub reference: f32,
    pub total: f32,
}

impl Weight {
    #[inline(always)]
    fn lse(self) -> f32 {
        self.reference + log2(self.total)
    }

    #[inline(always)]
    fn normaliser(self) -> f32 {
        if self.total == 0.0 { 0.0 } else { recip(self.total) }
    }
}

/// Where a row's sums go, and the factor that normalises them.
#[derive(Clone, Copy)]
pub struct Destination {
    pub row: Global<[u32; 4]>,
    pub factor: f32,
}

impl Destination {
    /// The output, or this piece's slot if its tile is split. The lane that `leads` writes the log-sum-exp.
    #[inline(always)]
    pub fn of<const DIM: u32>(params: &Params, piece: &Piece, row: u32, weight: Weight, leads: bool) -> Self {
        if piece.split == 0 {
            return Self::output(params, piece, row, weight, leads);
        }
        let index = (piece.slot + piece.part()) * params.slot_rows + row;
        if leads {
            params.workspace.partial_lse.offset(index).store(weight.lse());
        }
        Self { row: params.workspace.partial_out.offset(index as u64 * (DIM / 8) as u64), factor: weight.normaliser() }
    }

    #[inline(always)]
    fn output(params: &Params, piece: &Piece, row: u32, mut weight: Weight, leads: bool) -> Self {
        let (token, head) = params.unpack_row(piece, row);
        let token = piece.first_token + token;
        let mut kept = 1.0;
        if !params.sinks.is_null() {
            let sink = params.sinks.offset(head).load() * LOG2_E;
            let reference = weight.reference.max(sink);
            kept = exp2(weight.reference - finite(reference));
            weight = Weight { reference, total: fma(weight.total, kept, exp2(sink - finite(reference))) };
        }
        if leads && !params.lse.base.is_null() {
            params.lse.at(token, head).store(weight.lse() * params.lse_scale);
        }
        Self { row: params.out.at(token, head), factor: kept * weight.normaliser() }
    }

    /// Writes columns `8 * chunk` to `8 * chunk + 7`.
    #[inline(always)]
    pub fn store<H: Half>(&self, chunk: u32, sums: [f32; 8]) {
        let pair = |at: usize| H::pack(sums[at] * self.factor, sums[at + 1] * self.factor);
        self.row.offset(chunk).store([pair(0), pair(2), pair(4), pair(6)]);
    }
}

/// Writes a warp's accumulators: 16 rows from `first_row` on, and a chunk for each tile from `first_chunk` on.
#[inline(always)]
pub fn store_tiles<H: Half, const DIM: u32>(
    params: &Params,
    piece: &Piece,
    softmax: &Softmax,
    sums: &[[f32; 4]],
    first_row: u32,
    first_chunk: u32,
) {
    let (lane, totals) = (warp::lane(), softmax.totals());
    for half in 0..2 {
        let row = first_row + 8 * half as u32 + lane / 4;
        let live = row < piece.rows;
        let weight = Weight { reference: softmax.reference[half], total: totals[half] };
        let to = Destination::of::<DIM>(params, piece, row.min(piece.rows - 1), weight, live && lane % 4 == 0);
        let first = to.row.offset(first_chunk + lane % 4);
        for four in 0..sums.len() / 4 {
            let pair = |at: usize| {
                let tile = sums[4 * four + at];
                H::pack(tile[2 * half] * to.factor, tile[2 * half + 1] * to.factor)
            };
            let chunk = transpose_quad([pair(0), pair(1), pair(2), pair(3)]);
            if live {
                first.offset(4 * four as u32).store(chunk);
            }
        }
    }
}

/// Transposes 4 x 4 words among four lanes, so that each can store 16 adjacent bytes.
#[inline(always)]
fn transpose_quad([a, b, c, d]: [u32; 4]) -> [u32; 4] {
    let trade = |low: u32, high: u32, mask: u32| {
        let upper = warp::lane() & mask != 0;
        let received = warp::shuffle_xor(if upper { low } else { high }, mask);
        if upper { (received, high) } else { (low, received) }
    };
    let ((a, b), (c, d)) = (trade(a, b, 1), trade(c, d, 1));
    let ((a, c), (b, d)) = (trade(a, c, 2), trade(b, d, 2));
    [a, b, c, d]
}

/// The part of a tile that one warp writes: rows `first_row`, `first_row + row_step` and so on below `end_row`.
#[derive(Clone, Copy)]
pub struct Share {
    pub warp: u32,
    pub first_row: u32,
    pub row_step: u32,
    pub end_row: u32,
    pub first_chunk: u32,
}

/// If the tile is split and this warp is the last to have written its share, merges that share into the output.
#[inline(always)]
pub fn merge_if_last<H: Half, const DIM: u32>(params: &Params, piece: &Piece, share: Share, shape: MergeShape) {
    if piece.split == 0 {
        return;
    }
    let counter = params.workspace.counters.offset(piece.slot * COUNTERS_PER_SLOT + share.warp);
    let lane = warp::lane();
    warp::sync();
    let earlier = if lane == 0 { counter.fetch_add(1) } else { 0 };
    warp::sync();
    if warp::shuffle(earlier, 0) + 1 < piece.parts() {
        return;
    }
    if lane == 0 {
        counter.store(0);
    }
    let mut row = share.first_row + lane / shape.lanes * share.row_step;
    while row < share.end_row.min(piece.rows) {
        merge_row::<H, DIM>(params, piece, row, share.first_chunk, shape);
        row += 32 / shape.lanes * share.row_step;
    }
    warp::sync();
}

/// How a warp spreads a merge over its lanes and registers. A merge is bound by the latency of L2, so it keeps as
/// many loads in flight as its registers allow.
#[derive(Clone, Copy)]
pub struct MergeShape {
    /// For each row.
    pub lanes: u32,
    /// For each lane: at most 4.
    pub chunks: usize,
    /// Parts loaded at once: at most 18.
    pub batch: usize,
}

impl MergeShape {
    /// For a warp that has 16 rows of this many columns.
    pub const fn for_rows_of(columns: u32) -> Self {
        let (lanes, chunks) = if columns == 64 { (4, 2) } else { (columns / 32, 4) };
        Self { lanes, chunks, batch: 24 / chunks }
    }
}

#[inline(always)]
fn merge_row<H: Half, const DIM: u32>(params: &Params, piece: &Piece, row: u32, first_chunk: u32, shape: MergeShape) {
    let (workspace, member) = (&params.workspace, warp::lane() % shape.lanes);
    let chunk = |index: usize| first_chunk + member + index as u32 * shape.lanes;
    let mut weight = Weight { reference: f32::NEG_INFINITY, total: 0.0 };
    let mut sums = [[0.0; 8]; 4];
    let mut first = 0;
    while first < piece.parts() {
        let mut lse = [f32::NEG_INFINITY; 18];
        let mut values = [[[0; 4]; 4]; 18];
        for part in 0..shape.batch {
            let index = (piece.slot + first + part as u32) * params.slot_rows + row;
            if first + (part as u32) < piece.parts() {
                lse[part] = workspace.partial_lse.offset(index).load_from_l2();
                let from = workspace.partial_out.offset(index as u64 * (DIM / 8) as u64).offset(chunk(0));
                for at in 0..shape.chunks {
                    values[part][at] = from.offset(at as u32 * shape.lanes).load_from_l2();
                }
            }
        }
        let reference = lse[..shape.batch].iter().fold(weight.reference, |top, &lse| top.max(lse));
        let kept = exp2(weight.reference - finite(reference));
        weight = Weight { reference, total: weight.total * kept };
        sums[..shape.chunks].as_flattened_mut().iter_mut().for_each(|sum| *sum *= kept);
        for part in 0..shape.batch {
            let share = exp2(lse[part] - finite(reference));
            weight.total += share;
            for at in 0..shape.chunks {
                for column in 0..8 {
                    sums[at][column] =
                        fma(H::unpack(values[part][at][column / 2])[column % 2], share, sums[at][column]);
                }
            }
        }
        first += shape.batch as u32;
    }
    let to = Destination::output(params, piece, row, weight, member == 0);
    for at in 0..shape.chunks {
        to.store::<H>(chunk(at), sums[at]);
    }
}
