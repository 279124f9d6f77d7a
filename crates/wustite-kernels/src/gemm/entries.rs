//! The kernels, by how they load and by the size of their product's tile.

use wustite_simt::{Bf16, F16, kernel};

use super::warp_product::WarpProduct;
use super::{Params, THREADS, copies};
#[cfg(any(not(target_arch = "nvptx64"), feature = "hopper"))]
use super::{group_product::GroupProduct, tma};

/// The kernels with one body and one product.
#[cfg(not(target_arch = "nvptx64"))]
#[derive(Debug)]
pub struct Variant {
    /// Whether a tile is a warpgroup's, with exactly the block's tokens, or a warp's.
    pub warpgroups: bool,
    /// Weight rows and tokens.
    pub tile: [u32; 2],
    pub bf16: &'static wustite_simt::Kernel<Params>,
    pub f16: &'static wustite_simt::Kernel<Params>,
    /// With the norm. FP16 has none, since a value times the norm's weight can leave its range.
    pub bf16_norm: Option<&'static wustite_simt::Kernel<Params>>,
}

macro_rules! variants {
    (@product warp $rows:tt $tokens:tt $format:ty, $norm:tt) => { WarpProduct<$format, { $rows / 16 }, { $tokens / 8 }, $norm> };
    (@product group 64 $tokens:tt $format:ty, $norm:tt) => { GroupProduct<$format, { $tokens / 8 }, $tokens, $norm> };
    (@kernel $name:ident, tma, $unit:ident $rows:tt $tokens:tt $($rest:tt)*) => {
        #[cfg(any(not(target_arch = "nvptx64"), feature = "hopper"))]
        kernel!(
            tensor_maps $name(Params),
            threads = THREADS + 32,
            min_blocks = if $tokens < 128 { 2 } else { 1 },
            tma::gemm::<variants!(@product $unit $rows $tokens $($rest)*)>
        );
    };
    (@kernel $name:ident, $aligned:literal, $($product:tt)*) => {
        kernel!(
            $name(Params), threads = THREADS, min_blocks = 2, copies::gemm::<variants!(@product $($product)*), $aligned>
        );
    };
    (@warpgroups group) => { true };
    (@warpgroups warp) => { false };
    (@option) => { None };
    (@option $name:ident) => { Some(&$name) };
    (
        $(#[$doc:meta])* $list:ident, $body:tt:
        $($unit:ident $rows:tt x $tokens:tt: $bf16:ident $f16:ident $($norm:ident)?,)*
    ) => {
        $(
            variants!(@kernel $bf16, $body, $unit $rows $tokens Bf16, false);
            variants!(@kernel $f16, $body, $unit $rows $tokens F16, false);
            $(variants!(@kernel $norm, $body, $unit $rows $tokens Bf16, true);)?
        )*

        $(#[$doc])*
        #[cfg(not(target_arch = "nvptx64"))]
        pub static $list: &[Variant] = &[$(Variant {
            warpgroups: variants!(@warpgroups $unit),
            tile: [$rows, $tokens],
            bf16: &$bf16,
            f16: &$f16,
            bf16_norm: variants!(@option $($norm)?),
        }),*];
    };
}

variants! {
    /// For Hopper, and rows of whole panels.
    TMA, tma:
    warp 16 x 8: gemm_tma_16x8_bf16 gemm_tma_16x8_f16 gemm_tma_16x8_norm,
    warp 32 x 8: gemm_tma_32x8_bf16 gemm_tma_32x8_f16 gemm_tma_32x8_norm,
    warp 16 x 16: gemm_tma_16x16_bf16 gemm_tma_16x16_f16 gemm_tma_16x16_norm,
    warp 32 x 16: gemm_tma_32x16_bf16 gemm_tma_32x16_f16 gemm_tma_32x16_norm,
    warp 16 x 32: gemm_tma_16x32_bf16 gemm_tma_16x32_f16 gemm_tma_16x32_norm,
    warp 32 x 32: gemm_tma_32x32_bf16 gemm_tma_32x32_f16 gemm_tma_32x32_norm,
    group 64 x 32: gemm_tma_64x32_bf16 gemm_tma_64x32_f16 gemm_tma_64x32_norm,
    group 64 x 64: gemm_tma_64x64_bf16 gemm_tma_64x64_f16 gemm_tma_64x64_norm,
    group 64 x 128: gemm_tma_64x128_bf16 gemm_tma_64x128_f16,
}

variants! {
    /// For rows aligned to 16 bytes.
    ALIGNED, true:
    warp 16 x 8: gemm_16x8_bf16 gemm_16x8_f16 gemm_16x8_norm,
    warp 32 x 32: gemm_32x32_bf16 gemm_32x32_f16 gemm_32x32_norm,
    warp 64 x 32: gemm_64x32_bf16 gemm_64x32_f16,
}

variants! {
    /// For any rows.
    UNALIGNED, false:
    warp 32 x 32: gemm_unaligned_bf16 gemm_unaligned_f16,
}
