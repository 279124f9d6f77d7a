//! The Hopper kernel, for prompts and mixed batches.
//!
//! One warpgroup produces: it loads queries, keys and values into rings in shared memory. Two consume, with 64 rows
//! of the tile each, and take turns at the tensor cores so that one's softmax runs under the other's products.

mod consumer;
mod producer;
mod rings;

use wustite_simt::tma::{MapRef, TensorMap};
use wustite_simt::{Half, block, wgmma};

use self::rings::Rings;
pub use self::rings::shared_bytes;
use super::params::Params;

pub const THREADS: u32 = 384;
pub const TILE_ROWS: u32 = 128;
/// Keys in one TMA box. A page size must be a multiple of it for TMA to be used.
pub const BOX_KEYS: u32 = 16;

pub const fn block_keys(dim: u32) -> u32 {
    if dim == 256 { 64 } else { 128 }
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct MappedParams {
    /// The keys and the values, as `[page, head, token, column]`.
    pub maps: [TensorMap; 2],
    pub params: Params,
    /// 0 if the maps are absent, and every load is a `cp.async`.
    pub mapped: u64,
}

/// `SCORES` is the accumulator tiles for one block. The output is `PANELS` accumulators of `SUMS` tiles.
#[inline(always)]
pub fn attend<
    H: Half,
    const DIM: u32,
    const BLOCK: u32,
    const SCORES: usize,
    const SUMS: usize,
    const PANELS: usize,
>(
    all: &MappedParams,
    key_map: MapRef,
) {
    let (params, mapped) = (&all.params, all.mapped != 0);
    // SAFETY: the parameters hold two maps.
    let maps = [key_map, unsafe { key_map.offset(1) }];
    if block::thread() == 0 {
        Rings::<DIM, BLOCK>::init();
        if mapped {
            maps[0].prefetch();
            maps[1].prefetch();
        }
    }
    block::sync();
    let piece = params.first_piece();
    if piece.rows == 0 {
        return;
    }
    let warp = block::warp();
    if warp < 4 {
        wgmma::registers_down::<56>();
        producer::produce::<DIM, BLOCK>(params, piece, warp, maps, mapped);
    } else {
        wgmma::registers_up::<224>();
        consumer::consume::<H, DIM, BLOCK, SCORES, SUMS, PANELS>(params, warp - 4);
    }
}
