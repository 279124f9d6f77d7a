//! The kernels, by their product. Each has a main loop for each of its widths.

use wustite_simt::{Bf16, F16, N, kernel};

use super::{Params, gemm};
use crate::common::bricks::{Fp8Decoder, Int4Decoder, Mxfp4SumsDecoder, Nvfp4Decoder};
use crate::persistent::THREADS;
use crate::persistent::products::{Fp8, Plain, Widened};

/// The format of `x`, the weights' codec unless they have that format too, and whether the tokens come in FP8.
#[cfg(not(target_arch = "nvptx64"))]
pub type Key = (wustite_simt::Format, Option<crate::common::bricks::Codec>, bool);

#[cfg(not(target_arch = "nvptx64"))]
pub struct Variant {
    /// The rows that a band may be planned with, rising.
    pub widths: [u32; 4],
    pub blocks_on_an_sm: u32,
    pub kernel: &'static wustite_simt::Kernel<Params>,
}

/// Declares each image's kernels, and `KERNELS`, the table of them all. A key's narrower kernel comes first.
macro_rules! variants {
    ($(mod $image:ident, $blocks:tt on an SM { $($name:ident: $product:ident<$($argument:ty),*> by $widths:tt,)* })*) => {
        $(mod $image {
            use super::*;

            $(variants!(@kernel $name $blocks $product [$($argument),*] $widths);)*
        })*

        #[cfg(not(target_arch = "nvptx64"))]
        pub static KERNELS: &[(Key, Variant)] = &[$($(
            (key::<$product<$($argument,)* N<32>>>(), Variant { widths: $widths, blocks_on_an_sm: $blocks, kernel: &$image::$name }),
        )*)*];
    };
    (@kernel $name:ident $blocks:tt $product:ident $arguments:tt [$($width:tt),*]) => {
        kernel!(
            tensor_maps $name(Params),
            threads = THREADS,
            min_blocks = $blocks,
            gemm::<$blocks, $(variants!(@product $product $arguments $width)),*>
        );
    };
    // The schedule leaves no registers for parts of 128 tokens, as the plain product has.
    (@product Fp8 [$format:ty] 256) => { Fp8<$format, N<256>, N<64>> };
    (@product $product:ident [$($argument:ty),*] $width:tt) => { $product<$($argument,)* N<$width>> };
}

#[cfg(not(target_arch = "nvptx64"))]
const fn key<P: super::Product>() -> Key {
    (<P::Format as wustite_simt::Element>::FORMAT, P::CODEC, P::QUANTIZED)
}

variants! {
    // A narrow tile is bound by its warps' latencies, which a second block fills.
    mod paired, 2 on an SM {
        paired_fp8_bf16: Fp8<Bf16> by [32, 32, 32, 32],
        paired_wide_fp8_bf16: Widened<Bf16, Fp8Decoder> by [32, 32, 32, 32],
        paired_mxfp4_bf16: Widened<Bf16, Mxfp4SumsDecoder> by [32, 32, 32, 32],
    }

    mod plain, 1 on an SM {
        grouped_bf16: Plain<Bf16> by [32, 64, 128, 256],
        grouped_f16: Plain<F16> by [32, 128, 128, 128],
        grouped_fp8_bf16: Fp8<Bf16> by [32, 64, 128, 256],
        grouped_fp8_f16: Fp8<F16> by [32, 128, 128, 128],
    }

    // Widening for 256 tokens leaves no registers for a second width, and alone it gains nothing.
    mod widened, 1 on an SM {
        grouped_wide_fp8_bf16: Widened<Bf16, Fp8Decoder> by [32, 128, 128, 128],
        grouped_wide_fp8_f16: Widened<F16, Fp8Decoder> by [32, 128, 128, 128],
        grouped_int4_bf16: Widened<Bf16, Int4Decoder> by [32, 128, 128, 128],
        grouped_int4_f16: Widened<F16, Int4Decoder> by [32, 128, 128, 128],
        grouped_mxfp4_bf16: Widened<Bf16, Mxfp4SumsDecoder> by [32, 64, 128, 128],
        grouped_nvfp4_bf16: Widened<Bf16, Nvfp4Decoder> by [32, 128, 128, 128],
        grouped_nvfp4_f16: Widened<F16, Nvfp4Decoder> by [32, 128, 128, 128],
    }
}
