//! The planning kernel: once a step, it checks the metadata and divides the work among the workers.
//!
//! Block 0 sorts the requests, deals their tiles out, and levels the loads by splitting. The other blocks check the
//! page ids and copy them into the workspace.

mod deal;
mod level;
mod scratch;

use wustite_simt::{Divisor, block, grid, warp};

pub use self::scratch::shared_bytes;
use self::scratch::{Scratch, Tally};
use super::params::Mask;
use super::request::Metadata;
use super::work::{COUNTERS_PER_SLOT, HEADER_FLAGS, HEADER_WORDS, Workspace};
use crate::common::status::{Code, Status};

/// Also the most workers.
pub const THREADS: u32 = 512;
const WARPS: u32 = THREADS / 32;
pub const MAX_BLOCKS: u32 = HEADER_WORDS - HEADER_FLAGS;

/// The unit of cost: a block of keys for a whole tile takes this many.
pub const TICKS: u32 = 16;

/// In batch-invariant mode, the most pieces that a decode tile is split into.
pub const FIXED_PARTS: u32 = 16;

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
    /// Tiles have 16 rows if the whole step then takes at most this many blocks.
    pub narrow_blocks: u32,
    /// Not 0 in batch-invariant mode.
    pub invariant: u32,
    pub slots: u32,
}

#[inline(always)]
pub fn plan(params: &PlanParams) {
    let scratch = Scratch::new(params.workers.get(), params.metadata.requests);
    scratch.clear(params.workers.get());
    block::sync();
    grid::wait_for_previous();
    grid::launch_dependents();
    if grid::block() == 0 {
        deal::sort_requests(params, &scratch);
    } else {
        copy_page_ids(params, &scratch);
    }
    // A launch that was cut short may have left counts behind.
    let mut counter = grid::block() * THREADS + block::thread();
    while counter < params.slots * COUNTERS_PER_SLOT {
        params.workspace.counters.offset(counter).store(0);
        counter += grid::blocks() * THREADS;
    }
    block::sync();
    let faults = scratch.tally(Tally::Faults).load();
    let header = params.workspace.header;
    if block::thread() == 0 {
        header.offset(HEADER_FLAGS + grid::block()).store(faults);
    }
    if grid::block() == 0 {
        if block::thread() == 0 {
            header.cast().store([scratch.tally(Tally::Tokens).load(), params.metadata.pool_pages]);
        }
        if faults == 0 {
            let tiles = deal::deal_tiles(params, &scratch);
            level::level(params, &scratch, &tiles);
        }
    }
}

/// Spreads the warps evenly over the requests.
#[inline(always)]
fn copy_page_ids(params: &PlanParams, scratch: &Scratch) {
    const BATCH: u32 = 8;
    let metadata = &params.metadata;
    let (warps, warp) = ((grid::blocks() - 1) * WARPS, (grid::block() - 1) * WARPS + block::thread() / 32);
    let team = wustite_simt::math::div(warps, metadata.requests).max(1);
    let mut index = wustite_simt::math::div(warp, team);
    let member = (warp - index * team) * 32 + warp::lane();
    while index < metadata.requests {
        // Block 0 reports a bad request.
        if let Ok(request) = metadata.request(index, |at| at.load()) {
            let (from, count) = metadata.pages(index, &request);
            let mut first = member;
            while first < count {
                let at = |step: usize| first + step as u32 * 32 * team;
                let mut ids = [0; BATCH as usize];
                for (step, id) in ids.iter_mut().enumerate() {
                    *id = from.offset(at(step).min(count - 1)).load();
                }
                for (step, &id) in ids.iter().enumerate() {
                    if id as u32 >= metadata.pool_pages {
                        params.status.report(Code::PageId, index, id);
                        scratch.tally(Tally::Faults).fetch_max(1);
                    } else if at(step) < count {
                        params.workspace.page_ids.offset(request.first_page + at(step)).store(id as u32);
                    }
                }
                first += BATCH * 32 * team;
            }
        }
        index += warps;
    }
}
