//! The end of a piece. The warps pass their sums through shared memory, which puts each row's columns together and in
//! order, and adds up the teams of a narrow piece.

use wustite_simt::math::{exp2, fma, opaque};
use wustite_simt::{Accumulator, Columns, Shared, block, warp};

use super::layout::{Layout, Slab, WEIGHTS_START};
use super::{GeneralParams, Role, WARPS};
use crate::attention::extras::Options;
use crate::attention::merge::{MergeShape, Share, merge};
use crate::attention::output::{Destination, Weight};
use crate::attention::softmax::{Softmax, finite};
use crate::attention::warps::NARROW_ROWS;
use crate::attention::work::Piece;
use crate::common::ring::Slot;

/// The parts of a split tile that a merge loads at once.
const MERGE_BATCH: u32 = 12;

/// What the teams have found, in 16 rows for each.
#[derive(Clone, Copy)]
struct Results {
    weights: Shared<[f32; 2]>,
    sums: Shared<[f32; 8]>,
}

impl Results {
    /// Swizzled by row, so that the eight rows of one store fall in different banks.
    #[inline(always)]
    fn chunk<S: Layout>(self, row: u32, chunk: u32) -> Shared<[f32; 8]> {
        self.sums.offset(row * S::OUTPUT_CHUNKS + (chunk ^ (row % 8)))
    }

    #[inline(always)]
    fn store<S: Layout>(self, piece: &Piece, softmax: &Softmax<S>, sums: &Accumulator<Slab>, role: Role) {
        let (lane, totals) = (opaque(warp::lane()), softmax.totals());
        for half in 0..2 {
            let own = 8 * half as u32 + lane / 4;
            if role.first_row::<S>(piece) + own >= piece.rows {
                continue;
            }
            let row = role.team * NARROW_ROWS + own;
            if lane % 4 == 0 && role.member == 0 {
                self.weights.offset(row).store([softmax.reference[half], totals[half]]);
            }
            for pair in 0..Slab::STEPS {
                let chunk = |at: u32| self.chunk::<S>(row, role.member * Slab::TILES as u32 + 2 * pair as u32 + at);
                let [[a, b], [c, d]] = [0, 1].map(|at| [0, 1].map(|column| sums[2 * pair + at][2 * half + column]));
                if S::FP8 {
                    chunk(lane % 4 / 2).cast().offset(lane % 2).store([a, c, b, d]);
                } else {
                    chunk(0).cast().offset(lane % 4).store([a, b]);
                    chunk(1).cast().offset(lane % 4).store([c, d]);
                }
            }
        }
    }

    /// A row's weight, and each team's factor. In a wide piece, one team has the whole row.
    #[inline(always)]
    fn weigh<S: Layout>(self, row: u32, teams: u32) -> (Weight, [f32; WARPS as usize]) {
        let mut parts = [[f32::NEG_INFINITY, 0.0]; WARPS as usize];
        for team in 0..S::TEAMS {
            if team < teams {
                parts[team as usize] = self.weights.offset(team * NARROW_ROWS + row).load();
            }
        }
        let parts = &parts[..S::TEAMS as usize];
        let reference = parts.iter().fold(f32::NEG_INFINITY, |top, part| top.max(part[0]));
        let (mut total, mut factors) = (0.0, [0.0; _]);
        for (factor, part) in factors.iter_mut().zip(parts) {
            *factor = exp2(part[0] - finite(reference));
            total = fma(part[1], *factor, total);
        }
        (Weight { reference, total }, factors)
    }
}

/// `stage` is the one that the piece's last block was in, which is free until the next block's barrier.
#[inline(always)]
pub fn finish<S: Layout>(
    GeneralParams { params, extras }: &GeneralParams,
    piece: &Piece,
    softmax: &Softmax<S>,
    sums: &Accumulator<Slab>,
    role: Role,
    (stage, value_scale): (Slot, f32),
) {
    let results = Results { weights: Shared::at(WEIGHTS_START), sums: stage.bytes().cast() };
    let warp = role.team * S::MEMBERS + role.member;
    let share = Share { warp, first_row: warp, row_step: WARPS, end_row: piece.rows, first_chunk: 0 };
    let ticket = share.take_ticket::<S>(params, piece);
    block::sync();
    results.store(piece, softmax, sums, role);
    block::sync();

    let (lanes, teams) = (S::OUTPUT_CHUNKS.min(32), if piece.rows <= NARROW_ROWS { S::TEAMS } else { 1 });
    let (mut row, lane) = (warp + WARPS * (warp::lane() / lanes), warp::lane() % lanes);
    while row < piece.rows {
        let (weight, factors) = results.weigh::<S>(row, teams);
        let mut to = Destination::of::<S>(params, piece, row, weight, 0, lane == 0);
        to.factor *= value_scale * S::SCALE_FACTOR;
        for turn in 0..S::OUTPUT_CHUNKS / lanes {
            let (chunk, mut sums) = (lane + turn * lanes, [0.0; 8]);
            for team in 0..S::TEAMS {
                if team < teams {
                    let from = results.chunk::<S>(team * NARROW_ROWS + row, chunk).cast::<[f32; 4]>();
                    let values = [from.load(), from.offset(1).load()];
                    sums = core::array::from_fn(|at| fma(values[at / 4][at % 4], factors[team as usize], sums[at]));
                }
            }
            if extras.stores_chunk(piece, chunk) {
                to.store::<S::Query>(chunk, sums);
            }
        }
        row += WARPS * (32 / lanes);
    }
    if ticket.is_last(piece) {
        let shape = const {
            let lanes = if S::OUTPUT_CHUNKS < 32 { S::OUTPUT_CHUNKS } else { 32 };
            MergeShape::new(lanes, S::OUTPUT_CHUNKS, (MERGE_BATCH * S::OUTPUT_CHUNKS / lanes) as usize)
        };
        merge::<S>(params, extras, piece, share, shape);
    }
}
