//! The one shared-memory layout that copies, `ldmatrix`, TMA and `wgmma` all agree on.

use crate::Shared;
use crate::wgmma::Operand;

/// `ROWS` rows of 16-bit elements, stored as panels of 64 columns with the 128-byte swizzle.
#[derive(Clone, Copy, Debug)]
pub struct Tile<const ROWS: u32>(Shared<u8>);

impl<const ROWS: u32> Tile<ROWS> {
    const PANEL_BYTES: u32 = ROWS * 128;

    /// The tile `bytes` into shared memory, a multiple of 1,024.
    #[inline(always)]
    pub fn at(bytes: u32) -> Self {
        Self(Shared::at(bytes))
    }

    /// See [`Shared::opaque`].
    #[inline(always)]
    pub fn opaque(self) -> Self {
        Self(self.0.opaque())
    }

    /// Columns `8 * chunk` to `8 * chunk + 7` of a row.
    #[inline(always)]
    pub fn chunk(self, row: u32, chunk: u32) -> Shared<[u32; 4]> {
        self.0.offset(chunk / 8 * Self::PANEL_BYTES + row * 128 + ((chunk ^ row) % 8) * 16).cast()
    }

    /// Where a TMA box that starts at `row`, a multiple of 8, and column `64 * panel` goes.
    #[inline(always)]
    pub fn panel(self, row: u32, panel: u32) -> Shared<u8> {
        self.0.offset(panel * Self::PANEL_BYTES + row * 128)
    }

    /// The operand from `row` on whose inner dimension is columns `16 * step` to `16 * step + 15`.
    #[inline(always)]
    pub fn columns_inner(self, row: u32, step: u32) -> Operand {
        Operand::new(self.panel(row, 0), 16).advance(step / 4 * Self::PANEL_BYTES + step % 4 * 32)
    }

    /// The operand from column `64 * panel` on whose inner dimension is rows `16 * step` to `16 * step + 15`.
    #[inline(always)]
    pub fn rows_inner(self, panel: u32, step: u32) -> Operand {
        Operand::new(self.0, Self::PANEL_BYTES).advance(panel * Self::PANEL_BYTES + step * 16 * 128)
    }
}
