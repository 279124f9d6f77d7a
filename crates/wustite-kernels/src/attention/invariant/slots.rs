//! The segments of a split tile, on their way to the warp that folds them.
//!
//! The tickets and the polling are those of [`merge`](crate::attention::merge). Here a slot is one row of one segment:
//! its reference and total, and its sums as they are, in F32.

use wustite_simt::{Global, warp};

use super::{Fold, Seat, settle};
use crate::attention::extras::Options;
use crate::attention::merge::Share;
use crate::attention::output::{Destination, Weight};
use crate::attention::params::Params;
use crate::attention::shape::Shape;
use crate::attention::softmax::Softmax;
use crate::attention::work::{HIGHEST_IN_SLOT, Piece, VACANT};

/// The vectors that a lane has in flight.
const LOADS: usize = 16;

#[derive(Clone, Copy)]
struct Slot {
    weight: Global<[u32; 2]>,
    sums: Global<[u32; 4]>,
}

impl Slot {
    /// The row's later segments follow it.
    #[inline(always)]
    fn of<S: Shape>(params: &Params, piece: &Piece, row: u32, part: u32) -> Self {
        let first = Self { weight: params.workspace.partial_lse.cast(), sums: params.workspace.partial_out };
        first.after::<S>(piece.slot + row * piece.parts() + part)
    }

    #[inline(always)]
    fn after<S: Shape>(self, slots: u32) -> Self {
        Self { weight: self.weight.offset(slots), sums: self.sums.offset(slots * 2 * S::OUTPUT_CHUNKS) }
    }
}

/// Leaves a warp's part of this piece's segment.
#[inline(always)]
pub fn store<S: Shape>(params: &Params, piece: &Piece, softmax: &Softmax<S>, sums: &[[f32; 4]], seat: Seat) {
    let (lane, weights) = (warp::lane(), softmax.weights());
    let bits = |low: f32, high: f32| [low.to_bits().min(HIGHEST_IN_SLOT), high.to_bits().min(HIGHEST_IN_SLOT)];
    for half in 0..2 {
        let row = seat.first_row + 8 * half as u32 + lane / 4;
        if row < piece.rows {
            let slot = Slot::of::<S>(params, piece, row, piece.part());
            if lane % 4 == 0 && seat.first_chunk == 0 {
                slot.weight.store_relaxed(bits(weights[half].reference, weights[half].total));
            }
            let first = slot.sums.cast::<[u32; 2]>().offset(4 * seat.first_chunk + lane % 4);
            for (index, tile) in sums.iter().enumerate() {
                first.offset(4 * index as u32).store_relaxed(bits(tile[2 * half], tile[2 * half + 1]));
            }
        }
    }
}

/// Folds a warp's share of the rows into the output, and leaves their slots vacant.
#[inline(always)]
pub fn fold<S: Shape>(params: &Params, extras: &S::Extras, piece: &Piece, share: Share, value_scale: f32) {
    let (mut first, end, lanes) = (share.first_row, share.end_row.min(piece.rows), S::OUTPUT_CHUNKS.min(32));
    warp::sync();
    while first < end {
        let (row, member) = (first + warp::lane() / lanes * share.row_step, warp::lane() % lanes);
        let (weight, sums) = fold_row::<S>(params, piece, row, row < end, member);
        if row < end {
            let to = Destination::output::<S>(params, piece, row, weight, member == 0);
            for turn in 0..S::OUTPUT_CHUNKS / lanes {
                let (chunk, sums) = (member + turn * lanes, &sums.as_flattened()[8 * turn as usize..]);
                if extras.has_output_chunk(chunk) {
                    to.store::<S::Query>(chunk, core::array::from_fn(|at| settle(sums[at], value_scale)));
                }
            }
        }
        first += 32 / lanes * share.row_step;
    }
}

/// A lane takes the output's chunk number `member`, and in a row of 512 also the one 32 further on.
#[inline(always)]
fn fold_row<S: Shape>(params: &Params, piece: &Piece, row: u32, live: bool, member: u32) -> (Weight, [[f32; 4]; 4]) {
    let vectors = const { 2 * S::OUTPUT_CHUNKS.div_ceil(32) as usize };
    let (mut weight, mut sums, batch) = (Weight::NONE, [[0.0; 4]; 4], LOADS / vectors);
    let mut first = 0;
    while first < piece.parts() {
        let count = if live { (piece.parts() - first) as usize } else { 0 };
        let slot = Slot::of::<S>(params, piece, row, first);
        let own = Slot { sums: slot.sums.offset(2 * member), ..slot };
        let weight_of = |part: usize| own.after::<S>(part as u32).weight;
        let sums_of = |part: usize, at: usize| own.after::<S>(part as u32).sums.offset((at / 2 * 64 + at % 2) as u32);
        let (mut weights, mut loaded) = ([[0; 2]; LOADS / 2], [[0; 4]; LOADS]);
        loop {
            for part in 0..batch {
                if part < count {
                    weights[part] = weight_of(part).load_relaxed();
                    for at in 0..vectors {
                        loaded[part * vectors + at] = sums_of(part, at).load_relaxed();
                    }
                }
            }
            let mut highest = [0; 4];
            for load in 0..LOADS {
                for word in 0..4 {
                    highest[word] = highest[word].max(loaded[load][word]);
                }
                highest[load % 4] = highest[load % 4].max(weights[load / 2][load % 2]);
            }
            if !warp::any(highest[0].max(highest[1]).max(highest[2].max(highest[3])) == VACANT) {
                break;
            }
        }
        for part in 0..batch {
            if part < count {
                let [reference, total] = weights[part].map(f32::from_bits);
                let fold;
                (fold, weight) = Fold::new(weight, Weight { reference, total });
                if member == 0 {
                    weight_of(part).store_relaxed([VACANT; 2]);
                }
                for at in 0..vectors {
                    sums_of(part, at).store_relaxed([VACANT; 4]);
                    for word in 0..4 {
                        sums[at][word] = fold.apply(sums[at][word], f32::from_bits(loaded[part * vectors + at][word]));
                    }
                }
            }
        }
        first += batch as u32;
    }
    (weight, sums)
}
