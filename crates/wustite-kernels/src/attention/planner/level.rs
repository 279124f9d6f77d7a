//! Evening out the loads by splitting keys, as stream-K does.
//!
//! Given a level, each worker above it gives away the end of its first tile, and each one below it has room. The
//! gifts are laid along one line and the rooms along another, and wherever they meet there is a piece.

use wustite_simt::math::div;
use wustite_simt::{block, warp};

use super::deal::Tiles;
use super::scratch::{Scratch, Tally, first_above};
use super::{PlanParams, TICKS, WARPS};
use crate::attention::work::{DRAWN, Piece};

/// Above this mean load in blocks, splitting gains nothing and the sums could overflow.
const HIGHEST_LEVEL: u32 = 1 << 19;

/// Splitting must save one part in this many.
const LEAST_GAIN: u32 = 16;

/// A way to split.
#[derive(Clone, Copy)]
struct Candidate {
    /// The most blocks that a worker should end up with.
    level: u32,
    /// Whether only idle workers take blocks, and each from one tile.
    whole_workers: bool,
}

/// In blocks.
#[derive(Clone, Copy, Default)]
struct Balance {
    gift: u32,
    /// The room that the gift uses up, which is more: taking on a piece has a cost.
    claim: u32,
    room: u32,
}

impl Candidate {
    /// The levels lie 0, 1, 2, 3, 4, 6, 8, 12, 16 and so on above the mean. If `whole_workers` are to be had, the
    /// odd candidates use them.
    #[inline(always)]
    fn number(index: u32, mean: u32, whole_workers: bool) -> Self {
        let step = if whole_workers { index / 2 + index / 12 + index / 14 } else { index };
        let above = if step < 2 { step } else { (2 + step % 2) << (step / 2 - 1) };
        Self { level: mean.max(1) + above, whole_workers: whole_workers && index % 2 == 1 }
    }

    #[inline(always)]
    fn balance(self, params: &PlanParams, [load, first_blocks]: [u32; 2]) -> Balance {
        let excess = load.saturating_sub(self.level * TICKS + params.costs.piece).div_ceil(TICKS);
        let gift = excess.min(first_blocks.saturating_sub(1));
        let claim = match gift {
            0 => 0,
            _ if self.whole_workers => div(gift + self.level - 1, self.level) * self.level,
            _ => gift + (params.costs.piece + params.costs.split).div_ceil(TICKS),
        };
        let room = if self.whole_workers && load > 0 { 0 } else { (self.level * TICKS).saturating_sub(load) / TICKS };
        Balance { gift, claim, room }
    }

    /// The step's time in ticks, or the maximum if the gifts do not fit. A whole warp works this out.
    #[inline(always)]
    fn estimate(self, params: &PlanParams, scratch: &Scratch, tile_rows: u32) -> u32 {
        let (mut claims, mut rooms, mut longest, mut largest_gift) = (0, 0, self.level * TICKS + params.costs.piece, 0);
        let mut worker = warp::lane();
        let load = |worker: u32| scratch.workers.offset(worker.min(params.workers.get() - 1)).load();
        let mut upcoming = load(worker);
        while worker < params.workers.get() {
            let tallies = core::mem::replace(&mut upcoming, load(worker + 32));
            let Balance { gift, claim, room } = self.balance(params, tallies);
            (claims, rooms) = (claims + claim, rooms + room);
            (longest, largest_gift) = (longest.max(tallies[0].saturating_sub(gift * TICKS)), largest_gift.max(gift));
            worker += 32;
        }
        let fits = warp::sum_u32(claims) <= warp::sum_u32(rooms);
        let parts = div(warp::max_u32(largest_gift) + self.level - 1, self.level) + 1;
        let parts = parts.min(params.costs.most_parts.saturating_add(parts / 16));
        let merge = params.costs.split + parts * ((params.costs.part * tile_rows) >> params.tile_shift).max(1);
        let time = warp::max_u32(longest).saturating_add(merge);
        if fits { time } else { u32::MAX }
    }
}

/// The fastest way to split, unless the time `unsplit` is nearly as good.
#[inline(always)]
fn choose<const INVARIANT: bool>(
    params: &PlanParams,
    scratch: &Scratch,
    tiles: &Tiles<INVARIANT>,
    mean_load: u32,
    unsplit: u32,
) -> Option<Candidate> {
    // The model leaves out that a split tile's pieces no longer share their keys with its neighbours in L2.
    let to_beat = unsplit - unsplit / LEAST_GAIN;
    if INVARIANT || mean_load > HIGHEST_LEVEL * TICKS || mean_load + params.costs.split >= to_beat {
        return None;
    }
    let mean = mean_load.saturating_sub(params.costs.piece) / TICKS;
    let tile_rows = scratch.tally(Tally::MostRows).load().min(1 << tiles.shift);
    let whole_workers = 2 * tiles.count <= params.workers.get();
    let estimate = Candidate::number(block::thread() / 32, mean, whole_workers).estimate(params, scratch, tile_rows);
    if warp::lane() == 0 {
        scratch.estimates.offset(block::thread() / 32).store(estimate);
    }
    block::sync();
    let estimate = scratch.estimates.offset(warp::lane() % WARPS).load();
    let best = !warp::max_u32(!estimate);
    // Of equals, the last has the fewest pieces.
    let index = WARPS - 1 - warp::ballot(estimate == best).leading_zeros();
    (best < to_beat).then(|| Candidate::number(index, mean, whole_workers))
}

/// Splits, and completes each worker's chain: its own tiles, in step with its neighbours', and then the pieces that
/// it takes. Each thread acts for one worker.
#[inline(always)]
pub fn level<const INVARIANT: bool>(params: &PlanParams, scratch: &Scratch, tiles: &Tiles<INVARIANT>) {
    let (worker, workers, pieces) = (block::thread(), params.workers.get(), params.workspace.pieces);
    let tallies = if worker < workers { scratch.workers.offset(worker).load() } else { [0, 0] };
    let mut own = if worker < workers.min(tiles.count) {
        Tiles::<INVARIANT>::of_first_round(params, scratch, worker)
    } else {
        Piece::default()
    };
    let mut taken = Piece::default();
    let mean_load = params.workers.quotient(scratch.tally(Tally::Load).load() / 2) * 2;
    scratch.raise(Tally::HighestLoad, tallies[0]);
    block::sync();
    let (dealt, drawn) = (scratch.tally(Tally::HighestLoad).load(), tiles.time_if_drawn(params, scratch, mean_load));
    let split = choose(params, scratch, tiles, mean_load, dealt.min(drawn));
    if let Some(candidate) = split {
        let balance = if worker < workers { candidate.balance(params, tallies) } else { Balance::default() };
        taken = exchange(params, scratch, balance, &mut own);
    }
    if worker >= workers {
        return;
    }
    own.next = tiles.link_after(params, worker, 0).unwrap_or(if taken.rows == 0 { 0 } else { workers + worker });
    if split.is_none() && drawn < dealt {
        own.next = DRAWN | tiles.count;
    }
    taken.store(pieces.offset(workers + worker));
    let first_tile = tiles.first_of(params, worker);
    let mut head = if own.rows == 0 { taken } else { own };
    // A second launch that merges finds it here, as does a chain that runs backwards.
    own.store(pieces.offset(Tiles::<INVARIANT>::link(params, worker)));
    if first_tile != worker {
        let next = tiles.link_after(params, worker, params.workers.quotient(first_tile)).unwrap_or(0);
        head = Piece { next, ..tiles.describe(params, scratch, first_tile) };
    }
    head.store(pieces.offset(worker));
}

/// Cuts this worker's gift from `own`, and stores the pieces that it takes as a chain. Returns the first in
/// that chain, which has no rows if it takes none.
#[inline(always)]
fn exchange(params: &PlanParams, scratch: &Scratch, balance: Balance, own: &mut Piece) -> Piece {
    let Balance { gift, claim, room } = balance;
    let shift = params.block_shift;
    // The two counts share a word, which saves a scan.
    let ([gift_start, room_start, before], [_, _, all]) =
        scratch.scan([claim, room, (gift > 0) as u32 | ((room > 0) as u32) << 16]);
    let (giver, taker, givers, takers) = (before & 0xffff, before >> 16, all & 0xffff, all >> 16);
    if room > 0 {
        scratch.rooms.offset(taker).store(room_start + room);
    }
    block::sync();
    if gift > 0 {
        let (ends, blocks) = ([gift_start, gift_start + gift - 1], own.blocks(shift));
        let [first_taker, last_taker] = first_above(takers, ends, |taker| scratch.rooms.offset(taker).load());
        // Each giver needs a slot for what it keeps, and may share a taker with the one before.
        (own.slot, own.split) = (first_taker + 2 * giver, last_taker - first_taker + 2);
        own.cut(blocks - gift, blocks, shift).store_shared(scratch.pieces.offset(giver));
        scratch.gifts.offset(giver).store([gift_start, gift_start + gift]);
        *own = own.cut(0, blocks - gift, shift);
    }
    block::sync();
    let (mut first, mut next) = (Piece::default(), 0);
    let [mut giver] =
        if room > 0 { first_above(givers, [room_start], |at| scratch.gifts.offset(at).load()[1]) } else { [givers] };
    while giver < givers {
        let [start, end] = scratch.gifts.offset(giver).load();
        if start >= room_start + room {
            break;
        }
        let given = Piece::load_shared(scratch.pieces.offset(giver));
        let slot = taker + 2 * giver + 1;
        let piece = given.cut(room_start.max(start) - start, (room_start + room).min(end) - start, shift);
        first = Piece { next, split: (slot - given.slot) << 16 | given.split, ..piece };
        next = 2 * params.workers.get() + slot;
        first.store(params.workspace.pieces.offset(next));
        giver += 1;
    }
    first
}
