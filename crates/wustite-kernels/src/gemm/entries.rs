//! The kernels, by loader and by the size of a warp's tile.

use wustite_simt::{Bf16, F16, Half, kernel};

use super::copy_loader::CopyLoader;
use super::{Params, Patch, THREADS, gemm};

/// The kernels with one loader and one size of warp tile.
#[cfg(not(target_arch = "nvptx64"))]
#[derive(Debug)]
pub struct Variant {
    /// Weight rows and tokens in a warp's tile.
    pub rows: u32,
    pub tokens: u32,
    pub bf16: &'static wustite_simt::Kernel<Params>,
    pub f16: &'static wustite_simt::Kernel<Params>,
    /// With the norm. FP16 has none, since an input times the norm's weight can leave its range.
    pub bf16_norm: Option<&'static wustite_simt::Kernel<Params>>,
}

macro_rules! variants {
    (@kernel $name:ident, tma, $($generics:tt),*) => {
        #[cfg(any(not(target_arch = "nvptx64"), feature = "hopper"))]
        kernel!(tensor_maps $name(Params), threads = THREADS, min_blocks = 2, with_tma::<$($generics),*>);
    };
    (@kernel $name:ident, $aligned:literal, $($generics:tt),*) => {
        kernel!($name(Params), threads = THREADS, min_blocks = 2, with_copies::<$($generics),*, $aligned>);
    };
    (@option) => { None };
    (@option $name:ident) => { Some(&$name) };
    ($(#[$doc:meta])* $list:ident, $loader:tt: $($r:tt x $t:tt: $bf16:ident $f16:ident $($norm:ident)?,)*) => {
        $(
            variants!(@kernel $bf16, $loader, Bf16, $r, $t, false);
            variants!(@kernel $f16, $loader, F16, $r, $t, false);
            $(variants!(@kernel $norm, $loader, Bf16, $r, $t, true);)?
        )*

        $(#[$doc])*
        #[cfg(not(target_arch = "nvptx64"))]
        pub static $list: &[Variant] = &[$(
            Variant { rows: 16 * $r, tokens: 8 * $t, bf16: &$bf16, f16: &$f16, bf16_norm: variants!(@option $($norm)?) }
        ),*];
    };
}

#[cfg(any(not(target_arch = "nvptx64"), feature = "hopper"))]
#[inline(always)]
fn with_tma<H: Half, const R: usize, const T: usize, const NORM: bool>(
    params: &Params,
    maps: wustite_simt::tma::MapRef,
) {
    let patch = Patch::of_block(params);
    gemm::<H, R, T, NORM>(params, patch, super::tma_loader::TmaLoader::<NORM>::new(params, patch, maps));
}

#[inline(always)]
fn with_copies<H: Half, const R: usize, const T: usize, const NORM: bool, const ALIGNED: bool>(params: &Params) {
    let patch = Patch::of_block(params);
    gemm::<H, R, T, NORM>(params, patch, CopyLoader::<NORM, ALIGNED> { params, patch });
}

variants! {
    /// For Hopper, and rows of whole panels.
    TMA, tma:
    1 x 1: gemm_tma_16x8_bf16 gemm_tma_16x8_f16 gemm_tma_16x8_norm,
    2 x 1: gemm_tma_32x8_bf16 gemm_tma_32x8_f16 gemm_tma_32x8_norm,
    1 x 2: gemm_tma_16x16_bf16 gemm_tma_16x16_f16 gemm_tma_16x16_norm,
    2 x 2: gemm_tma_32x16_bf16 gemm_tma_32x16_f16 gemm_tma_32x16_norm,
    1 x 4: gemm_tma_16x32_bf16 gemm_tma_16x32_f16 gemm_tma_16x32_norm,
    2 x 4: gemm_tma_32x32_bf16 gemm_tma_32x32_f16 gemm_tma_32x32_norm,
    3 x 4: gemm_tma_48x32_bf16 gemm_tma_48x32_f16 gemm_tma_48x32_norm,
    4 x 4: gemm_tma_64x32_bf16 gemm_tma_64x32_f16,
}

variants! {
    /// For rows aligned to 16 bytes.
    ALIGNED, true:
    1 x 1: gemm_16x8_bf16 gemm_16x8_f16 gemm_16x8_norm,
    2 x 4: gemm_32x32_bf16 gemm_32x32_f16 gemm_32x32_norm,
    4 x 4: gemm_64x32_bf16 gemm_64x32_f16,
}

variants! {
    /// For any rows.
    UNALIGNED, false:
    2 x 4: gemm_unaligned_bf16 gemm_unaligned_f16,
}
