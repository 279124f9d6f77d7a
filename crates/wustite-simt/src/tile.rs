//! The one shared-memory layout that copies, `ldmatrix`, TMA and `wgmma` all agree on.

use core::marker::PhantomData;

use crate::wgmma::Descriptor;
use crate::{Element, Factor, Half, Shared, Size, mma, warp};

/// The bytes in one row of a panel: eight *chunks* of 16 bytes, swizzled by the row.
pub const LINE_BYTES: u32 = 128;

/// `R` rows by `C` columns of `E`, stored as *panels* that are one line wide. The last may be partly unused.
#[derive(Clone, Copy, Debug)]
pub struct Tile<E, R, C>(Shared<u8>, PhantomData<(E, R, C)>);

impl<E: Element, R: Size, C: Size> Tile<E, R, C> {
    pub const ROW_BYTES: u32 = E::FORMAT.bytes(C::VALUE);
    pub const BYTES: u32 = Self::PANELS * Self::PANEL_BYTES;
    pub const PANELS: u32 = Self::ROW_BYTES.div_ceil(LINE_BYTES);
    const PANEL_BYTES: u32 = R::VALUE * LINE_BYTES;

    /// The TMA box for `rows` rows of one panel.
    pub const fn tma_box(rows: u32) -> [u32; 2] {
        assert!(rows.is_multiple_of(8) && R::VALUE.is_multiple_of(rows), "boxes cover the tile in whole swizzles");
        [LINE_BYTES, rows]
    }

    /// The tile `bytes` into shared memory, a multiple of 1,024.
    #[inline(always)]
    pub fn at(bytes: u32) -> Self {
        const { assert!(R::VALUE.is_multiple_of(8), "the swizzle repeats every eight rows") };
        const { assert!(Self::ROW_BYTES.is_multiple_of(LINE_BYTES / 2), "a tile is whole or half panels") };
        Self(Shared::at(bytes), PhantomData)
    }

    /// See [`Shared::opaque`].
    #[inline(always)]
    pub fn opaque(self) -> Self {
        Self(self.0.opaque(), PhantomData)
    }

    /// Bytes `16 * chunk` to `16 * chunk + 15` of a row.
    #[inline(always)]
    pub fn chunk(self, row: u32, chunk: u32) -> Shared<[u32; 4]> {
        self.0.offset(chunk / 8 * Self::PANEL_BYTES + row * LINE_BYTES + ((chunk ^ row) % 8) * 16).cast()
    }

    /// From any [`chunk`](Self::chunk) to the one `rows` below it, a multiple of 8, and `panels` to its right. The
    /// swizzle is then the same, so a constant distance costs no register.
    #[inline(always)]
    pub fn distance(rows: u32, panels: u32) -> u32 {
        (panels * R::VALUE + rows) * (LINE_BYTES / 16)
    }

    /// Where the TMA box goes that starts at `row`, a multiple of 8, of a panel.
    #[inline(always)]
    pub fn panel(self, row: u32, panel: u32) -> Shared<u8> {
        self.0.offset(panel * Self::PANEL_BYTES + row * LINE_BYTES)
    }

    /// The 16 x 16 elements at `row`, a multiple of 8, and `step` steps into a panel, as two right factors of
    /// [`mma::multiply`] that sum over the rows.
    #[inline(always)]
    pub fn load_transposed<H: Half>(self, row: u32, panel: u32, step: u32) -> [[u32; 2]; 2]
    where
        E: Factor<H>,
    {
        let own = self.chunk(warp::lane() % 16, step % 4 * 2 + warp::lane() / 16);
        let [a, b, c, d] = mma::load_matrices_transposed(own.offset(Self::distance(row, panel + step / 4)));
        [[a, b], [c, d]]
    }

    /// The factor from `row` on, for the step of a product that sums over the columns.
    #[inline(always)]
    pub(crate) fn columns_inner(self, row: u32, step: u32) -> Descriptor {
        Descriptor::new(self.panel(row, 0), 16).advance(step / 4 * Self::PANEL_BYTES + step % 4 * 32)
    }

    /// The factor for the step of a product that sums over the rows.
    #[inline(always)]
    pub(crate) fn rows_inner(self, step: u32) -> Descriptor {
        Descriptor::new(self.0, Self::PANEL_BYTES).advance(step * 16 * LINE_BYTES)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Bf16, E2m1, E4m3, Int4, N};

    fn sizes<E: Element>() -> [u32; 3] {
        type Keys<E> = Tile<E, N<16>, N<256>>;
        let (tile, chunks) = (Keys::<E>::at(1024), Keys::<E>::ROW_BYTES / 16);
        let mut places: Vec<_> = (0..16 * chunks).map(|at| tile.chunk(at / chunks, at % chunks).address()).collect();
        places.sort_unstable();
        assert!(places.into_iter().eq((1024..1024 + Keys::<E>::BYTES).step_by(16)), "chunks fill the tile");
        let last = Keys::<E>::PANELS - 1;
        let moved = tile.chunk(3, 5).offset(Keys::<E>::distance(8, last));
        assert_eq!(moved.address(), tile.chunk(11, 8 * last + 5).address());
        [Keys::<E>::ROW_BYTES, Keys::<E>::BYTES, Keys::<E>::PANELS]
    }

    #[test]
    fn the_layout_follows_from_the_element() {
        assert_eq!(sizes::<Bf16>(), [512, 8192, 4]);
        assert_eq!(sizes::<E4m3>(), [256, 4096, 2]);
        assert_eq!([sizes::<Int4>(), sizes::<E2m1>()], [[128, 2048, 1]; 2]);
    }
}
