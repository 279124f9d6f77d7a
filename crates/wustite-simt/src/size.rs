//! Sizes as types. Unlike constants, a trait's own can be passed on as generic arguments.

use core::ops::IndexMut;

/// A number of rows or columns.
pub trait Size: Copy + 'static {
    const VALUE: u32;
}

/// The [`Size`] `VALUE`.
#[derive(Clone, Copy, Debug)]
pub struct N<const VALUE: u32>;

impl<const VALUE: u32> Size for N<VALUE> {
    const VALUE: u32 = VALUE;
}

/// An array that stays in registers, so long as its indices unroll to constants.
pub trait Registers<T>: Copy + IndexMut<usize, Output = T> + AsRef<[T]> + AsMut<[T]> {
    fn from_fn(value: impl FnMut(usize) -> T) -> Self;
}

impl<T: Copy, const LEN: usize> Registers<T> for [T; LEN] {
    #[inline(always)]
    fn from_fn(value: impl FnMut(usize) -> T) -> Self {
        core::array::from_fn(value)
    }
}

/// A number of columns that a warp can hold.
pub trait Columns: Size {
    /// Of 8 columns, which one `mma.sync` gives.
    const TILES: usize = Self::VALUE as usize / 8;
    /// Of 16 columns, which one product sums over.
    const STEPS: usize = Self::VALUE as usize / 16;
    type PerTile<T: Copy>: Registers<T>;
    type PerStep<T: Copy>: Registers<T>;
}

macro_rules! columns {
    ($($count:literal)*) => {$(
        impl Columns for N<$count> {
            type PerTile<T: Copy> = [T; usize::div_ceil($count, 8)];
            type PerStep<T: Copy> = [T; usize::div_ceil($count, 16)];
        }
    )*};
}
columns!(8 16 32 64 96 128 192 256 512 576);
