//! FP8 by FP8 for one token, which each block rounds for itself, and so takes no launch for that.
//!
//! Each warp can take any brick of any strip. Those sums wait in shared memory, and are added up in order at the end.

use core::array::from_fn;
use core::marker::PhantomData;

use wustite_simt::{Accumulator, Half, Shared, block, keep_rolled, math, tma, warp};

use super::{Chain, Depth, Params};
use crate::common::brick_columns::{Codes, multiply_brick, store_column};
use crate::common::bricks::STRIP_ROWS;
use crate::common::ring::Slot;
use crate::common::rounding;
use crate::gemm::{Patch, Product, THREADS, Tiling, TokenFeed, WARPS};

/// What follows the tiling's own shared memory: the token's codes, the rounding's scratch, and then for each brick its
/// rows' sums and its strips' scales.
#[derive(Clone, Copy)]
struct Layout {
    codes: Codes,
    bricks: u32,
    /// Floats for each brick.
    pitch: u32,
}

impl Layout {
    #[inline(always)]
    fn of(tiling: &Tiling) -> Self {
        let bricks = tiling.panels.div_ceil(2);
        Self { codes: Codes::after(tiling.shared_bytes(), bricks), bricks, pitch: tiling.weight_rows + tiling.strips() }
    }

    #[inline(always)]
    fn scratch(self) -> u32 {
        self.codes.end()
    }

    #[inline(always)]
    fn sums(self, brick: u32) -> Shared<f32> {
        Shared::at(self.scratch() + rounding::SHARED_BYTES).offset(brick * self.pitch)
    }
}

/// The most shared memory that a block takes beyond its tiling's. It does not depend on the ring.
pub fn extra_bytes(tiling: &Tiling) -> u32 {
    let Layout { codes, bricks, pitch } = Layout::of(tiling);
    1024 + codes.bytes + rounding::SHARED_BYTES + bricks * pitch * size_of::<f32>() as u32
}

pub struct SingleToken<H, const NORM: bool> {
    layout: Layout,
    warp: u32,
    depth: Depth,
    /// Of the stage.
    first_brick: u32,
    token_scale: f32,
    format: PhantomData<H>,
}

impl<H: Half, const NORM: bool> Chain for SingleToken<H, NORM> {
    const TOKENS: TokenFeed = TokenFeed::None;

    #[inline(always)]
    fn prefetch(params: &Params) {
        params.rounding.prefetch_gains::<NORM>();
    }

    #[inline(always)]
    fn prepare(&mut self, Params { rounding, .. }: &Params, patch: Patch) {
        const { assert!(THREADS == rounding::THREADS, "the squares are added up in the same order") };
        let token = rounding::Token::<H, NORM>::load(rounding, patch.first_token, block::thread(), rounding.units);
        let range = token.measure(Shared::at(self.layout.scratch()), || block::barrier_sync(1, THREADS));
        token.round(range, |unit, codes| self.layout.codes.store(unit, codes));
        self.layout.codes.clear(rounding.units + block::thread(), THREADS);
        self.token_scale = token.scale(range);
        tma::fence_async_proxy();
        block::barrier_sync(1, THREADS);
    }
}

impl<H: Half, const NORM: bool> Product for SingleToken<H, NORM> {
    type Format = H;
    const NORM: bool = false;
    const PACKED: bool = true;

    #[inline(always)]
    fn new(tiling: &Tiling, _tokens: u32) -> Self {
        let (layout, depth) = (Layout::of(tiling), Depth(tiling.panels));
        Self { layout, warp: block::warp(), depth, first_brick: 0, token_scale: 0.0, format: PhantomData }
    }

    /// A stage has at most 16 bricks, a power of two, so all of them lie in one tile of the token.
    #[inline(always)]
    fn add_stage<const PLUS_ONE: bool>(&mut self, tiling: &Tiling, stage: Slot) {
        let (panels, bricks_log2) = (self.depth.next_stage(tiling), tiling.panels_log2 - 1);
        let lines = self.layout.codes.tile(self.first_brick);
        let (turns, mut group_turn, mut part) = (tiling.strips() << bricks_log2, self.warp & !3, Accumulator::zero());
        while group_turn < turns {
            keep_rolled();
            // A warp with nothing to do repeats the last strip or brick, and stores nothing.
            let turn = group_turn + self.warp % 4;
            let (own_strip, own_brick) = (turn >> bricks_log2, turn & ((1 << bricks_log2) - 1));
            let (strip, brick) = (own_strip.min(tiling.strips() - 1), own_brick.min(panels.bricks() - 1));
            let weights = stage.bytes().offset(strip * tiling.strip_bytes);
            let scale = multiply_brick(panels.brick(tiling, weights, brick), lines, &mut part);
            if (strip, brick) == (own_strip, own_brick) {
                let sums = self.layout.sums(self.first_brick + brick);
                store_column(&part, self.first_brick + brick, sums.offset(strip * STRIP_ROWS));
                if warp::lane() == 0 {
                    sums.offset(tiling.weight_rows + strip).store(scale);
                }
            }
            group_turn += WARPS;
        }
        self.first_brick += 1 << bricks_log2;
    }

    #[inline(always)]
    fn store_partials(&self, tiling: &Tiling, _tokens: u32) {
        const AHEAD: u32 = 8;
        let (row, bricks, mut total, mut first) = (block::thread(), self.layout.bricks, 0.0, 0);
        if row >= tiling.weight_rows {
            return;
        }
        while first < bricks {
            keep_rolled();
            let terms: [_; AHEAD as usize] = from_fn(|i| {
                let sums = self.layout.sums((first + i as u32).min(bricks - 1));
                [row, tiling.weight_rows + row / STRIP_ROWS].map(|place| sums.offset(place).load())
            });
            for i in 0..AHEAD {
                let [sum, scale] = terms[i as usize];
                total = if first + i < bricks { math::fma(sum, scale, total) } else { total };
            }
            first += AHEAD;
        }
        tiling.partial(0, row).store(total * self.token_scale);
    }
}
