//! The consumers for values of 512, whose sums do not fit in one warpgroup's registers.
//!
//! Both have the same 64 rows, and half the output's columns. The first *leads*: it alone finds the scores and their
//! weights, and each of its threads passes its own to the same thread of the other.

use wustite_simt::{Accumulator, Columns, Fragment, Shared, Size, block, warp, wgmma};

use super::consumer::{scale_sums, start_scores, start_sums};
use super::layout::{Layout, Rings, SumTile};
use crate::attention::extras::Options;
use crate::attention::merge::{MergeShape, Share, merge};
use crate::attention::output::store_tiles;
use crate::attention::params::Params;
use crate::attention::softmax::{Softmax, rescale};
use crate::attention::work::Piece;
use crate::common::ring::Slot;

/// Named barriers: the mailbox has a message, and it has been read. Both sides wait at both, since racecheck sees no order
/// in a mere arrival. The reader is there first anyway.
const SENT: u32 = 1;
const READ: u32 = 2;

/// One message for each thread of a warpgroup.
#[derive(Clone, Copy)]
struct Mailbox {
    words: Shared<[u32; 4]>,
    factors: Shared<[f32; 2]>,
}

impl Mailbox {
    #[inline(always)]
    fn new<S: Layout>() -> Self {
        let (start, thread) = (Shared::<[u32; 4]>::at(Rings::<S>::MAILBOX), block::thread() % 128);
        let factors = start.offset(128 * S::BlockKeys::STEPS as u32).cast();
        Self { words: start.offset(thread), factors: factors.offset(thread) }
    }

    #[inline(always)]
    fn send(self, words: &[[u32; 4]], factors: [f32; 2]) {
        block::barrier_meet(READ, 256);
        words.iter().enumerate().for_each(|(step, &four)| self.words.offset(128 * step as u32).store(four));
        self.factors.store(factors);
        block::barrier_meet(SENT, 256);
    }

    #[inline(always)]
    fn receive(self, words: &mut [[u32; 4]]) -> [f32; 2] {
        block::barrier_meet(READ, 256);
        block::barrier_meet(SENT, 256);
        words.iter_mut().enumerate().for_each(|(step, four)| *four = self.words.offset(128 * step as u32).load());
        self.factors.load()
    }
}

#[inline(always)]
pub fn consume<S: Layout>(params: &Params, extras: &S::Extras, warp: u32) {
    let mut rings = Rings::<S>::new();
    loop {
        let (queries, record) = rings.take_queries();
        queries.wait_full();
        let piece = Piece::load_shared(record);
        if warp::any(piece.rows == 0) {
            break;
        }
        attend_piece(params, extras, &piece, record, queries, &mut rings, warp);
        if warp::any(piece.next == 0) {
            break;
        }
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
    warp: u32,
) {
    let Some(general) = extras.general() else { return };
    let (first_row, half, mailbox) = (warp % 4 * 16, warp / 4, Mailbox::new::<S>());
    let (mut softmax, scaled) = (Softmax::<S>::new(params, piece, first_row), &general.for_softmax::<S>(params, piece));
    let (mut sums, mut weights) = (Accumulator::zero(), Fragment::<_, S::BlockKeys>::from_fn(|_| [0; 4]));
    let (mut start, end) = (warp::shuffle(piece.start, 0), warp::shuffle(piece.end, 0));
    let release = |slot: Slot, warps: u32| {
        if warp::lane() == 0 {
            slot.empty().arrive(warps);
        }
    };
    loop {
        let keys = rings.blocks.take();
        let factors = if half == 0 {
            let mut scores = Accumulator::zero();
            keys.wait_full();
            start_scores::<S>(&mut scores, queries, 0, keys);
            wgmma::wait::<0>();
            wgmma::settle(&mut scores);
            if !S::LATENT {
                release(keys, 2);
            }
            softmax.prepare(scaled, &mut scores, start);
            general.hide_branches(params, || Piece::load_shared(record), first_row, &mut scores, start);
            let factors = softmax.weigh(scaled, &mut scores);
            weights = scores.round();
            mailbox.send(&weights, factors);
            factors
        } else {
            mailbox.receive(&mut weights)
        };
        rescale(&mut sums, factors);
        let values = if S::LATENT { keys } else { rings.blocks.take() };
        values.wait_full();
        start_sums::<S>(&mut sums, &weights, values.tile(half * SumTile::<S>::BYTES));
        wgmma::wait::<0>();
        wgmma::settle(&mut sums);
        release(values, 1);
        start += S::BlockKeys::VALUE;
        if start >= end {
            break;
        }
    }

    // Read again, so that it takes no registers in the loop.
    let piece = &Piece::load_shared(record);
    queries.empty().arrive(1);
    if half == 0 {
        mailbox.send(&[softmax.save()], [0.0; 2]);
    } else {
        let mut saved = [[0; 4]];
        mailbox.receive(&mut saved);
        softmax.restore(saved[0]);
    }
    let first_chunk = half * S::SumColumns::TILES as u32;
    let share = Share { warp, first_row, row_step: 1, end_row: first_row + 16, first_chunk };
    let ticket = share.take_ticket::<S>(params, piece);
    if first_row < piece.rows {
        scale_sums::<S>(extras, piece, &mut sums);
        store_tiles(params, extras, piece, &softmax, &sums, first_row, first_chunk);
        if ticket.is_last(piece) {
            let shape = const { MergeShape::for_whole_tiles(S::SumColumns::TILES as u32, 16) };
            merge::<S>(params, extras, piece, share, shape);
        }
    }
}
