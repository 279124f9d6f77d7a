//! What both products keep in registers, and how they hand it to the epilogue.

use wustite_simt::{Half, math, warp};

use super::Tiling;

/// The corner of a warp's tile in its block, and its share of the depth.
#[derive(Clone, Copy)]
pub struct Place {
    pub row: u32,
    pub token: u32,
    pub depth_share: u32,
}

impl Place {
    /// Stores the sums of the 16 weight rows and 8 tokens that lie this far into the warp's tile.
    #[inline(always)]
    pub fn store(self, tiling: &Tiling, tokens: u32, [row, token]: [u32; 2], sums: [f32; 4]) {
        let row = self.row + row + warp::lane() / 4;
        for odd in 0..2 {
            let token = self.token + token + warp::lane() % 4 * 2 + odd as u32;
            if token < tokens && row < tiling.squares_row() {
                let partial = tiling.partial(token, row).offset(self.depth_share * tiling.partial_plane());
                partial.store(sums[odd]);
                partial.offset(8).store(sums[2 + odd]);
            }
        }
    }

    /// Stores the sums of squares of the 8 tokens from `token` on, from each lane's part of them.
    #[inline(always)]
    pub fn store_squares(self, tiling: &Tiling, tokens: u32, token: u32, squares: f32) {
        let (token, total) = (self.token + token + warp::lane() / 4, warp::reduce::<4>(squares, |a, b| a + b));
        if token < tokens && warp::lane().is_multiple_of(4) {
            tiling.partial(token, tiling.squares_row()).offset(self.depth_share * tiling.partial_plane()).store(total);
        }
    }
}

#[inline(always)]
pub fn sum_of_squares<H: Half>(pairs: [u32; 4]) -> f32 {
    let mut sums = [0.0; 2];
    for pair in pairs {
        let [low, high] = H::unpack(pair);
        sums = [math::fma(low, low, sums[0]), math::fma(high, high, sums[1])];
    }
    sums[0] + sums[1]
}
