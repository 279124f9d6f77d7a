//! The end of a narrow piece: its warps took different keys for the same rows, and now add up their results.

use wustite_simt::math::{exp2, fma, opaque};
use wustite_simt::{Shared, block, warp};

use super::layout::{Layout, WEIGHTS_START};
use super::{NARROW_ROWS, Role, WARPS};
use crate::attention::merge::{MergeShape, Share, merge};
use crate::attention::output::{Destination, Weight};
use crate::attention::params::Params;
use crate::attention::softmax::{Softmax, finite};
use crate::attention::work::Piece;
use crate::common::ring::Slot;

/// `stage` is the one that the piece's last block was in, which is free until the next block's barrier.
#[inline(always)]
pub fn finish<S: Layout>(
    params: &Params,
    piece: &Piece,
    softmax: &Softmax<S>,
    sums: &[[f32; 4]],
    role: Role,
    stage: Slot,
) {
    let weights = Shared::<[f32; 2]>::at(WEIGHTS_START);
    // Swizzled by row, so that the eight rows of one store fall in different banks.
    let chunk_of = |team: u32, row: u32, chunk: u32| {
        stage.bytes().cast::<[f32; 8]>().offset((team * NARROW_ROWS + row) * S::OUTPUT_CHUNKS + (chunk ^ (row % 8)))
    };
    let share = Share { warp: role.warp, first_row: role.warp, row_step: WARPS, end_row: NARROW_ROWS, first_chunk: 0 };
    let ticket = share.take_ticket::<S>(params, piece);
    let (lane, totals) = (opaque(warp::lane()), softmax.totals());
    block::sync();
    for half in 0..2 {
        let row = 8 * half as u32 + lane / 4;
        if row < piece.rows {
            if lane % 4 == 0 && role.first_chunk == 0 {
                weights.offset(role.team * NARROW_ROWS + row).store([softmax.reference[half], totals[half]]);
            }
            for (index, tile) in sums.iter().enumerate() {
                let chunk = chunk_of(role.team, row, role.first_chunk + index as u32);
                chunk.cast().offset(lane % 4).store([tile[2 * half], tile[2 * half + 1]]);
            }
        }
    }
    block::sync();

    let (lanes, warp) = (S::OUTPUT_CHUNKS, role.warp);
    let mut row = warp + WARPS * (lane / lanes);
    while row < piece.rows {
        let mut parts = [[f32::NEG_INFINITY, 0.0]; 4];
        for team in 0..S::TEAMS {
            parts[team as usize] = weights.offset(team * NARROW_ROWS + row).load();
        }
        let reference = parts[0][0].max(parts[1][0]).max(parts[2][0].max(parts[3][0]));
        let (mut weight, mut sums) = (Weight { reference, total: 0.0 }, [0.0; 8]);
        for team in 0..S::TEAMS {
            let [own_reference, total] = parts[team as usize];
            let factor = exp2(own_reference - finite(reference));
            weight.total = fma(total, factor, weight.total);
            let from = chunk_of(team, row, lane % lanes).cast::<[f32; 4]>();
            let values = [from.load(), from.offset(1).load()];
            for column in 0..8 {
                sums[column] = fma(values[column / 4][column % 4], factor, sums[column]);
            }
        }
        Destination::of::<S>(params, piece, row, weight, 0, lane % lanes == 0).store::<S::Query>(lane % lanes, sums);
        row += WARPS * (32 / lanes);
    }
    if ticket.is_last(piece) {
        // Rows that go side by side leave registers for only a few parts of a wide head.
        if lanes == 8 || piece.rows <= WARPS * (32 / lanes) || lanes == 32 && piece.rows <= 2 * WARPS {
            merge::<S>(
                params,
                &(),
                piece,
                share,
                const { MergeShape::new(S::OUTPUT_CHUNKS, S::OUTPUT_CHUNKS, S::MERGE_LOADS) },
            );
        } else {
            merge::<S>(params, &(), piece, share, const { MergeShape::new(8, S::OUTPUT_CHUNKS, S::MERGE_LOADS) });
        }
    }
}
