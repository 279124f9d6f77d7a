//! The product by `mma.sync`: each warp has `R` tiles of 16 weight rows and `T` tiles of 8 tokens.

use core::marker::PhantomData;

use wustite_simt::{Bf16, Half, block, keep_rolled, mma, warp};

use super::Product;
use super::sums::{Place, sum_of_squares};
use super::tiling::{Tiling, swizzle};

pub struct WarpProduct<H, const R: usize, const T: usize, const NORM: bool> {
    /// The second set serves only small tiles.
    sums: [[[[f32; 4]; T]; R]; 2],
    squares: [f32; T],
    place: Place,
    /// What this lane gives `ldmatrix` for the first inputs of a stage, before the swizzle.
    weight_offsets: [u32; R],
    token_offsets: [u32; T],
    format: PhantomData<H>,
}

impl<H: Half, const R: usize, const T: usize, const NORM: bool> WarpProduct<H, R, T, NORM> {
    /// Runs of 32 inputs that a warp takes at a time, each into sums of its own. One run gives a small tile too
    /// little to do while it waits for shared memory.
    const RUNS: usize = if R * T <= 2 { 2 } else { 1 };
}

impl<H: Half, const R: usize, const T: usize, const NORM: bool> Product for WarpProduct<H, R, T, NORM> {
    type Format = H;
    const NORM: bool = NORM;

    /// A tile that reaches past the last row or token repeats it, so that a stage stores no padding.
    #[inline(always)]
    fn new(tiling: &Tiling, tokens: u32) -> Self {
        let (warp, lane) = (block::warp(), warp::lane());
        let tile = warp >> tiling.depth_shares_log2;
        let place = Place {
            row: (tile >> tiling.token_warps_log2) * 16 * R as u32,
            token: (tile & ((1 << tiling.token_warps_log2) - 1)) * 8 * T as u32,
            depth_share: warp & ((1 << tiling.depth_shares_log2) - 1),
        };
        let row = |r: usize| (place.row + 16 * r as u32 + lane % 16).min(tiling.weight_rows - 1);
        let token = |t: usize| (place.token + 8 * t as u32 + lane % 8).min(tokens - 1);
        Self {
            sums: [[[[0.0; 4]; T]; R]; 2],
            squares: [0.0; T],
            place,
            weight_offsets: core::array::from_fn(|r| tiling.weight_area().offset(row(r), lane / 16)),
            token_offsets: core::array::from_fn(|t| tiling.token_area().offset(token(t), lane / 8)),
            format: PhantomData,
        }
    }

    #[inline(always)]
    fn add_stage(&mut self, tiling: &Tiling, slot: u32) {
        if self.place.row >= tiling.weight_rows {
            return;
        }
        let (stage, chunks) = (tiling.stage(slot), 4 * Self::RUNS as u32);
        let mut chunk = chunks * self.place.depth_share;
        while chunk < tiling.depth() / 8 {
            keep_rolled();
            let weight_offsets = self.weight_offsets.map(|lane| swizzle(lane + tiling.weight_area().advance(chunk)));
            let token_offsets = self.token_offsets.map(|lane| swizzle(lane + tiling.token_area().advance(chunk)));
            for run in 0..Self::RUNS {
                let load = |offset: u32| mma::load_matrices(stage.offset(offset ^ (64 * run as u32)).cast());
                let mut tokens = token_offsets.map(load);
                if NORM {
                    let gains = load(swizzle(tiling.norm_area().offset(0, chunk + warp::lane() / 8)));
                    for t in 0..T {
                        self.squares[t] += sum_of_squares::<H>(tokens[t]);
                        tokens[t] = core::array::from_fn(|i| Bf16::multiply_pairs(tokens[t][i], gains[i]));
                    }
                }
                for half in 0..2 {
                    let weights = weight_offsets.map(|offset| load(offset ^ (32 * half as u32)));
                    for r in 0..R {
                        for t in 0..T {
                            let (tokens, sums) =
                                ([tokens[t][2 * half], tokens[t][2 * half + 1]], &mut self.sums[run][r][t]);
                            *sums = mma::multiply::<H>(weights[r], tokens, *sums);
                        }
                    }
                }
            }
            chunk += chunks << tiling.depth_shares_log2;
        }
    }

    #[inline(always)]
    fn store_partials(&self, tiling: &Tiling, tokens: u32) {
        let total = |first: f32, second: f32| if Self::RUNS == 2 { first + second } else { first };
        for t in 0..T {
            for r in 0..R {
                let sums = core::array::from_fn(|i| total(self.sums[0][r][t][i], self.sums[1][r][t][i]));
                self.place.store(tiling, tokens, [16 * r as u32, 8 * t as u32], sums);
            }
            if NORM && self.place.row == 0 {
                self.place.store_squares(tiling, tokens, 8 * t as u32, self.squares[t]);
            }
        }
    }
}
