//! The warpgroups that compute.

use wustite_simt::math::opaque;
use wustite_simt::{Half, Shared, Tile, block, warp, wgmma};

use super::TILE_ROWS;
use super::rings::{Rings, Slot};
use crate::attention::merge::{MergeShape, Share, merge};
use crate::attention::output::store_tiles;
use crate::attention::params::Params;
use crate::attention::softmax::{Softmax, pack_weights, rescale};
use crate::attention::work::Piece;

/// One warp's dealings with the others, for one piece.
#[derive(Clone, Copy)]
struct Crew {
    /// From 0 to 7.
    warp: u32,
    /// Whether the piece has rows for both warpgroups. If not, the first works alone.
    paired: bool,
}

impl Crew {
    #[inline(always)]
    fn take_turn(self) {
        if self.paired {
            block::barrier_sync(1 + self.warp / 4, 256);
        }
    }

    #[inline(always)]
    fn pass_turn(self) {
        if self.paired {
            block::barrier_arrive(2 - self.warp / 4, 256);
        }
    }

    #[inline(always)]
    fn release<const ROWS: u32>(self, slot: Slot<ROWS>) {
        if warp::lane() == 0 {
            slot.empty.arrive(if self.paired { 1 } else { 2 });
        }
    }
}

#[inline(always)]
pub fn consume<
    H: Half,
    const DIM: u32,
    const BLOCK: u32,
    const SCORES: usize,
    const SUMS: usize,
    const PANELS: usize,
>(
    params: &Params,
    warp: u32,
) {
    let (mut rings, both) = (Rings::<DIM, BLOCK>::default(), Crew { warp, paired: true });
    if warp >= 4 {
        both.pass_turn();
    }
    loop {
        let (queries, record) = rings.next_queries();
        queries.wait_full();
        let piece = Piece::load_shared(record);
        if warp::any(piece.rows == 0) {
            break;
        }
        let crew = Crew { warp, paired: warp::any(piece.rows > TILE_ROWS / 2) };
        if crew.paired || warp < 4 {
            attend_piece::<H, DIM, BLOCK, SCORES, SUMS, PANELS>(params, &piece, record, queries, &mut rings, crew);
        } else {
            rings.skip(&piece);
            queries.empty.arrive(1);
        }
        if warp::any(piece.next == 0) {
            break;
        }
    }
    if warp < 4 {
        both.take_turn();
    }
}

#[inline(always)]
fn attend_piece<
    H: Half,
    const DIM: u32,
    const BLOCK: u32,
    const SCORES: usize,
    const SUMS: usize,
    const PANELS: usize,
>(
    params: &Params,
    piece: &Piece,
    record: Shared<Piece>,
    queries: Slot<TILE_ROWS>,
    rings: &mut Rings<DIM, BLOCK>,
    crew: Crew,
) {
    let first_row = 16 * crew.warp;
    let mut softmax = Softmax::new(params, piece, first_row);
    let (mut scores, mut sums) = ([[0.0; 4]; SCORES], [[[0.0; 4]; SUMS]; PANELS]);
    let mut weights = [[0; 4]; 8];
    let (mut start, end) = (warp::shuffle(piece.start, 0), warp::shuffle(piece.end, 0));
    let warpgroup = crew.warp / 4;

    // The turn comes first: a warpgroup that skipped pieces may be laps ahead of the ring until the other is here.
    crew.take_turn();
    let keys = rings.next_block();
    keys.wait_full();
    start_scores::<H, DIM, BLOCK, SCORES>(&mut scores, queries.tile, warpgroup, keys.tile);
    crew.pass_turn();
    wgmma::wait::<0>();
    wgmma::settle(&mut scores);
    crew.release(keys);

    // Opaque, or the first iteration is peeled and the code no longer fits the instruction cache as well.
    let first = opaque(start);
    let values = loop {
        softmax.prepare(params, &mut scores, start);
        if start == first || !softmax.try_weigh::<H>(params, &scores, &mut weights) {
            let factors = softmax.weigh(params, &mut scores);
            for step in 0..SCORES / 2 {
                weights[step] = pack_weights::<H>(&scores, step);
            }
            rescale(sums.as_flattened_mut(), factors);
        }
        let values = rings.next_block();
        values.wait_full();
        start += BLOCK;
        if start >= end {
            break values;
        }
        let keys = rings.next_block();
        keys.wait_full();
        crew.take_turn();
        start_sums::<H, BLOCK, SUMS, PANELS>(&mut sums, &weights, values.tile);
        start_scores::<H, DIM, BLOCK, SCORES>(&mut scores, queries.tile, warpgroup, keys.tile);
        crew.pass_turn();
        wgmma::wait::<1>();
        crew.release(values);
        wgmma::wait::<0>();
        sums.iter_mut().for_each(wgmma::settle);
        wgmma::settle(&mut scores);
        crew.release(keys);
    };

    start_sums::<H, BLOCK, SUMS, PANELS>(&mut sums, &weights, values.tile);
    // Read again, so that it takes no registers in the loop.
    let piece = &Piece::load_shared(record);
    queries.empty.arrive(1);
    let share = Share { warp: crew.warp, first_row, row_step: 1, end_row: first_row + 16, first_chunk: 0 };
    let ticket = share.take_ticket(params, piece);
    wgmma::wait::<0>();
    sums.iter_mut().for_each(wgmma::settle);
    crew.release(values);
    if first_row < piece.rows {
        store_tiles::<H, DIM>(params, piece, &softmax, sums.as_flattened(), first_row, 0);
        if ticket.is_last(piece) {
            merge::<H, DIM>(params, piece, share, MergeShape::for_rows_of(DIM, 16));
        }
    }
}

/// Starts `scores = Q K^T`.
#[inline(always)]
fn start_scores<H: Half, const DIM: u32, const BLOCK: u32, const SCORES: usize>(
    scores: &mut [[f32; 4]; SCORES],
    queries: Tile<TILE_ROWS>,
    warpgroup: u32,
    keys: Tile<BLOCK>,
) {
    let queries = queries.opaque();
    wgmma::fence();
    for step in 0..DIM / 16 {
        let (a, b) = (queries.columns_inner(64 * warpgroup, step), keys.columns_inner(0, step));
        wgmma::multiply_shared::<H, SCORES>(scores, a, b, step > 0);
    }
    wgmma::commit();
}

/// Starts `sums += weights V`.
#[inline(always)]
fn start_sums<H: Half, const BLOCK: u32, const SUMS: usize, const PANELS: usize>(
    sums: &mut [[[f32; 4]; SUMS]; PANELS],
    weights: &[[u32; 4]; 8],
    values: Tile<BLOCK>,
) {
    sums.iter_mut().for_each(wgmma::settle);
    wgmma::fence();
    for step in 0..BLOCK / 16 {
        for (panel, sums) in sums.iter_mut().enumerate() {
            wgmma::multiply_registers::<H, SUMS>(
                sums,
                weights[step as usize],
                values.rows_inner(2 * panel as u32, step),
            );
        }
    }
    wgmma::commit();
}
