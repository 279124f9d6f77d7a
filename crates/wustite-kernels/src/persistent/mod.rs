//! `y = x * w^T` for many rows on Hopper, by blocks that each take tile after tile.
//!
//! Weights lie on the 64-row side of `wgmma`, where they can come from registers, and tokens on the other. One
//! warpgroup produces. Two consume, each with a ring of its own for 64 weight rows. They share the tokens of a tile of
//! 128 rows, or else each takes half the depth of the same 64. The blocks of a cluster have the same tokens, so each
//! loads a share of them for all.

pub mod entries;
mod epilogue;
pub mod grouped;
mod layout;
mod producer;
mod products;
mod schedule;

pub use layout::{Layout, MAX_SLOTS};
use wustite_simt::tma::{MapRef, TensorMap};
use wustite_simt::{Global, Size, block, cluster, grid, wgmma};

use self::epilogue::Factors;
use self::products::{Feed, Product};
use self::schedule::{Patch, Schedule};
use crate::common::bricks::Bricks;

const THREADS: u32 = 384;
/// Of weights, for one consumer.
pub const GROUP_ROWS: u32 = 64;

/// Bits of [`Params::flags`].
pub mod flags {
    /// No kernel in flight writes the weights.
    pub const CONSTANT_WEIGHTS: u32 = 1;
    /// The result is added to `y`.
    pub const ACCUMULATE: u32 = 2;
    /// `y` holds `f32`.
    pub const WIDE_OUTPUT: u32 = 4;
    /// The first consumer has the gate's rows, and the second the others.
    pub const GATED: u32 = 8;
    /// Few blocks read each weight, so L2 should give it up first.
    pub const STREAM_WEIGHTS: u32 = 16;
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Params {
    /// Of `x`, and of `w` unless it is packed, as `[row, byte]`. A box is one line of a block's share of the tokens, or
    /// of [`GROUP_ROWS`].
    pub maps: [TensorMap; 2],
    pub w: Global<u8>,
    /// One for each row of `w`, or null.
    pub row_scales: Global<f32>,
    pub bias: Global<u16>,
    /// One for each row of `x`, or null.
    pub token_scales: Global<f32>,
    /// If `outputs` is a multiple of 8, its rows start on multiples of 16 bytes.
    pub y: Global<u8>,
    /// In elements.
    pub y_stride: u64,
    pub tokens: u32,
    pub outputs: u32,
    pub weight_rows: u32,
    /// Slots of weights along the inputs.
    pub steps: u32,
    /// Of one strip of packed weights.
    pub strip_bytes: u32,
    pub flags: u32,
    pub bricks: Bricks,
    pub layout: Layout,
    /// Columns of `y` in a tile: [`GROUP_ROWS`], or twice that.
    pub tile_outputs: u32,
    /// The gate's activation is `g / (1 + 2^(gate[0] * g + gate[1] * g^3))`.
    pub gate: [f32; 2],
    pub scale: f32,
    /// Equal captures must be equal to the byte.
    pub padding: [u32; 2],
}

const _: () = assert!(core::mem::offset_of!(Params, padding) + 8 == size_of::<Params>());

impl Params {
    #[inline(always)]
    fn has(&self, flag: u32) -> bool {
        self.flags & flag != 0
    }

    #[inline(always)]
    fn rank(&self) -> u32 {
        grid::block() & (self.layout.cluster - 1)
    }

    /// Calls `visit` with each of this block's tiles. The last block of a cluster may be past the last output.
    #[inline(always)]
    fn for_each_patch<P: Product>(&self, mut visit: impl FnMut(Patch)) {
        let (cluster, shift) = (self.layout.cluster, self.layout.cluster / 2);
        let tile = [P::Tokens::VALUE, self.tile_outputs * cluster];
        let mut schedule = Schedule::new(tile, self.outputs, 1, |_| self.tokens);
        let mut index = grid::block() >> shift;
        while let Some(patch) = schedule.find(index) {
            visit(Patch { first_output: patch.first_output + self.rank() * self.tile_outputs, ..patch });
            index += grid::blocks() >> shift;
        }
    }

    /// The first row of `w` for consumer 0 or 1.
    #[inline(always)]
    fn first_row(&self, patch: Patch, consumer: u32) -> u32 {
        let second = if self.has(flags::GATED) { self.outputs } else { self.tile_outputs - GROUP_ROWS };
        patch.first_output + consumer * second
    }

    /// A consumer's first step, and the one after its last. It has at least one.
    #[inline(always)]
    fn depth(&self, consumer: u32) -> [u32; 2] {
        match (self.layout.splits_depth(), consumer == 0) {
            (false, _) => [0, self.steps],
            (true, true) => [0, self.steps / 2],
            (true, false) => [self.steps / 2, self.steps],
        }
    }
}

#[inline(always)]
fn gemm<P: Product>(params: &Params, token_map: MapRef) {
    // SAFETY: the parameters hold two maps.
    let weight_map = unsafe { token_map.offset(1) };
    let warp = block::warp();
    if block::thread() == 0 {
        token_map.prefetch();
        if P::CODEC.is_none() {
            weight_map.prefetch();
        }
    }
    params.layout.init_barriers::<P::Tokens>();
    block::sync();
    if params.layout.cluster > 1 {
        cluster::sync();
    }
    if warp < 4 {
        wgmma::registers_down::<40>();
        if warp < 2 {
            producer::load_weights::<P>(params, weight_map, warp);
        } else if warp == 2 || params.layout.splits_depth() {
            producer::load_tokens::<P>(params, token_map, warp - 2);
        }
    } else {
        if P::NARROW {
            wgmma::registers_at_start::<128>();
            wgmma::registers_up::<168>();
        } else {
            wgmma::registers_up::<232>();
        }
        let consumer = warp / 4 - 1;
        let (mut feed, [first, end]) = (Feed::new::<P::Tokens>(params, consumer, warp % 4), params.depth(consumer));
        grid::wait_for_previous();
        grid::launch_dependents();
        params.for_each_patch::<P>(|patch| {
            let factors = Factors::load::<P>(params, patch, epilogue::consumer_thread());
            let sums = P::multiply(&mut feed, end - first);
            epilogue::finish::<P>(params, patch, factors, &sums);
        });
    }
}
