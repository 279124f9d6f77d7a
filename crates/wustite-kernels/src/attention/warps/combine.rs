//! The end of a narrow piece: its warps took different keys for the same rows, and now add up their results.

use wustite_simt::math::{exp2, fma, opaque};
use wustite_simt::{Half, Shared, block, warp};

use super::pipeline::{STAGE_BYTES, STAGES};
use super::{NARROW_ROWS, Role, merge_loads, teams};
use crate::attention::merge::{MergeShape, Share, merge};
use crate::attention::output::{Destination, Weight};
use crate::attention::params::Params;
use crate::attention::softmax::{Softmax, finite};
use crate::attention::work::Piece;

/// A reference and a total for each row of each team.
pub const WEIGHTS_BYTES: u32 = 4 * NARROW_ROWS * 8;

/// `stage` is the one that the piece's last block was in, which is free until the next block's barrier.
#[inline(always)]
pub fn finish<H: Half, const DIM: u32>(
    params: &Params,
    piece: &Piece,
    softmax: &Softmax,
    sums: &[[f32; 4]],
    role: Role,
    stage: u32,
) {
    let weights = Shared::<[f32; 2]>::at(STAGES * STAGE_BYTES);
    // Swizzled by row, so that the eight rows of one store fall in different banks.
    let chunk_of = |team: u32, row: u32, chunk: u32| {
        Shared::<[f32; 8]>::at(stage).offset((team * NARROW_ROWS + row) * (DIM / 8) + (chunk ^ (row % 8)))
    };
    let share = Share { warp: role.warp, first_row: role.warp, row_step: 4, end_row: NARROW_ROWS, first_chunk: 0 };
    let ticket = share.take_ticket(params, piece);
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

    let (lanes, warp) = (DIM / 8, role.warp);
    let mut row = warp + 4 * (lane / lanes);
    while row < piece.rows {
        let mut parts = [[f32::NEG_INFINITY, 0.0]; 4];
        for team in 0..teams(DIM) {
            parts[team as usize] = weights.offset(team * NARROW_ROWS + row).load();
        }
        let reference = parts[0][0].max(parts[1][0]).max(parts[2][0].max(parts[3][0]));
        let (mut weight, mut sums) = (Weight { reference, total: 0.0 }, [0.0; 8]);
        for team in 0..teams(DIM) {
            let [own_reference, total] = parts[team as usize];
            let factor = exp2(own_reference - finite(reference));
            weight.total = fma(total, factor, weight.total);
            let from = chunk_of(team, row, lane % lanes).cast::<[f32; 4]>();
            let values = [from.load(), from.offset(1).load()];
            for column in 0..8 {
                sums[column] = fma(values[column / 4][column % 4], factor, sums[column]);
            }
        }
        Destination::of::<DIM>(params, piece, row, weight, 0, lane % lanes == 0).store::<H>(lane % lanes, sums);
        row += 4 * (32 / lanes);
    }
    if ticket.is_last(piece) {
        if DIM == 64 || piece.rows <= 4 * (32 / lanes) {
            merge::<H, DIM>(params, piece, share, MergeShape { lanes, chunks: 1, batch: merge_loads(DIM) });
        } else {
            let chunks = DIM as usize / 64;
            merge::<H, DIM>(params, piece, share, MergeShape { lanes: 8, chunks, batch: merge_loads(DIM) / chunks });
        }
    }
}
