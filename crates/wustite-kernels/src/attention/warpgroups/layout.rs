//! Shared memory: a ring of query tiles, and one through which keys and values pass in turn.
//!
//! No proxy fence follows a wait for a slot, as in CUTLASS's `cp.async` pipelines: the barrier completes only once the
//! bytes are in shared memory. A fence there would wait for the previous piece's stores.

use core::marker::PhantomData;

use wustite_simt::wgmma::Width;
use wustite_simt::{Half, N, Shared, Size, Tile};

use super::{BOX, BOX_KEYS, TILE_ROWS};
use crate::attention::extras::Options;
use crate::attention::invariant::segments::Segments;
use crate::attention::shape::{Fp8, General, Geometry, Invariant, Latent, Plain, Shape};
use crate::attention::work::Piece;
use crate::common::ring::{BARRIER_BYTES, Ring, Slot};

/// Every producing thread arrives on a full barrier.
pub const PRODUCERS: u32 = 128;
/// One thread of each frees a block, which only `wgmma` reads.
const CONSUMER_WARPS: u32 = 8;
/// Each frees a query slot, since each reads the piece there.
const CONSUMERS: u32 = 32 * CONSUMER_WARPS;

/// Two words, used in turn, for the producing warps to agree on the piece that was drawn.
const DRAW_BYTES: u32 = 8;
/// What a block can have on Hopper.
const MOST_SHARED_BYTES: u32 = 227 << 10;

pub type QueryTile<S> = Tile<<S as Shape>::Query, <S as Layout>::TileRows, <S as Shape>::KeySize>;
pub type KeyTile<S> = Tile<<S as Shape>::Query, <S as Layout>::BlockKeys, <S as Shape>::KeySize>;
pub type ValueTile<S> = Tile<<S as Shape>::Query, <S as Layout>::BlockKeys, <S as Shape>::ValueSize>;
/// The values that one warpgroup reads.
pub type SumTile<S> = Tile<<S as Shape>::Query, <S as Layout>::BlockKeys, <S as Layout>::SumColumns>;

pub trait Layout: Shape + Sized {
    type TileRows: Size;
    /// The output's columns that one warpgroup accumulates.
    type SumColumns: Width;
    type BlockKeys: Width;
    const QUERY_SLOTS: u32;
    const BLOCK_SLOTS: u32;
    /// Whether the producer would spill unless the consumers left it some of their registers.
    const ROOMY_PRODUCER: bool = Self::ValueSize::VALUE > 256 && !Self::LATENT;

    /// Whether a piece's last block takes half the work if it has at most half its keys, as every other tile of a prompt does.
    const HALVES_LAST_BLOCK: bool = Self::BlockKeys::VALUE == 128 && !Self::INVARIANT && !Self::Extras::GENERAL;

    /// Keys that are larger than their values run this far into the next slot, and the values start there.
    const VALUES_START: u32 = if Self::LATENT { 0 } else { (KeyTile::<Self>::BYTES - ValueTile::<Self>::BYTES) / 2 };

    const GEOMETRY: Geometry = {
        let (tile_rows, columns) = (Self::TileRows::VALUE, Self::ValueSize::VALUE);
        assert!(tile_rows * columns == TILE_ROWS * Self::SumColumns::VALUE, "the consumers share out rows or columns");
        assert!(Self::VALUES_START == 0 || Self::BLOCK_SLOTS.is_multiple_of(2), "larger keys keep to the even slots");
        assert!(Self::VALUES_START == 0 || !Self::FP8 && tile_rows == TILE_ROWS, "other code takes them for equal");
        assert!(Self::BlockKeys::VALUE.is_power_of_two(), "blocks are counted by shifts");
        assert!(KeyTile::<Self>::tma_box(BOX_KEYS)[0] == BOX[0], "the host's boxes are the tile's");
        assert!(matches!(Self::BlockKeys::VALUE / 4 / BOX_KEYS, 1 | 2), "a producing warp loads one box or two");
        let shared_bytes = Rings::<Self>::DRAWS + DRAW_BYTES;
        assert!(shared_bytes <= MOST_SHARED_BYTES, "the rings fit in shared memory");
        let (block_keys, warp_columns) = (Self::BlockKeys::VALUE, Self::SumColumns::VALUE);
        assert!(!Self::INVARIANT || tile_rows == TILE_ROWS, "consumers that share their rows have no invariant form");
        assert!(Segments::SHORTEST.is_multiple_of(block_keys), "a segment is whole blocks");
        Geometry { shared_bytes, stage_bytes: 0, tile_rows, block_keys, warp_columns }
    };
}

macro_rules! layouts {
    ($($($shape:ty),+ => $rows:literal x $columns:literal, $keys:literal keys, $queries:literal + $blocks:literal slots;)*) => {$($(
        impl<H: Half> Layout for $shape {
            type TileRows = N<$rows>;
            type SumColumns = N<$columns>;
            type BlockKeys = N<$keys>;
            const QUERY_SLOTS: u32 = $queries;
            const BLOCK_SLOTS: u32 = $blocks;
        }
    )+)*};
}

layouts! {
    Plain<H, N<64>> => 128 x 64, 128 keys, 2 + 8 slots;
    General<H, N<96>> => 128 x 96, 128 keys, 2 + 5 slots;
    Plain<H, N<128>>, General<H, N<128>>, Fp8<H, N<128>> => 128 x 128, 128 keys, 2 + 5 slots;
    General<H, N<192>, N<128>> => 128 x 128, 128 keys, 1 + 4 slots;
    Plain<H, N<256>>, General<H, N<256>>, Fp8<H, N<256>> => 128 x 256, 64 keys, 1 + 5 slots;
    General<H, N<512>>, Fp8<H, N<512>>, Latent<H> => 64 x 256, 64 keys, 1 + 2 slots;
}

impl<S: Layout> Layout for Invariant<S> {
    type TileRows = S::TileRows;
    type SumColumns = S::SumColumns;
    type BlockKeys = S::BlockKeys;
    const QUERY_SLOTS: u32 = S::QUERY_SLOTS;
    const BLOCK_SLOTS: u32 = S::BLOCK_SLOTS;
}

/// One thread's place in both rings.
pub struct Rings<S> {
    queries: Ring,
    /// Of keys and of values.
    pub blocks: Ring,
    shape: PhantomData<S>,
}

impl<S: Layout> Rings<S> {
    const SLOT_BYTES: u32 = KeyTile::<S>::BYTES - S::VALUES_START;
    /// Consumers that share their rows pass a block's weights, and two factors for each thread.
    const MAILBOX_BYTES: u32 = if S::TileRows::VALUE == TILE_ROWS { 0 } else { 128 * (S::BlockKeys::VALUE + 8) };

    // Where each part starts, after the query tiles.
    const BLOCKS: u32 = S::QUERY_SLOTS * QueryTile::<S>::BYTES;
    pub const MAILBOX: u32 = Self::BLOCKS + S::BLOCK_SLOTS * Self::SLOT_BYTES;
    const QUERY_BARRIERS: u32 = Self::MAILBOX + Self::MAILBOX_BYTES;
    const BLOCK_BARRIERS: u32 = Self::QUERY_BARRIERS + S::QUERY_SLOTS * BARRIER_BYTES;
    const PIECES: u32 = Self::BLOCK_BARRIERS + S::BLOCK_SLOTS * BARRIER_BYTES;
    const DRAWS: u32 = Self::PIECES + S::QUERY_SLOTS * size_of::<Piece>() as u32;

    #[inline(always)]
    pub fn new() -> Self {
        Self {
            queries: Ring::new(0, QueryTile::<S>::BYTES, S::QUERY_SLOTS).with_barriers(Self::QUERY_BARRIERS),
            blocks: Ring::new(Self::BLOCKS, Self::SLOT_BYTES, S::BLOCK_SLOTS).with_barriers(Self::BLOCK_BARRIERS),
            shape: PhantomData,
        }
    }

    /// One thread calls this, before a block barrier.
    #[inline(always)]
    pub fn init(&self) {
        (0..S::QUERY_SLOTS).for_each(|index| self.queries.slot(index).init(PRODUCERS, CONSUMERS));
        (0..S::BLOCK_SLOTS).for_each(|index| self.blocks.slot(index).init(PRODUCERS, CONSUMER_WARPS));
    }

    /// The next query tile, and the piece that travels with it.
    #[inline(always)]
    pub fn take_queries(&mut self) -> (Slot, Shared<Piece>) {
        let slot = self.queries.take();
        (slot, Shared::at(Self::PIECES).offset(slot.index))
    }

    /// Where the number of the piece after this one is passed.
    #[inline(always)]
    pub fn draw(&self) -> Shared<u32> {
        Shared::at(Self::DRAWS).offset(self.queries.turn())
    }

    /// Passes over the keys and values of a piece that this warpgroup has no rows in.
    #[inline(always)]
    pub fn skip(&mut self, piece: &Piece) {
        self.blocks.skip(2 * piece.blocks(S::BlockKeys::VALUE.ilog2()));
    }
}
