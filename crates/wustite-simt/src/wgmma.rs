//! Asynchronous tensor-core products by a warpgroup: four warps, each with 16 of the 64 rows. Hopper only.
//!
//! The order is [`fence`], products, [`commit`], [`wait`], and then [`settle`] before the accumulator is touched.

pub use crate::raw::{
    registers_at_start, registers_down, registers_up, wgmma_commit as commit, wgmma_fence as fence, wgmma_wait as wait,
};
use crate::{Accumulator, Columns, E4m3, Factor, Fragment, Half, N, Shared, Size, Tile, raw};

/// The choice that an instruction makes for its result.
#[derive(Clone, Copy, Debug)]
pub enum Shape {
    M64N32,
    M64N64,
    M64N96,
    M64N128,
    M64N256,
}

/// The columns of a result that there is an instruction for.
pub trait Width: Columns {
    const SHAPE: Shape;
}

macro_rules! widths {
    ($($columns:literal: $shape:ident),*) => {$(
        impl Width for N<$columns> {
            const SHAPE: Shape = Shape::$shape;
        }
    )*};
}
widths!(32: M64N32, 64: M64N64, 96: M64N96, 128: M64N128, 256: M64N256);

/// The low half of a matrix descriptor.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Descriptor(u32);

impl Descriptor {
    /// Groups of 8 rows lie 1,024 bytes apart, with the 128-byte swizzle.
    const HIGH_HALF: u64 = (1024 >> 4) << 32 | 1 << 62;

    #[inline(always)]
    pub(crate) fn new(start: Shared<u8>, panel_bytes: u32) -> Self {
        Self((start.address() & 0x3ffff) >> 4 | (panel_bytes >> 4) << 16)
    }

    #[inline(always)]
    pub(crate) fn advance(self, bytes: u32) -> Self {
        Self(self.0 + (bytes >> 4))
    }

    #[inline(always)]
    fn bits(self) -> u64 {
        self.0 as u64 | Self::HIGH_HALF
    }
}

/// Starts `sum = a * b^T`, for the 64 rows of `a` from `row` on, and the first `W` of `b`.
#[inline(always)]
pub fn multiply_transposed<H: Half, W: Width, K: Columns, R: Size>(
    sum: &mut Accumulator<W>,
    a: Tile<H, impl Size, K>,
    row: u32,
    b: Tile<impl Factor<H>, R, K>,
) {
    const { assert!(W::VALUE <= R::VALUE, "`b` has those rows") };
    for step in 0..K::STEPS as u32 {
        let (a, b) = (a.columns_inner(row, step), b.columns_inner(0, step));
        raw::wgmma_shared::<H, W>(sum, a.bits(), b.bits(), step > 0);
    }
}

/// Starts `sum += a * b^T`, for the 64 rows of `a`.
#[inline(always)]
pub fn add_tiles_transposed<H: Half, W: Width, K: Columns>(
    sum: &mut Accumulator<W>,
    a: Tile<H, N<64>, K>,
    b: Tile<impl Factor<H>, W, K>,
) {
    for step in 0..K::STEPS as u32 {
        raw::wgmma_shared::<H, W>(sum, a.columns_inner(0, step).bits(), b.columns_inner(0, step).bits(), true);
    }
}

/// Starts `sum = a * b^T` over 128 columns of FP8, for the `W` rows of `b` from `row` on. Such sums keep only about 14
/// bits, so there is no way to add to one.
///
/// Each step of `a` is 32 columns: four neighbours from the top left, bottom left, top right and bottom right.
#[inline(always)]
pub fn multiply_fp8_transposed<W: Width>(
    sum: &mut Accumulator<W>,
    a: &[[u32; 4]; 4],
    b: Tile<E4m3, impl Size, N<128>>,
    row: u32,
) {
    for (step, &a) in a.iter().enumerate() {
        raw::wgmma_fp8::<W>(sum, a, b.columns_inner(row, step as u32).bits(), step > 0);
    }
}

/// Starts `sum += a * b`, for the first `K` rows of `b`.
#[inline(always)]
pub fn add_product<H: Half, W: Width, K: Columns, R: Size>(
    sum: &mut Accumulator<W>,
    a: &Fragment<H, K>,
    b: Tile<impl Factor<H>, R, W>,
) {
    const { assert!(K::VALUE <= R::VALUE, "`b` has those rows") };
    for step in 0..K::STEPS {
        raw::wgmma_registers::<H, W>(sum, a[step], b.rows_inner(step as u32).bits());
    }
}

/// Starts `sum += a * b^T`.
#[inline(always)]
pub fn add_product_transposed<H: Half, W: Width, K: Columns>(
    sum: &mut Accumulator<W>,
    a: &Fragment<H, K>,
    b: Tile<impl Factor<H>, W, K>,
) {
    for step in 0..K::STEPS {
        raw::wgmma_transposed::<H, W>(sum, a[step], b.columns_inner(0, step as u32).bits());
    }
}

/// Starts `sum = a * b^T`.
#[inline(always)]
pub fn set_product_transposed<H: Half, W: Width, K: Columns>(
    sum: &mut Accumulator<W>,
    a: &Fragment<H, K>,
    b: Tile<impl Factor<H>, W, K>,
) {
    raw::wgmma_transposed_first::<H, W>(sum, a[0], b.columns_inner(0, 0).bits());
    for step in 1..K::STEPS {
        raw::wgmma_transposed::<H, W>(sum, a[step], b.columns_inner(0, step as u32).bits());
    }
}

/// Pins an accumulator to this point. The compiler would otherwise take its value to exist as soon as a product
/// was issued, and move its uses above the wait, or its updates below the fence.
#[inline(always)]
pub fn settle<W: Width>(sum: &mut Accumulator<W>) {
    raw::wgmma_settle(sum);
}
