//! The Hopper kernel, for prompts and mixed batches.
//!
//! One warpgroup produces: it loads queries, keys and values into rings in shared memory. Two consume, with 64 rows
//! of the tile each, and take turns at the tensor cores so that one's softmax runs under the other's products.

mod consumer;
#[cfg(not(wustite_family = "invariant"))]
pub mod entries;
pub mod general;
mod general_producer;
mod halves;
pub(crate) mod layout;
mod producer;
mod widening;

use wustite_simt::tma::{MapRef, TensorMap};
use wustite_simt::{LINE_BYTES, Size, block, wgmma};

use self::layout::{Layout, Rings};
use super::extras::Options;
use super::params::Params;

pub(crate) const THREADS: u32 = 384;
const TILE_ROWS: u32 = 128;
/// Keys in one TMA box. A page size must be a multiple of it for TMA to be used.
pub const BOX_KEYS: u32 = 16;
/// One panel of that many keys, for one head and one page.
pub const BOX: [u32; 4] = [LINE_BYTES, BOX_KEYS, 1, 1];
/// What a plain kernel with blocks of 128 keys takes where the pages allow. Long prompts are bound by power, and half as
/// many boxes draw less.
pub const TALL_BOX_KEYS: u32 = 2 * BOX_KEYS;

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct MappedParams {
    /// The keys and the values, as `[page, head, token, byte]`.
    pub maps: [TensorMap; 2],
    pub params: Params,
    /// In one of their boxes. It is 0 if the maps are absent, and every load is a `cp.async`.
    pub box_keys: u64,
}

const _: () = assert!(core::mem::offset_of!(MappedParams, box_keys) + 8 == size_of::<MappedParams>(), "no padding");

#[inline(always)]
pub(crate) fn attend<S: Layout>(all: &MappedParams, extras: &S::Extras, key_map: MapRef) {
    let (params, mapped) = (&all.params, all.box_keys != 0);
    // SAFETY: the parameters hold two maps.
    let maps = [key_map, unsafe { key_map.offset(1) }];
    if block::thread() == 0 {
        Rings::<S>::new().init();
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
        if S::ROOMY_PRODUCER {
            wgmma::registers_down::<72>()
        } else {
            wgmma::registers_down::<56>()
        }
        if S::Extras::GENERAL {
            general_producer::produce::<S>(params, extras, piece, warp, maps, mapped);
        } else {
            producer::produce::<S>(params, extras, piece, warp, maps, all.box_keys as u32);
        }
    } else {
        if S::ROOMY_PRODUCER {
            wgmma::registers_up::<216>()
        } else {
            wgmma::registers_up::<224>()
        }
        if const { S::TileRows::VALUE == TILE_ROWS } {
            consumer::consume::<S>(params, extras, warp - 4);
        } else {
            halves::consume::<S>(params, extras, warp - 4);
        }
    }
}
