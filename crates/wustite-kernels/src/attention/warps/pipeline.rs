//! Streams blocks of keys and values through shared memory, without a pause from one piece to the next.

use wustite_simt::{Tile, block, copy, warp};

use crate::attention::gather::{Place, copy_quarter};
use crate::attention::params::Params;
use crate::attention::work::Piece;

pub const STAGES: u32 = 3;
/// A block of keys, and then its values.
pub const STAGE_BYTES: u32 = 32 << 10;

pub struct Pipeline<const BLOCK: u32, const DIM: u32> {
    /// The piece being loaded, with `start` at its next block. It runs ahead of the piece being computed.
    piece: Piece,
    following: Piece,
    /// This lane's key in that block, looked up a step early to hide the page table's latency.
    place: Place,
    /// The stage that the next load fills.
    stage: u32,
}

impl<const BLOCK: u32, const DIM: u32> Pipeline<BLOCK, DIM> {
    #[inline(always)]
    pub fn new(params: &Params, piece: Piece) -> Self {
        let place = Self::look_up(params, &piece);
        Self { piece, following: piece.following(&params.workspace), place, stage: 0 }
    }

    #[inline(always)]
    fn look_up(params: &Params, piece: &Piece) -> Place {
        Place::of(params, piece, piece.start + block::thread() / 32 * (BLOCK / 4) + warp::lane() % (BLOCK / 4))
    }

    /// The keys and the values of the stage at this offset.
    #[inline(always)]
    pub fn tiles(stage: u32) -> (Tile<BLOCK>, Tile<BLOCK>) {
        (Tile::at(stage), Tile::at(stage + STAGE_BYTES / 2))
    }

    /// Starts to load the next block, if there is one.
    #[inline(always)]
    pub fn load(&mut self, params: &Params) {
        if self.piece.rows != 0 {
            let (offset, live) = (self.place.offset(params, self.piece.kv_head), self.place.live);
            self.piece.start += BLOCK;
            if self.piece.start >= self.piece.end {
                self.piece = self.following;
                self.following = self.piece.following(&params.workspace);
            }
            self.place = Self::look_up(params, &self.piece);
            let sources = [params.keys.base, params.values];
            copy_quarter::<BLOCK, DIM>(Tile::at(self.stage), &sources, block::thread() / 32, offset, live);
        }
        copy::commit();
        self.stage = if self.stage == (STAGES - 1) * STAGE_BYTES { 0 } else { self.stage + STAGE_BYTES };
    }

    /// Waits for the oldest block, refills the stage before it, and returns the block's stage.
    #[inline(always)]
    pub fn next_block(&mut self, params: &Params) -> u32 {
        copy::wait::<{ STAGES - 2 }>();
        block::sync();
        self.load(params);
        self.stage
    }
}
