//! Merging the pieces of a split tile, with no fence and no second launch.
//!
//! A warp that has finished its keys takes a ticket, and then writes its rows to a slot. The one with the last ticket
//! reads all the slots until none is [`VACANT`]. It adds them in the order of their keys, so the bits do not depend on
//! timing, and leaves them vacant again.
//!
//! That cannot deadlock. Every other ticket is held by a warp that is running, and that has only its own products to
//! wait for before it writes, or in a narrow piece the other warps of its block. None of those is polling: they all
//! passed this piece's first barrier, so they have left every earlier merge, and this piece's comes after the writes.

use wustite_simt::math::{exp2, fma};
use wustite_simt::{Half, warp};

use super::extras::Options;
use super::output::{Destination, Weight};
use super::params::Params;
use super::shape::Shape;
use super::softmax::finite;
use super::work::{COUNTERS_PER_SLOT, Piece, VACANT};

/// With 512 columns, a tile of more pieces is left to a second launch.
pub const MOST_WIDE_PARTS: u32 = 4;

/// The part of a tile that one warp writes: rows `first_row`, `first_row + row_step` and so on below `end_row`.
#[derive(Clone, Copy)]
pub struct Share {
    pub warp: u32,
    pub first_row: u32,
    pub row_step: u32,
    pub end_row: u32,
    pub first_chunk: u32,
}

/// Held by lane 0.
#[derive(Clone, Copy)]
pub struct Ticket(u32);

impl Share {
    /// Call this before writing the share, which then hides the ticket's trip to L2.
    #[inline(always)]
    pub fn take_ticket<S: Shape>(&self, params: &Params, piece: &Piece) -> Ticket {
        // An invariant tile has more slots than warps that fold them, so one counter for each is enough.
        let per_slot = const { if S::INVARIANT { 1 } else { COUNTERS_PER_SLOT } };
        let counter = params.workspace.counters.offset(piece.slot * per_slot + self.warp);
        let is_left = const { S::OUTPUT_CHUNKS > 32 && !S::INVARIANT } && piece.parts() > MOST_WIDE_PARTS;
        let wanted = piece.split != 0 && !is_left && self.first_row < piece.rows && warp::lane() == 0;
        Ticket(if wanted { counter.take_ticket(piece.parts() - 1) + 1 } else { 0 })
    }
}

impl Ticket {
    #[inline(always)]
    pub fn is_last(self, piece: &Piece) -> bool {
        piece.split != 0 && warp::any(self.0 == piece.parts())
    }
}

/// How a warp spreads a merge over its lanes and registers. A merge is bound by the latency of L2, so it keeps as
/// many loads in flight as its registers allow.
#[derive(Clone, Copy)]
pub struct MergeShape {
    /// For each row.
    lanes: u32,
    /// For each lane.
    chunks: usize,
    /// Parts loaded at once.
    batch: usize,
}

const MOST_CHUNKS: usize = 4;
const LARGEST_BATCH: usize = 16;

impl MergeShape {
    /// For `lanes` to each row of this many chunks, and registers for `loads` chunks in each lane.
    pub const fn new(lanes: u32, row_chunks: u32, loads: usize) -> Self {
        let chunks = (row_chunks / lanes) as usize;
        assert!(32u32.is_multiple_of(lanes) && row_chunks.is_multiple_of(lanes), "lanes share out rows evenly");
        assert!(chunks <= MOST_CHUNKS && loads / chunks <= LARGEST_BATCH, "the loads fit the register arrays");
        Self { lanes, chunks, batch: loads / chunks }
    }

    /// For a warp that has 16 such rows: as many at once as it can.
    pub const fn for_whole_tiles(row_chunks: u32, loads: usize) -> Self {
        let lanes = row_chunks / MOST_CHUNKS as u32;
        Self::new(if lanes < 4 { 4 } else { lanes }, row_chunks, loads)
    }
}

/// Merges a warp's share of a tile into the output.
#[inline(always)]
pub fn merge<S: Shape>(params: &Params, extras: &S::Extras, piece: &Piece, share: Share, shape: MergeShape) {
    let (mut first, end) = (share.first_row, share.end_row.min(piece.rows));
    warp::sync();
    while first < end {
        let row = first + warp::lane() / shape.lanes * share.row_step;
        merge_row::<S>(params, extras, piece, row, row < end, share.first_chunk, shape);
        first += 32 / shape.lanes * share.row_step;
    }
}

#[inline(always)]
fn merge_row<S: Shape>(
    params: &Params,
    extras: &S::Extras,
    piece: &Piece,
    row: u32,
    live: bool,
    first_chunk: u32,
    shape: MergeShape,
) {
    let member = warp::lane() % shape.lanes;
    let chunk = |index: usize| first_chunk + member + index as u32 * shape.lanes;
    let mut weight = Weight::NONE;
    let mut sums = [[0.0; 8]; MOST_CHUNKS];
    let mut first = 0;
    while first < piece.parts() {
        let count = if live { (piece.parts() - first) as usize } else { 0 };
        let (first_lse, first_values) = params.partial::<S>(piece.slot + first, row, first_chunk);
        let lse_of = |part: usize| first_lse.offset(2 * part as u32);
        let values_of = |part: usize, at: usize| {
            first_values.offset(chunk(0)).offset(part as u32 * S::OUTPUT_CHUNKS).offset(at as u32 * shape.lanes)
        };
        let mut lse = [f32::NEG_INFINITY; LARGEST_BATCH];
        let mut values = [[[0; 4]; MOST_CHUNKS]; LARGEST_BATCH];
        loop {
            for part in 0..shape.batch {
                if part < count {
                    lse[part] = f32::from_bits(lse_of(part).load_relaxed());
                    for at in 0..shape.chunks {
                        values[part][at] = values_of(part, at).load_relaxed();
                    }
                }
            }
            let mut highest = [0; 4];
            for part in 0..shape.batch {
                highest[part % 4] = highest[part % 4].max(lse[part].to_bits());
                for word in 0..4 * shape.chunks {
                    highest[word % 4] = highest[word % 4].max(values[part][word / 4][word % 4]);
                }
            }
            if !warp::any(highest[0].max(highest[1]).max(highest[2].max(highest[3])) == VACANT) {
                break;
            }
        }
        let reference = lse[..shape.batch].iter().fold(weight.reference, |top, &lse| top.max(lse));
        let kept = exp2(weight.reference - finite(reference));
        weight = Weight { reference, total: weight.total * kept };
        sums[..shape.chunks].as_flattened_mut().iter_mut().for_each(|sum| *sum *= kept);
        for part in 0..shape.batch {
            if part < count {
                let share = exp2(lse[part] - finite(reference));
                weight.total += share;
                if member == 0 {
                    lse_of(part).store_relaxed(VACANT);
                }
                for at in 0..shape.chunks {
                    values_of(part, at).store_relaxed([VACANT; 4]);
                    for column in 0..8 {
                        let value = S::Query::unpack(values[part][at][column / 2])[column % 2];
                        sums[at][column] = fma(value, share, sums[at][column]);
                    }
                }
            }
        }
        first += shape.batch as u32;
    }
    if live {
        let to = Destination::output::<S>(params, piece, row, weight, member == 0);
        for at in 0..shape.chunks {
            if !S::Extras::GENERAL || extras.has_output_chunk(chunk(at)) {
                to.store::<S::Query>(chunk(at), sums[at]);
            }
        }
    }
}
