//! One warp's share of the matrix product.

use core::marker::PhantomData;

use wustite_simt::{Bf16, Half, block, mma, warp};

use super::tiling::{Tiling, swizzle};

pub struct Product<H, const R: usize, const T: usize, const NORM: bool> {
    sums: [[[f32; 4]; T]; R],
    /// The tokens times themselves. The diagonal has their sums of squares.
    squares: [[f32; 4]; T],
    depth_share: u32,
    first_row: u32,
    first_token: u32,
    /// What this lane gives `ldmatrix` for the first inputs of a stage, before the swizzle.
    weight_offsets: [u32; R],
    token_offsets: [u32; T],
    norm_offset: u32,
    format: PhantomData<H>,
}

impl<H: Half, const R: usize, const T: usize, const NORM: bool> Product<H, R, T, NORM> {
    /// A tile that reaches past the last row or token repeats it, so that a stage stores no padding.
    #[inline(always)]
    pub fn new(tiling: &Tiling, tokens: u32) -> Self {
        let (warp, lane) = (block::warp(), warp::lane());
        let tile = warp >> tiling.depth_warps_log2;
        let first_row = (tile >> tiling.token_warps_log2) * 16 * R as u32;
        let first_token = (tile & ((1 << tiling.token_warps_log2) - 1)) * 8 * T as u32;
        let row = |r: usize| (first_row + 16 * r as u32 + lane % 16).min(tiling.weight_rows - 1);
        let token = |t: usize| (first_token + 8 * t as u32 + lane % 8).min(tokens - 1);
        Self {
            sums: [[[0.0; 4]; T]; R],
            squares: [[0.0; 4]; T],
            depth_share: warp & ((1 << tiling.depth_warps_log2) - 1),
            first_row,
            first_token,
            weight_offsets: core::array::from_fn(|r| tiling.weight_area().offset(row(r), lane / 16)),
            token_offsets: core::array::from_fn(|t| tiling.token_area().offset(token(t), lane / 8)),
            norm_offset: tiling.norm_area().offset(0, lane / 8),
            format: PhantomData,
        }
    }

    /// Takes this warp's runs of 32 inputs from a stage.
    #[inline(always)]
    pub fn add_stage(&mut self, tiling: &Tiling, slot: u32) {
        if self.first_row >= tiling.weight_rows {
            return;
        }
        let stage = tiling.stage(slot);
        let load = |offset: u32| mma::load_matrices(stage.offset(offset).cast());
        let mut chunk = 4 * self.depth_share;
        while chunk < tiling.depth() / 8 {
            let mut tokens = self.token_offsets.map(|lane| load(swizzle(lane + tiling.token_area().advance(chunk))));
            if NORM {
                self.weigh(&mut tokens, load(swizzle(self.norm_offset + tiling.norm_area().advance(chunk))));
            }
            let offsets = self.weight_offsets.map(|lane| swizzle(lane + tiling.weight_area().advance(chunk)));
            for half in 0..2 {
                let weights = offsets.map(|offset| load(offset ^ (32 * half as u32)));
                for r in 0..R {
                    for t in 0..T {
                        let tokens = [tokens[t][2 * half], tokens[t][2 * half + 1]];
                        self.sums[r][t] = mma::multiply::<H>(weights[r], tokens, self.sums[r][t]);
                    }
                }
            }
            chunk += 4 << tiling.depth_warps_log2;
        }
    }

    /// The norm's factor for a token is the same for all inputs, so only its weight has to come before the product.
    #[inline(always)]
    fn weigh(&mut self, tokens: &mut [[u32; 4]; T], norm_weight: [u32; 4]) {
        for t in 0..T {
            if self.first_row == 0 {
                let [a, b, c, d] = tokens[t];
                self.squares[t] = mma::multiply::<H>([a, a, b, b], [a, b], self.squares[t]);
                self.squares[t] = mma::multiply::<H>([c, c, d, d], [c, d], self.squares[t]);
            }
            for i in 0..4 {
                tokens[t][i] = Bf16::multiply_pairs(tokens[t][i], norm_weight[i]);
            }
        }
    }

    #[inline(always)]
    pub fn store_partials(&self, tiling: &Tiling, tokens: u32) {
        let (lane_row, lane_token) = (warp::lane() / 4, warp::lane() % 4 * 2);
        let partial = |token, row| tiling.partial(token, row).offset(self.depth_share * tiling.partial_plane());
        for t in 0..T {
            for odd in 0..2 {
                let token = self.first_token + 8 * t as u32 + lane_token + odd as u32;
                for r in 0..R {
                    let row = self.first_row + 16 * r as u32 + lane_row;
                    if token < tokens && row < tiling.squares_row() {
                        partial(token, row).store(self.sums[r][t][odd]);
                        partial(token, row + 8).store(self.sums[r][t][2 + odd]);
                    }
                }
                if NORM && token < tokens && self.first_row == 0 && lane_row == lane_token + odd as u32 {
                    partial(token, tiling.squares_row()).store(self.squares[t][odd]);
                }
            }
        }
    }
}
