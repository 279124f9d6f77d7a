//! Planning in batch-invariant mode, where a tile is either whole or split into all its segments.
//!
//! Both give the same bits, so the choice may follow the batch. It takes the place of levelling.

use wustite_simt::block;
use wustite_simt::math::div;

use super::deal::keys_in_reach;
use super::scratch::{Scratch, Tally};
use super::{PlanParams, THREADS};
use crate::attention::invariant::segments::Segments;
use crate::attention::request::Request;
use crate::attention::warps::NARROW_ROWS;
use crate::attention::work::Piece;

/// A step whose tiles of few rows are all split takes about this many thirds of a worker's mean load.
const THIN_SPLIT_THIRDS: u32 = 4;

/// About what folding the slots of a full tile takes, in blocks.
const THICK_FOLD_BLOCKS: u32 = 16;

/// The first segment that any query of the request sees, and how many there are from that one on.
#[inline(always)]
fn span(params: &PlanParams, request: &Request) -> (u32, u32) {
    let segments = Segments::new(params.mask);
    let first = segments.index(params.mask.visible(request.keys as i32 - request.queries as i32, request.keys).0);
    (first, segments.index(request.keys.saturating_sub(1)).saturating_sub(first) + 1)
}

/// The slots that it would take to split the request, or 0 if that is not worth while.
#[inline(always)]
fn slots_wanted(params: &PlanParams, scratch: &Scratch, request: &Request) -> u32 {
    let (rows, (_, parts)) = (request.queries * params.group.get(), span(params, request));
    let blocks = keys_in_reach(params, request) >> params.block_shift;
    let mean = params.workers.quotient(scratch.tally(Tally::NarrowBlocks).load());
    // As if every tile were like this one. A last round that few workers have is quick, since memory is then free.
    let rounds = div(mean + blocks - blocks / 4, blocks.max(1)).max(1);
    let is_long = match rows <= NARROW_ROWS {
        true => 3 * rounds * blocks > THIN_SPLIT_THIRDS * mean,
        false => blocks > mean + THICK_FOLD_BLOCKS,
    };
    let slots = (rows * params.kv_heads.get()) as u64 * parts as u64;
    if is_long && parts > 1 && slots < params.slots as u64 { slots as u32 } else { 0 }
}

/// Gives slots to the requests that want them, longest first, while there are any. Each thread acts for one of the
/// first [`THREADS`] in sorted order, and the others stay whole. Slot 0 is unused: its counter is that of the draws.
#[inline(always)]
pub fn assign_slots(params: &PlanParams, scratch: &Scratch) {
    let rank = block::thread();
    let wanted =
        if rank < params.metadata.requests { slots_wanted(params, scratch, &scratch.request(rank)) } else { 0 };
    let ([before], _) = scratch.scan([wanted]);
    scratch.first_slots.offset(rank).store(if wanted > 0 && before + wanted < params.slots { 1 + before } else { 0 });
    block::sync();
}

#[inline(always)]
fn first_slot(scratch: &Scratch, rank: u32) -> u32 {
    if rank < THREADS { scratch.first_slots.offset(rank).load() } else { 0 }
}

/// How many pieces each of the request's tiles is.
#[inline(always)]
pub fn parts(params: &PlanParams, scratch: &Scratch, rank: u32, request: &Request) -> u32 {
    if first_slot(scratch, rank) == 0 { 1 } else { span(params, request).1 }
}

/// One segment of a split request's tile. It has no keys if only the request's other tiles reach that segment.
#[inline(always)]
pub fn cut(params: &PlanParams, scratch: &Scratch, rank: u32, request: &Request, tile: Piece, part: u32) -> Piece {
    let (segments, (first, parts)) = (Segments::new(params.mask), span(params, request));
    let start = segments.start(first + part);
    let rows_before = tile.first_row * params.kv_heads.get() + tile.kv_head * tile.rows;
    Piece {
        start: tile.start.max(start),
        end: tile.end.min(segments.end_of(start)),
        slot: first_slot(scratch, rank) + rows_before * parts,
        split: part << 16 | parts,
        ..tile
    }
}
