//! The warpgroups that compute.

use wustite_simt::math::opaque;
use wustite_simt::wgmma::{self, Width};
use wustite_simt::{Accumulator, Columns, Fragment, N, Shared, Size, block, warp};

use super::TILE_ROWS;
use super::layout::{KeyTile, Layout, QueryTile, Rings, SumTile};
use crate::attention::extras::{Options, Side};
use crate::attention::invariant::segments::Segments;
use crate::attention::invariant::{self, Carry, Seat};
use crate::attention::merge::{MergeShape, Share, merge};
use crate::attention::output::store_tiles;
use crate::attention::params::Params;
use crate::attention::softmax::{Softmax, rescale};
use crate::attention::warps::NARROW_ROWS;
use crate::attention::work::Piece;
use crate::common::ring::Slot;

/// Half the keys of a block of 128.
type HalfBlock = N<64>;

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
    fn release(self, slot: Slot) {
        if warp::lane() == 0 {
            slot.empty().arrive(if self.paired { 1 } else { 2 });
        }
    }
}

#[inline(always)]
pub fn consume<S: Layout>(params: &Params, extras: &S::Extras, warp: u32) {
    let (mut rings, both) = (Rings::<S>::new(), Crew { warp, paired: true });
    if warp >= 4 {
        both.pass_turn();
    }
    loop {
        let (queries, record) = rings.take_queries();
        queries.wait_full();
        let piece = Piece::load_shared(record);
        if warp::any(piece.rows == 0) {
            break;
        }
        let crew = Crew { warp, paired: warp::any(piece.rows > TILE_ROWS / 2) };
        if crew.paired || warp < 4 {
            attend_piece(params, extras, &piece, record, queries, &mut rings, crew);
        } else {
            rings.skip(&piece);
            queries.empty().arrive(1);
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
fn attend_piece<S: Layout>(
    params: &Params,
    extras: &S::Extras,
    piece: &Piece,
    record: Shared<Piece>,
    queries: Slot,
    rings: &mut Rings<S>,
    crew: Crew,
) {
    let scaled;
    let params = if S::FP8
        && let Some(extras) = extras.general()
    {
        scaled = extras.for_softmax::<S>(params, piece);
        &scaled
    } else {
        params
    };
    let first_row = 16 * crew.warp;
    let mut softmax = Softmax::<S>::new(params, piece, first_row);
    let (mut scores, mut sums) = (Accumulator::zero(), Accumulator::zero());
    let mut weights = Fragment::from_fn(|_| [0; 4]);
    let (mut start, end) = (warp::shuffle(piece.start, 0), warp::shuffle(piece.end, 0));

    // The turn comes first: a warpgroup that skipped pieces may be laps ahead of the ring until the other is here.
    crew.take_turn();
    let keys = rings.blocks.take();
    keys.wait_full();
    start_scores::<S>(&mut scores, queries, crew.warp / 4, keys);
    crew.pass_turn();
    wgmma::wait::<0>();
    wgmma::settle(&mut scores);
    crew.release(keys);

    // Opaque, or the first iteration is peeled and the code no longer fits the instruction cache as well.
    let first = opaque(start);
    let half = if S::HALVES_LAST_BLOCK { HalfBlock::VALUE } else { 0 };
    let mut values = loop {
        softmax.prepare(params, &mut scores, start);
        if S::Extras::GENERAL
            && !S::INVARIANT
            && let Some(extras) = extras.general()
        {
            extras.hide_branches(params, || Piece::load_shared(record), first_row, &mut scores, start);
        }
        if S::INVARIANT && start != first && Segments::new(params.mask).starts_at(start) {
            let ended = softmax.restart();
            softmax.weigh(params, &mut scores);
            weights = scores.round();
            let seat = Seat { first_row, first_chunk: 0 };
            // Only now, so that the fold can use the scores' registers.
            Carry::close_segment::<S>(params, &Piece::load_shared(record), ended, &mut sums, seat, start);
        } else if start == first || !softmax.try_weigh(params, &scores, &mut weights) {
            let factors = softmax.weigh(params, &mut scores);
            weights = scores.round();
            rescale(&mut sums, factors);
        }
        let values = rings.blocks.take();
        values.wait_full();
        start += S::BlockKeys::VALUE;
        if start + half >= end {
            break values;
        }
        multiply(rings, crew, queries, values, &weights, &mut sums, &mut scores);
    };

    if S::HALVES_LAST_BLOCK && start < end {
        let mut scores = Accumulator::<HalfBlock>::zero();
        multiply(rings, crew, queries, values, &weights, &mut sums, &mut scores);
        softmax.prepare(params, &mut scores, start);
        let factors = softmax.weigh(params, &mut scores);
        let weights = scores.round();
        rescale(&mut sums, factors);
        values = rings.blocks.take();
        values.wait_full();
        start_sums::<S>(&mut sums, &weights, values.tile(S::VALUES_START));
    } else {
        start_sums::<S>(&mut sums, &weights, values.tile(S::VALUES_START));
    }
    // Read again, so that it takes no registers in the loop.
    let piece = &Piece::load_shared(record);
    queries.empty().arrive(1);
    let share = Share { warp: crew.warp, first_row, row_step: 1, end_row: first_row + 16, first_chunk: 0 };
    let ticket = if S::INVARIANT { helped(share, piece) } else { share }.take_ticket::<S>(params, piece);
    wgmma::wait::<0>();
    wgmma::settle(&mut sums);
    crew.release(values);
    if S::INVARIANT {
        let seat = Seat { first_row, first_chunk: 0 };
        Carry::collect(params, piece, &mut softmax, &mut sums, seat);
        return invariant::finish(params, extras, piece, &softmax, &mut sums, seat, (helped(share, piece), ticket));
    }
    if first_row < piece.rows {
        scale_sums::<S>(extras, piece, &mut sums);
        store_tiles(params, extras, piece, &softmax, &sums, first_row, 0);
        if ticket.is_last(piece) {
            merge::<S>(
                params,
                extras,
                piece,
                share,
                const { MergeShape::for_whole_tiles(S::SumColumns::TILES as u32, 16) },
            );
        }
    }
}

/// One turn at the tensor cores: adds a block's weighted values to the sums, and finds the next block's scores.
#[inline(always)]
fn multiply<S: Layout>(
    rings: &mut Rings<S>,
    crew: Crew,
    queries: Slot,
    values: Slot,
    weights: &Fragment<S::Query, S::BlockKeys>,
    sums: &mut Accumulator<S::SumColumns>,
    scores: &mut Accumulator<impl Width>,
) {
    let keys = rings.blocks.take();
    keys.wait_full();
    crew.take_turn();
    start_sums::<S>(sums, weights, values.tile(S::VALUES_START));
    start_scores::<S>(scores, queries, crew.warp / 4, keys);
    crew.pass_turn();
    wgmma::wait::<1>();
    crew.release(values);
    wgmma::wait::<0>();
    wgmma::settle(sums);
    wgmma::settle(scores);
    crew.release(keys);
}

/// The rows that a warp folds in batch-invariant mode. The first warp has all those of a narrow piece, and the other
/// three help. It never waits for them, and a warp that folds its own rows waits only for those that hold tickets.
#[inline(always)]
fn helped(own: Share, piece: &Piece) -> Share {
    if piece.rows <= NARROW_ROWS {
        Share { first_row: own.warp, row_step: 4, end_row: NARROW_ROWS, ..own }
    } else {
        own
    }
}

/// Applies the scale of an FP8 cache's values.
#[inline(always)]
pub fn scale_sums<S: Layout>(extras: &S::Extras, piece: &Piece, sums: &mut [[f32; 4]]) {
    if S::FP8
        && let Some(extras) = extras.general()
    {
        let scale = extras.scale::<S>(Side::Values, piece);
        sums.as_flattened_mut().iter_mut().for_each(|sum| *sum *= scale);
    }
}

/// Starts `scores = Q K^T`.
#[inline(always)]
pub fn start_scores<S: Layout>(scores: &mut Accumulator<impl Width>, queries: Slot, warpgroup: u32, keys: Slot) {
    let (queries, keys): (QueryTile<S>, KeyTile<S>) = (queries.tile(0).opaque(), keys.tile(0));
    wgmma::fence();
    wgmma::multiply_transposed(scores, queries, 64 * warpgroup, keys);
    wgmma::commit();
}

/// Starts `sums += weights V`.
#[inline(always)]
pub fn start_sums<S: Layout>(
    sums: &mut Accumulator<S::SumColumns>,
    weights: &Fragment<S::Query, impl Columns>,
    values: SumTile<S>,
) {
    wgmma::settle(sums);
    wgmma::fence();
    wgmma::add_product(sums, weights, values);
    wgmma::commit();
}
