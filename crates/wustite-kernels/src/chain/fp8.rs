//! FP8 by FP8, for tokens that an earlier launch has rounded: each warpgroup has four strips and all 32 tokens.

use core::array::from_fn;
use core::marker::PhantomData;

use wustite_simt::{Accumulator, Columns, Half, LINE_BYTES, Size, keep_rolled, math, warp};

use super::groups::place_in_group;
use super::{Chain, Depth, Params};
use crate::common::brick_columns::{Lines, multiply_brick};
use crate::common::bricks::STRIP_ROWS;
use crate::common::ring::Slot;
use crate::gemm::sums::Place;
use crate::gemm::{Patch, Product, Tiling, TokenFeed};

pub struct Fp8Chain<H> {
    sums: Accumulator<Lines>,
    place: Place,
    is_idle: bool,
    depth: Depth,
    /// That of the token with this lane's number.
    token_scale: f32,
    format: PhantomData<H>,
}

impl<H: Half> Chain for Fp8Chain<H> {
    const TOKENS: TokenFeed = TokenFeed::Codes;

    #[inline(always)]
    fn prepare(&mut self, params: &Params, patch: Patch) {
        self.token_scale = params.rounding.scales.offset(patch.first_token + warp::lane().min(patch.tokens - 1)).load();
    }
}

impl<H: Half> Product for Fp8Chain<H> {
    type Format = H;
    const NORM: bool = false;
    const PACKED: bool = true;

    #[inline(always)]
    fn new(tiling: &Tiling, _tokens: u32) -> Self {
        let ((place, is_idle), depth) = (place_in_group(tiling), Depth(tiling.panels));
        Self { sums: Accumulator::zero(), place, is_idle, depth, token_scale: 0.0, format: PhantomData }
    }

    #[inline(always)]
    fn add_stage<const PLUS_ONE: bool>(&mut self, tiling: &Tiling, stage: Slot) {
        if self.is_idle {
            return;
        }
        // Past the block's rows, its last strip stands in.
        let strip = stage.bytes().offset((self.place.row / STRIP_ROWS).min(tiling.strips() - 1) * tiling.strip_bytes);
        let (panels, mut part) = (self.depth.next_stage(tiling), Accumulator::zero());
        for brick in 0..panels.bricks() {
            keep_rolled();
            let lines = stage.tile(tiling.token_start + brick * Lines::VALUE * LINE_BYTES);
            let scale = multiply_brick(panels.brick(tiling, strip, brick), lines, &mut part);
            for t in 0..Lines::TILES {
                self.sums[t] = from_fn(|i| math::fma(part[t][i], scale, self.sums[t][i]));
            }
        }
    }

    #[inline(always)]
    fn store_partials(&self, tiling: &Tiling, tokens: u32) {
        for t in 0..Lines::TILES {
            let first = 8 * t as u32 + warp::lane() % 4 * 2;
            let scales =
                [first, first + 1].map(|token| f32::from_bits(warp::shuffle(self.token_scale.to_bits(), token)));
            self.place.store(tiling, tokens, [0, 8 * t as u32], from_fn(|i| self.sums[t][i] * scales[i % 2]));
        }
    }
}
