//! Asynchronous tensor-core products by a warpgroup: four warps, each with 16 of the 64 rows. Hopper only.
//!
//! An accumulator is `N` tiles of 16 x 8 in the layout of [`mma`](crate::mma); `N` is 4, 8 or 16. The order is
//! [`fence`], products, [`commit`], [`wait`], and then [`settle`] before the accumulator is touched.

pub use crate::raw::{
    registers_down, registers_up, wgmma_commit as commit, wgmma_fence as fence, wgmma_settle as settle,
    wgmma_wait as wait,
};
use crate::{Half, Shared, raw};

/// A matrix in shared memory, made by a [`Tile`](crate::Tile). It is the low half of a matrix descriptor.
#[derive(Clone, Copy, Debug)]
pub struct Operand(u32);

impl Operand {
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
    fn descriptor(self) -> u64 {
        self.0 as u64 | Self::HIGH_HALF
    }
}

/// Starts `sum = a * b^T`, or `sum += a * b^T` if `accumulate`. Both operands have their columns inner.
#[inline(always)]
pub fn multiply_shared<H: Half, const N: usize>(sum: &mut [[f32; 4]; N], a: Operand, b: Operand, accumulate: bool) {
    raw::wgmma_shared(H::IS_BF16, sum, a.descriptor(), b.descriptor(), accumulate);
}

/// Starts `sum += a * b`, with this warp's 16 x 16 `a` in registers and `b` with its rows inner.
#[inline(always)]
pub fn multiply_registers<H: Half, const N: usize>(sum: &mut [[f32; 4]; N], a: [u32; 4], b: Operand) {
    raw::wgmma_registers(H::IS_BF16, sum, a, b.descriptor());
}

/// Starts `sum += a * b^T`, with this warp's 16 x 16 `a` in registers and `b` with its columns inner.
#[inline(always)]
pub fn multiply_transposed<H: Half, const N: usize>(sum: &mut [[f32; 4]; N], a: [u32; 4], b: Operand) {
    raw::wgmma_transposed(H::IS_BF16, sum, a, b.descriptor());
}
