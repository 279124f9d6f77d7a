//! Shared memory: a ring of query tiles, and one through which keys and values pass in turn.

use wustite_simt::mbarrier::Barrier;
use wustite_simt::{Shared, Tile};

use super::{TILE_ROWS, block_keys};
use crate::attention::work::Piece;

/// Every producing thread arrives on a full barrier.
pub const PRODUCERS: u32 = 128;
/// One thread of each frees a block, which only `wgmma` reads.
const CONSUMER_WARPS: u32 = 8;
/// Each frees a query slot, since each reads the piece there. One lane could do it after a warp sync, but ptxas drops
/// that sync from converged code, and racecheck then reports the other lanes' reads.
const CONSUMERS: u32 = 32 * CONSUMER_WARPS;

/// Two words, used in turn, for the producing warps to agree on the piece that was drawn.
const DRAW_BYTES: u32 = 8;

const fn query_slots(dim: u32) -> u32 {
    if dim == 256 { 1 } else { 2 }
}

const fn block_slots(dim: u32) -> u32 {
    if dim == 64 { 8 } else { 5 }
}

const fn tile_bytes(dim: u32) -> u32 {
    (query_slots(dim) * TILE_ROWS + block_slots(dim) * block_keys(dim)) * dim * 2
}

pub const fn shared_bytes(dim: u32) -> u32 {
    let (barriers, pieces) = (query_slots(dim) + block_slots(dim), query_slots(dim));
    tile_bytes(dim) + barriers * 16 + pieces * size_of::<Piece>() as u32 + DRAW_BYTES
}

/// One use of a ring's slot.
#[derive(Clone, Copy)]
pub struct Slot<const ROWS: u32> {
    pub tile: Tile<ROWS>,
    pub full: Barrier,
    pub empty: Barrier,
    parity: u32,
}

impl<const ROWS: u32> Slot<ROWS> {
    /// No proxy fence follows, as in CUTLASS's `cp.async` pipelines: the barrier completes only once the bytes are in
    /// shared memory. A fence here would wait for the previous piece's stores.
    #[inline(always)]
    pub fn wait_full(&self) {
        self.full.wait(self.parity);
    }

    #[inline(always)]
    pub fn wait_empty(&self) {
        self.empty.wait(self.parity ^ 1);
    }
}

/// One thread's position in both rings.
#[derive(Default)]
pub struct Rings<const DIM: u32, const BLOCK: u32> {
    queries: u32,
    blocks: u32,
}

impl<const DIM: u32, const BLOCK: u32> Rings<DIM, BLOCK> {
    const SLOTS: u32 = query_slots(DIM) + block_slots(DIM);

    #[inline(always)]
    fn slot<const ROWS: u32>(index: u32, offset: u32, lap: u32) -> Slot<ROWS> {
        let barriers = Shared::at(tile_bytes(DIM) + 16 * index);
        Slot { tile: Tile::at(offset), full: Barrier(barriers), empty: Barrier(barriers.offset(1)), parity: lap % 2 }
    }

    #[inline(always)]
    pub fn init() {
        for index in 0..Self::SLOTS {
            let slot = Self::slot::<BLOCK>(index, 0, 0);
            slot.full.init(PRODUCERS);
            slot.empty.init(if index < query_slots(DIM) { CONSUMERS } else { CONSUMER_WARPS });
        }
    }

    /// The next query tile, and the piece that travels with it.
    #[inline(always)]
    pub fn next_queries(&mut self) -> (Slot<TILE_ROWS>, Shared<Piece>) {
        let (lap, index) = (self.queries / query_slots(DIM), self.queries % query_slots(DIM));
        self.queries += 1;
        let piece = Shared::at(tile_bytes(DIM) + 16 * Self::SLOTS).offset(index);
        (Self::slot(index, index * TILE_ROWS * DIM * 2, lap), piece)
    }

    /// Where the number of the piece after this one is passed.
    #[inline(always)]
    pub fn draw(&self) -> Shared<u32> {
        Shared::at(shared_bytes(DIM) - DRAW_BYTES).offset(self.queries % 2)
    }

    /// The next block of keys or values.
    #[inline(always)]
    pub fn next_block(&mut self) -> Slot<BLOCK> {
        let (lap, index) = (self.blocks / block_slots(DIM), self.blocks % block_slots(DIM));
        self.blocks += 1;
        Self::slot(query_slots(DIM) + index, (query_slots(DIM) * TILE_ROWS + index * BLOCK) * DIM * 2, lap)
    }

    /// Passes over the keys and values of a piece that this warpgroup has no rows in.
    #[inline(always)]
    pub fn skip(&mut self, piece: &Piece) {
        self.blocks += 2 * piece.blocks(BLOCK.ilog2());
    }
}
