//! FP8 by FP8 for one token, which each block rounds for itself, and so takes no launch for that.
//!
//! The columns of a product are 32 bricks of the token, and so each warp can take any brick of any strip, and keep the
//! column that goes with it. Those sums wait in shared memory, and are added up in order at the end.

use core::array::from_fn;
use core::marker::PhantomData;

use wustite_simt::{Accumulator, Columns, Half, LINE_BYTES, Shared, Size, Tile, block, keep_rolled, math, tma, warp};

use super::fp8::{Lines, multiply_brick};
use super::{Chain, Depth, Params};
use crate::common::bricks::STRIP_ROWS;
use crate::common::ring::Slot;
use crate::common::rounding;
use crate::gemm::tiling::swizzle;
use crate::gemm::{Patch, Product, THREADS, Tiling, TokenFeed, WARPS};

const TILE_BYTES: u32 = Lines::VALUE * LINE_BYTES;

/// What follows the tiling's own shared memory: the token's codes, the rounding's scratch, and then for each brick its
/// rows' sums and its strips' scales.
#[derive(Clone, Copy)]
struct Layout {
    codes: u32,
    code_bytes: u32,
    bricks: u32,
    /// Floats for each brick.
    pitch: u32,
}

impl Layout {
    #[inline(always)]
    fn of(tiling: &Tiling) -> Self {
        let (codes, bricks) = (tiling.shared_bytes().next_multiple_of(1024), tiling.panels.div_ceil(2));
        let code_bytes = bricks.div_ceil(Lines::VALUE) * TILE_BYTES;
        Self { codes, code_bytes, bricks, pitch: tiling.weight_rows + tiling.strips() }
    }

    #[inline(always)]
    fn scratch(self) -> u32 {
        self.codes + self.code_bytes
    }

    #[inline(always)]
    fn sums(self, brick: u32) -> Shared<f32> {
        Shared::at(self.scratch() + rounding::SHARED_BYTES).offset(brick * self.pitch)
    }
}

/// The most shared memory that a block takes beyond its tiling's. It does not depend on the ring.
pub fn extra_bytes(tiling: &Tiling) -> u32 {
    let Layout { code_bytes, bricks, pitch, .. } = Layout::of(tiling);
    1024 + code_bytes + rounding::SHARED_BYTES + bricks * pitch * size_of::<f32>() as u32
}

/// The top and bottom sums of a column, in the lanes that have it.
#[inline(always)]
fn pick_column(part: &Accumulator<Lines>, column: u32) -> [f32; 2] {
    // Opaque, or the choices would become an index, and the sums would go to local memory.
    let choose = |bit: u32, a: f32, b: f32| {
        let (a, b) = (math::opaque(a.to_bits()), math::opaque(b.to_bits()));
        f32::from_bits(if column & bit == 0 { a } else { b })
    };
    from_fn(|half| {
        let tiles: [_; Lines::TILES] = from_fn(|t| choose(1, part[t][2 * half], part[t][2 * half + 1]));
        choose(16, choose(8, tiles[0], tiles[1]), choose(8, tiles[2], tiles[3]))
    })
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
        let store = |unit: u32, codes| Shared::at(self.layout.codes + swizzle(16 * unit)).store(codes);
        let token = rounding::Token::<H, NORM>::load(rounding, patch.first_token, block::thread(), rounding.units);
        let range = token.measure(Shared::at(self.layout.scratch()), || block::barrier_sync(1, THREADS));
        token.round(range, store);
        let mut unit = rounding.units + block::thread();
        while 16 * unit < self.layout.code_bytes {
            keep_rolled();
            store(unit, [0; 4]);
            unit += THREADS;
        }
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
        let (panels, bricks_log2, lane) = (self.depth.next_stage(tiling), tiling.panels_log2 - 1, warp::lane());
        let lines = Tile::at(self.layout.codes + self.first_brick / Lines::VALUE * TILE_BYTES);
        let (turns, mut group_turn, mut part) = (tiling.strips() << bricks_log2, self.warp & !3, Accumulator::zero());
        while group_turn < turns {
            keep_rolled();
            // A warp with nothing to do repeats the last strip or brick, and stores nothing.
            let turn = group_turn + self.warp % 4;
            let (own_strip, own_brick) = (turn >> bricks_log2, turn & ((1 << bricks_log2) - 1));
            let (strip, brick) = (own_strip.min(tiling.strips() - 1), own_brick.min(panels.bricks() - 1));
            let weights = stage.bytes().offset(strip * tiling.strip_bytes);
            let scale = multiply_brick(tiling, (weights, panels, brick), lines, &mut part);

            let (column, sums) =
                ((self.first_brick + brick) % Lines::VALUE, self.layout.sums(self.first_brick + brick));
            let [top_sum, bottom_sum] = pick_column(&part, column);
            if (strip, brick) == (own_strip, own_brick) && lane % 4 == column % 8 / 2 {
                let top = sums.offset(strip * STRIP_ROWS + lane / 4);
                top.store(top_sum);
                top.offset(8).store(bottom_sum);
                if lane < 4 {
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
