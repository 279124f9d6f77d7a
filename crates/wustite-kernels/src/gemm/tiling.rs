//! How a block shares out its work, and the layout of its shared memory.
//!
//! Shared memory holds the bias and two barriers for each stage, and then the ring of stages, whose space the partial
//! sums take over at the end. A stage has an area for each of the weights, the tokens and the norm's weight.

use wustite_simt::{Divisor, Shared};

pub const WARPS: u32 = 8;
/// Those of the product.
pub const THREADS: u32 = 32 * WARPS;
pub const MAX_STAGES: u32 = 16;
/// What leaves room for the barriers in the first 1,024 bytes.
pub const MAX_WEIGHT_ROWS: u32 = (RING_START - 16 * MAX_STAGES) / 4;
/// Inputs in one swizzled row of 128 bytes.
pub const PANEL: u32 = 64;

const RING_START: u32 = 1024;

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Tiling {
    /// Columns of `y` in a block.
    pub outputs: u32,
    /// A quarter of `outputs`, which is a multiple of 4.
    pub quads: Divisor,
    /// As many as `outputs`, or twice as many when gated.
    pub weight_rows: u32,
    /// Rows of `y` in a block.
    pub tokens: u32,
    /// A stage is `2^panels_log2` panels deep, at most 32.
    pub panels_log2: u32,
    /// Stages that it takes to cover the inputs.
    pub steps: u32,
    /// Slots in the ring: at most `steps` and [`MAX_STAGES`].
    pub stages: u32,
    /// Warps, or warpgroups, over depth, and warps over tokens. The remaining factor is over weight rows.
    pub depth_shares_log2: u32,
    pub token_warps_log2: u32,
    /// Where a stage's areas start and end, in bytes. [`Tiling::lay_out`] sets them.
    pub token_start: u32,
    pub norm_start: u32,
    pub stage_bytes: u32,
}

/// Rows of 16-bit elements, stored panel after panel.
#[derive(Clone, Copy)]
pub(super) struct Area {
    pub start: u32,
    pub rows: u32,
}

impl Area {
    /// Where inputs `8 * chunk` on of a row lie in a stage, before the [`swizzle`].
    #[inline(always)]
    pub fn offset(self, row: u32, chunk: u32) -> u32 {
        self.start + 128 * row + self.advance(chunk)
    }

    #[inline(always)]
    pub fn advance(self, chunks: u32) -> u32 {
        chunks / 8 * 128 * self.rows + chunks % 8 * 16
    }
}

/// TMA's 128-byte swizzle, which puts one chunk of eight rows in different banks.
#[inline(always)]
pub(super) fn swizzle(offset: u32) -> u32 {
    offset ^ (offset >> 3 & 0x70)
}

impl Tiling {
    pub fn lay_out(&mut self, norm: bool) {
        let bytes = |rows: u32| (2 * rows * self.depth()).next_multiple_of(1024);
        let [weights, tokens, norm] = [self.weight_rows, self.tokens, norm as u32].map(bytes);
        (self.token_start, self.norm_start, self.stage_bytes) = (weights, weights + tokens, weights + tokens + norm);
    }

    pub fn shared_bytes(&self) -> u32 {
        RING_START + (self.stages * self.stage_bytes).max(4 * (self.partial_plane() << self.depth_shares_log2))
    }

    #[inline(always)]
    pub fn depth(&self) -> u32 {
        PANEL << self.panels_log2
    }

    #[inline(always)]
    pub(super) fn bias(&self, row: u32) -> Shared<f32> {
        Shared::at(0).offset(row)
    }

    #[inline(always)]
    pub(super) fn stage_start(&self, slot: u32) -> u32 {
        RING_START + slot * self.stage_bytes
    }

    #[inline(always)]
    pub(super) fn stage(&self, slot: u32) -> Shared<u8> {
        Shared::at(self.stage_start(slot))
    }

    #[cfg(any(not(target_arch = "nvptx64"), feature = "hopper"))]
    #[inline(always)]
    pub(super) fn barriers() -> Shared<u64> {
        Shared::at(4 * MAX_WEIGHT_ROWS)
    }

    #[inline(always)]
    pub(super) fn weight_area(&self) -> Area {
        Area { start: 0, rows: self.weight_rows }
    }

    #[inline(always)]
    pub(super) fn token_area(&self) -> Area {
        Area { start: self.token_start, rows: self.tokens }
    }

    #[inline(always)]
    pub(super) fn norm_area(&self) -> Area {
        Area { start: self.norm_start, rows: 1 }
    }

    /// Where a token's sum of squares lies among its partial sums.
    #[inline(always)]
    pub(super) fn squares_row(&self) -> u32 {
        (self.weight_rows + 15) & !15
    }

    /// The four spare floats spread a warp's stores over the banks.
    #[inline(always)]
    fn partial_pitch(&self) -> u32 {
        self.squares_row() + 4
    }

    /// Floats from the sums of one share of the depth to those of the next.
    #[inline(always)]
    pub(super) fn partial_plane(&self) -> u32 {
        self.tokens * self.partial_pitch()
    }

    #[inline(always)]
    pub(super) fn partial(&self, token: u32, row: u32) -> Shared<f32> {
        Shared::at(RING_START).offset(token * self.partial_pitch() + row)
    }
}
