//! FP8 products for one token, whose bricks are the columns of the right factor.
//!
//! A warpgroup shares that factor. So each of its warps can take any brick of any strip, and keep the column that goes
//! with it.

use core::array::from_fn;

use wustite_simt::{Accumulator, Columns, E4m3, LINE_BYTES, N, Shared, Size, Tile, math, warp, wgmma};

use super::bricks::{BRICK_INPUTS, Bricks, brick_scale, fp8_codes};

/// The columns of a product.
pub type Lines = N<32>;
const TILE_BYTES: u32 = Lines::VALUE * LINE_BYTES;

/// Sets `part` to a brick times 32 lines of codes, and gives the brick's scale. A brick that is not whole takes its one
/// panel twice, and meets zeros the second time, as in the persistent kernel.
#[inline(always)]
pub fn multiply_brick(
    (brick, bricks, is_whole): (Shared<u8>, &Bricks, bool),
    lines: Tile<E4m3, Lines, N<BRICK_INPUTS>>,
    part: &mut Accumulator<Lines>,
) -> f32 {
    let codes = from_fn(|run| fp8_codes(brick, bricks, if is_whole { run as u32 } else { run as u32 % 2 }));
    wgmma::fence();
    wgmma::multiply_fp8_transposed(part, &codes, lines, 0);
    wgmma::commit();
    let scale = brick_scale(brick, bricks);
    wgmma::wait::<0>();
    wgmma::settle(part);
    scale
}

/// Lines of codes in shared memory, from a multiple of 1,024 bytes on.
#[derive(Clone, Copy)]
pub struct Codes {
    pub start: u32,
    pub bytes: u32,
}

impl Codes {
    #[inline(always)]
    pub fn after(end: u32, lines: u32) -> Self {
        Self { start: end.next_multiple_of(1024), bytes: lines.div_ceil(Lines::VALUE) * TILE_BYTES }
    }

    #[inline(always)]
    pub fn end(self) -> u32 {
        self.start + self.bytes
    }

    /// A line has eight units.
    #[inline(always)]
    pub fn store(self, unit: u32, codes: [u32; 4]) {
        Shared::at(self.start + 16 * (unit ^ (unit / 8 % 8))).store(codes);
    }

    /// Zeroes unit `first`, and each one after it at a distance of `threads`.
    #[inline(always)]
    pub fn clear(self, mut first: u32, threads: u32) {
        while 16 * first < self.bytes {
            wustite_simt::keep_rolled();
            self.store(first, [0; 4]);
            first += threads;
        }
    }

    /// The one that has a line.
    #[inline(always)]
    pub fn tile(self, line: u32) -> Tile<E4m3, Lines, N<BRICK_INPUTS>> {
        Tile::at(self.start + line / Lines::VALUE * TILE_BYTES)
    }
}

/// Stores the sums of a line's column in 16 `rows`.
#[inline(always)]
pub fn store_column(part: &Accumulator<Lines>, line: u32, rows: Shared<f32>) {
    // Opaque, or the choices would become an index, and the sums would go to local memory.
    let choose = |bit: u32, a: f32, b: f32| {
        let (a, b) = (math::opaque(a.to_bits()), math::opaque(b.to_bits()));
        f32::from_bits(if line & bit == 0 { a } else { b })
    };
    for half in 0..2 {
        let tiles: [_; Lines::TILES] = from_fn(|t| choose(1, part[t][2 * half], part[t][2 * half + 1]));
        let sum = choose(16, choose(8, tiles[0], tiles[1]), choose(8, tiles[2], tiles[3]));
        if warp::lane() % 4 == line % 8 / 2 {
            rows.offset(warp::lane() / 4 + 8 * half as u32).store(sum);
        }
    }
}
