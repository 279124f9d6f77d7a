//! The product by `wgmma`: each warpgroup has 64 weight rows and all the block's `TOKENS`, which are `T` tiles of 8.
//!
//! Weights go through registers, so a block may have any number of rows, and the norm's weight can be applied to them.

use core::marker::PhantomData;

use wustite_simt::{Bf16, Half, Tile, block, keep_rolled, mma, warp, wgmma};

use super::Product;
use super::sums::{Place, sum_of_squares};
use super::tiling::{Tiling, swizzle};

pub struct GroupProduct<H, const T: usize, const TOKENS: u32, const NORM: bool> {
    sums: [[f32; 4]; T],
    /// Of every fourth tile of tokens.
    squares: [f32; 4],
    place: Place,
    weight_offset: u32,
    format: PhantomData<H>,
}

impl<H: Half, const T: usize, const TOKENS: u32, const NORM: bool> GroupProduct<H, T, TOKENS, NORM> {
    /// The first of the tokens whose squares this warp has in place `index`.
    #[inline(always)]
    fn squared_token(&self, index: usize) -> u32 {
        32 * index as u32 + self.place.row / 2
    }
}

impl<H: Half, const T: usize, const TOKENS: u32, const NORM: bool> Product for GroupProduct<H, T, TOKENS, NORM> {
    type Format = H;
    const NORM: bool = NORM;

    #[inline(always)]
    fn new(tiling: &Tiling, _tokens: u32) -> Self {
        let (warp, lane) = (block::warp(), warp::lane());
        let (group, splits_depth) = (warp / 4, tiling.depth_shares_log2);
        let place =
            Place { row: (group >> splits_depth) * 64 + warp % 4 * 16, token: 0, depth_share: group & splits_depth };
        let weight_offset = tiling.weight_area().offset((place.row + lane % 16).min(tiling.weight_rows - 1), lane / 16);
        Self { sums: [[0.0; 4]; T], squares: [0.0; 4], place, weight_offset, format: PhantomData }
    }

    #[inline(always)]
    fn add_stage(&mut self, tiling: &Tiling, slot: u32) {
        let (stage, lane) = (tiling.stage(slot), warp::lane());
        let load = |offset: u32| mma::load_matrices(stage.offset(offset).cast());
        let mut chunk = 8 * self.place.depth_share;
        while chunk < tiling.depth() / 8 {
            keep_rolled();
            let offset = swizzle(self.weight_offset + tiling.weight_area().advance(chunk));
            let mut weights: [_; 4] = core::array::from_fn(|step| load(offset ^ (32 * step as u32)));
            for run in 0..if NORM { 2 } else { 0 } {
                let chunk = chunk + 4 * run as u32 + lane / 8;
                let gains = load(swizzle(tiling.norm_area().offset(0, chunk)));
                for i in 0..8 {
                    let pair = &mut weights[2 * run + i / 4][i % 4];
                    *pair = Bf16::multiply_pairs(*pair, gains[i / 2]);
                }
                if self.place.row < 64 {
                    for index in 0..T / 4 {
                        let offset = tiling.token_area().offset(self.squared_token(index) + lane % 8, chunk);
                        self.squares[index] += sum_of_squares::<H>(load(swizzle(offset)));
                    }
                }
            }
            let tokens = Tile::<TOKENS>::at(tiling.stage_start(slot) + tiling.token_area().offset(0, chunk));
            wgmma::settle(&mut self.sums);
            wgmma::fence();
            for step in 0..4 {
                wgmma::multiply_transposed::<H, T>(&mut self.sums, weights[step], tokens.columns_inner(0, step as u32));
            }
            wgmma::commit();
            wgmma::wait::<0>();
            wgmma::settle(&mut self.sums);
            chunk += 8 << tiling.depth_shares_log2;
        }
    }

    #[inline(always)]
    fn store_partials(&self, tiling: &Tiling, tokens: u32) {
        for t in 0..T {
            self.place.store(tiling, tokens, [0, 8 * t as u32], self.sums[t]);
        }
        if NORM && self.place.row < 64 {
            for index in 0..T / 4 {
                self.place.store_squares(tiling, tokens, self.squared_token(index), self.squares[index]);
            }
        }
    }
}
