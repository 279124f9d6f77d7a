//! The `mma.sync` kernel: decode and short prompts on Hopper, and everything on other GPUs.
//!
//! Four warps form *teams*: one warp each, or with head size 256 two that share the output's columns. In a *narrow*
//! piece the teams take different keys for the same 16 rows. In a wide one they take 16 rows each.

mod combine;
mod pipeline;

use wustite_simt::mma::{load_matrices_transposed, multiply};
use wustite_simt::{Half, Tile, block, warp};

use self::pipeline::{Pipeline, STAGE_BYTES, STAGES};
use super::merge::{MergeShape, Share, merge};
use super::output::store_tiles;
use super::params::Params;
use super::softmax::{Softmax, pack_weights, rescale};
use super::work::Piece;

pub const THREADS: u32 = 128;
pub const NARROW_ROWS: u32 = 16;
/// Under half of a Hopper SM's, so that the next kernel can start beside this one.
pub const SHARED_BYTES: u32 = STAGES * STAGE_BYTES + combine::WEIGHTS_BYTES;

const fn teams(dim: u32) -> u32 {
    if dim == 256 { 2 } else { 4 }
}

pub const fn tile_rows(dim: u32) -> u32 {
    16 * teams(dim)
}

pub const fn block_keys(dim: u32) -> u32 {
    STAGE_BYTES / 4 / dim
}

/// The output's columns that one warp accumulates.
const fn columns(dim: u32) -> u32 {
    dim * teams(dim) / 4
}

/// The chunks that a merge has registers for, beside the next piece's queries.
const fn merge_loads(dim: u32) -> usize {
    if dim == 256 { 12 } else { 16 }
}

#[derive(Clone, Copy)]
struct Role {
    warp: u32,
    team: u32,
    first_chunk: u32,
}

impl Role {
    #[inline(always)]
    fn new<const DIM: u32>() -> Self {
        let warp = block::warp();
        Self { warp, team: warp % teams(DIM), first_chunk: if teams(DIM) == 4 { 0 } else { warp / 2 * 16 } }
    }

    #[inline(always)]
    fn first_row(&self, piece: &Piece) -> u32 {
        if piece.rows <= NARROW_ROWS { 0 } else { 16 * self.team }
    }
}

/// This thread's share of two rows. A dot product may take its terms in any order, so each lane holds whole
/// 16-byte chunks of Q and of K, and Q needs no trip through shared memory.
type Queries = [[[u32; 4]; 8]; 2];

/// The chunk that this lane holds at each step. Neighbouring rows of K then fall in different banks.
#[inline(always)]
fn chunk_at(step: u32) -> u32 {
    step / 2 * 8 + warp::lane() % 4 * 2 + step % 2
}

#[inline(always)]
fn load_queries<const DIM: u32>(params: &Params, piece: &Piece, role: Role) -> Queries {
    let mut queries = [[[0; 4]; 8]; 2];
    for half in 0..2 {
        let row = role.first_row(piece) + 8 * half as u32 + warp::lane() / 4;
        if row < piece.rows {
            let from = params.queries.base.offset(params.query_offset(piece, row)).cast::<[u32; 4]>();
            for step in 0..DIM / 32 {
                queries[half][step as usize] = from.offset(chunk_at(step)).load();
            }
        }
    }
    queries
}

#[inline(always)]
pub fn attend<H: Half, const DIM: u32, const BLOCK: u32>(params: &Params) {
    let role = Role::new::<DIM>();
    let mut piece = params.first_piece();
    if piece.rows == 0 {
        return;
    }
    let mut pipeline = Pipeline::<BLOCK, DIM>::new(params, piece);
    pipeline.load(params);
    let mut queries = load_queries::<DIM>(params, &piece, role);
    for _ in 2..STAGES {
        pipeline.load(params);
    }
    while piece.rows != 0 {
        piece = if piece.rows <= NARROW_ROWS {
            attend_piece::<H, DIM, BLOCK, true>(params, &piece, role, &mut pipeline, &mut queries)
        } else {
            attend_piece::<H, DIM, BLOCK, false>(params, &piece, role, &mut pipeline, &mut queries)
        };
    }
}

/// Returns the following piece, with its queries loaded.
#[inline(always)]
fn attend_piece<H: Half, const DIM: u32, const BLOCK: u32, const NARROW: bool>(
    params: &Params,
    piece: &Piece,
    role: Role,
    pipeline: &mut Pipeline<BLOCK, DIM>,
    queries: &mut Queries,
) -> Piece {
    let following = piece.following(&params.workspace);
    let first_row = role.first_row(piece);
    let (keys, first_key) = if NARROW { (BLOCK / teams(DIM), role.team * (BLOCK / teams(DIM))) } else { (BLOCK, 0) };
    let mut softmax = Softmax::new(params, piece, first_row);
    let sums = &mut [[0.0; 4]; 16][..columns(DIM) as usize / 8];
    // A product wants the two rows' words in alternate registers. Without an operation that puts them there now,
    // ptxas moves them for every block.
    if NARROW {
        queries.as_flattened_mut().as_flattened_mut().iter_mut().for_each(|word| *word ^= params.zero as u32);
    }
    let mut start = piece.start;
    let last_stage = loop {
        let stage = pipeline.next_block(params);
        if NARROW || first_row < piece.rows {
            let (key_tile, value_tile) = Pipeline::<BLOCK, DIM>::tiles(stage);
            let scores = &mut [[0.0; 4]; 16][..keys as usize / 8];
            score::<H, DIM, BLOCK>(scores, queries, key_tile, first_key);
            softmax.prepare(params, scores, start + first_key);
            rescale(sums, softmax.weigh(params, scores));
            accumulate::<H, BLOCK>(sums, scores, value_tile, first_key, role.first_chunk);
        }
        start += BLOCK;
        if start >= piece.end {
            break stage;
        }
    };
    *queries = if following.rows == 0 { Queries::default() } else { load_queries::<DIM>(params, &following, role) };
    if NARROW && piece.split == 0 && piece.end <= piece.start + keys {
        // The first team had every key, so there is nothing to combine.
        if role.team == 0 {
            store_tiles::<H, DIM>(params, piece, &softmax, sums, 0, role.first_chunk);
        }
    } else if NARROW {
        combine::finish::<H, DIM>(params, piece, &softmax, sums, role, last_stage);
    } else if first_row < piece.rows {
        let Role { warp, first_chunk, .. } = role;
        let share = Share { warp, first_row, row_step: 1, end_row: first_row + 16, first_chunk };
        let ticket = share.take_ticket(params, piece);
        store_tiles::<H, DIM>(params, piece, &softmax, sums, first_row, first_chunk);
        if ticket.is_last(piece) {
            merge::<H, DIM>(params, piece, share, MergeShape::for_rows_of(columns(DIM), merge_loads(DIM)));
        }
    }
    following
}

/// `scores = Q K^T`.
#[inline(always)]
fn score<H: Half, const DIM: u32, const BLOCK: u32>(
    scores: &mut [[f32; 4]],
    queries: &Queries,
    keys: Tile<BLOCK>,
    first_key: u32,
) {
    for step in 0..DIM / 32 {
        let (top, bottom) = (queries[0][step as usize], queries[1][step as usize]);
        let first = keys.chunk(warp::lane() / 4, chunk_at(step % 2)).offset((step / 2 * BLOCK + first_key) * 8);
        for (index, tile) in scores.iter_mut().enumerate() {
            let key = first.offset(index as u32 * 64).load();
            *tile = multiply::<H>([top[0], bottom[0], top[1], bottom[1]], [key[0], key[1]], *tile);
            *tile = multiply::<H>([top[2], bottom[2], top[3], bottom[3]], [key[2], key[3]], *tile);
        }
    }
}

/// `sums += weights V`.
#[inline(always)]
fn accumulate<H: Half, const BLOCK: u32>(
    sums: &mut [[f32; 4]],
    weights: &[[f32; 4]],
    values: Tile<BLOCK>,
    first_key: u32,
    first_chunk: u32,
) {
    let lane = warp::lane();
    for step in 0..weights.len() / 2 {
        let packed = pack_weights::<H>(weights, step);
        for pair in 0..sums.len() / 2 {
            let rows = (first_chunk / 8 + pair as u32 / 4) * BLOCK + first_key + 16 * step as u32;
            let value =
                load_matrices_transposed(values.chunk(lane % 16, pair as u32 % 4 * 2 + lane / 16).offset(rows * 8));
            sums[2 * pair] = multiply::<H>(packed, [value[0], value[1]], sums[2 * pair]);
            sums[2 * pair + 1] = multiply::<H>(packed, [value[2], value[3]], sums[2 * pair + 1]);
        }
    }
}
