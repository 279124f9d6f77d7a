//! The planning kernel: once a step, it checks the metadata and divides the work among the workers.
//!
//! Every block sorts the requests and numbers their tiles. Block 0 then adds up each worker's load, and levels the loads
//! by splitting. The others store the tiles, and check the page ids and copy them into the workspace.

mod deal;
mod level;
mod pages;
mod scratch;
mod segmented;

use wustite_simt::{Divisor, block, grid};

use self::deal::Tiles;
pub use self::scratch::shared_bytes;
use self::scratch::{Scratch, Tally};
use super::params::Mask;
use super::request::Metadata;
use super::work::{HEADER_FLAGS, HEADER_WORDS, Workspace};
use crate::common::status::Status;

/// Also the most workers.
pub const THREADS: u32 = 512;
const WARPS: u32 = THREADS / 32;
pub const MAX_BLOCKS: u32 = HEADER_WORDS - HEADER_FLAGS;

/// The tiles start this many times the number of workers into the pieces.
pub const FIRST_TILE: u32 = 4;

/// The unit of cost: a block of keys for a whole tile takes this many.
pub const TICKS: u32 = 16;

/// What the work kernel's steps cost, in ticks.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Costs {
    /// Starting and finishing a piece.
    pub piece: u32,
    /// A block for a request's last rows, if they fill at most half a tile.
    pub remainder_block: u32,
    /// Splitting at all: the partial results' trip through L2.
    pub split: u32,
    /// Merging one more part of a whole tile.
    pub part: u32,
    /// Beyond so many, a second launch merges them, and each costs a sixteenth of that.
    pub most_parts: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct PlanParams {
    pub metadata: Metadata,
    pub workspace: Workspace,
    pub status: Status,
    pub workers: Divisor,
    pub kv_heads: Divisor,
    pub group: Divisor,
    pub mask: Mask,
    pub costs: Costs,
    /// Base-2 logarithms of the keys in a block and of the rows in a tile.
    pub block_shift: u32,
    pub tile_shift: u32,
    /// Tiles have this smaller size if the whole step then takes at most `narrow_blocks`.
    pub narrow_shift: u32,
    pub narrow_blocks: u32,
    /// How many slots there are for partial results.
    pub slots: u32,
    /// Not 0 if the work kernel can draw its tiles.
    pub draws: u32,
}

#[inline(always)]
fn plan<const INVARIANT: bool>(params: &PlanParams) {
    let scratch = Scratch::new(params.workers.get(), params.metadata.requests);
    scratch.clear(params.workers.get());
    block::sync();
    grid::wait_for_previous();
    grid::launch_dependents();
    deal::sort_requests(params, &scratch);
    if grid::block() > 0 {
        pages::copy_page_ids(params, &scratch);
    }
    block::sync();
    let (header, faults) = (params.workspace.header, scratch.tally(Tally::Faults).load());
    if block::thread() == 0 {
        header.offset(HEADER_FLAGS + grid::block()).store(faults);
        if grid::block() == 0 {
            header.cast().store([scratch.tally(Tally::Tokens).load(), params.metadata.pool_pages]);
        }
    }
    if faults != 0 {
        return;
    }
    let tiles = Tiles::<INVARIANT>::number(params, &scratch);
    if grid::block() > 0 {
        tiles.store_later_rounds(params, &scratch);
    } else {
        tiles.add_loads(params, &scratch);
        level::level(params, &scratch, &tiles);
    }
}

#[cfg(not(wustite_family = "invariant"))]
wustite_simt::kernel!(plan_attention(PlanParams), threads = THREADS, min_blocks = 1, plan::<false>);
#[cfg(not(wustite_family = "invariant"))]
wustite_simt::kernel!(plan_invariant_attention(PlanParams), threads = THREADS, min_blocks = 1, plan::<true>);
