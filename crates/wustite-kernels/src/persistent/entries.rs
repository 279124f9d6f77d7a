//! The kernels, by their product and their tile's tokens.

use wustite_simt::{Bf16, F16, Format, N, kernel};

use super::products::{Fp8, Plain, Widened};
use super::{Params, THREADS, gemm};
use crate::common::bricks::{Codec, Fp8Decoder, Int4Decoder, Mxfp4Decoder, Nvfp4Decoder};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key {
    pub format: Format,
    /// None if the weights have that format too.
    pub codec: Option<Codec>,
    /// Whether the tokens come in FP8.
    pub quantized: bool,
    pub tokens: u32,
}

/// Declares each image's kernels, and `KERNELS`, the table of them all.
macro_rules! variants {
    ($(mod $image:ident { $($name:ident: $product:ty,)* })*) => {
        $(mod $image {
            use super::*;

            $(kernel!(tensor_maps $name(Params), threads = THREADS, min_blocks = 1, gemm::<$product>);)*
        })*

        #[cfg(not(target_arch = "nvptx64"))]
        pub static KERNELS: &[(Key, &wustite_simt::Kernel<Params>)] = &[$($((key::<$product>(), &$image::$name),)*)*];
    };
}

#[cfg(not(target_arch = "nvptx64"))]
const fn key<P: super::Product>() -> Key {
    use wustite_simt::{Element, Size};
    Key { format: P::Format::FORMAT, codec: P::CODEC, quantized: P::QUANTIZED, tokens: P::Tokens::VALUE }
}

variants! {
    mod plain {
        persistent_64_bf16: Plain<Bf16, N<64>>,
        persistent_128_bf16: Plain<Bf16, N<128>>,
        persistent_256_bf16: Plain<Bf16, N<256>>,
        persistent_128_f16: Plain<F16, N<128>>,
        persistent_256_f16: Plain<F16, N<256>>,
    }

    mod fp8 {
        persistent_fp8_32_bf16: Fp8<Bf16, N<32>>,
        persistent_fp8_64_bf16: Fp8<Bf16, N<64>>,
        persistent_fp8_128_bf16: Fp8<Bf16, N<128>>,
        persistent_fp8_256_bf16: Fp8<Bf16, N<256>, N<128>>,
        persistent_fp8_64_f16: Fp8<F16, N<64>>,
        persistent_fp8_128_f16: Fp8<F16, N<128>>,
        persistent_fp8_256_f16: Fp8<F16, N<256>, N<128>>,
    }

    mod int4 {
        persistent_int4_64_bf16: Widened<Bf16, Int4Decoder, N<64>>,
        persistent_int4_128_bf16: Widened<Bf16, Int4Decoder, N<128>>,
        persistent_int4_256_bf16: Widened<Bf16, Int4Decoder, N<256>>,
        persistent_int4_64_f16: Widened<F16, Int4Decoder, N<64>>,
        persistent_int4_128_f16: Widened<F16, Int4Decoder, N<128>>,
        persistent_int4_256_f16: Widened<F16, Int4Decoder, N<256>>,
    }

    mod floats {
        persistent_wide_fp8_64_bf16: Widened<Bf16, Fp8Decoder, N<64>>,
        persistent_wide_fp8_128_bf16: Widened<Bf16, Fp8Decoder, N<128>>,
        persistent_wide_fp8_128_f16: Widened<F16, Fp8Decoder, N<128>>,
        persistent_mxfp4_64_bf16: Widened<Bf16, Mxfp4Decoder, N<64>>,
        persistent_mxfp4_256_bf16: Widened<Bf16, Mxfp4Decoder, N<256>>,
        persistent_nvfp4_64_bf16: Widened<Bf16, Nvfp4Decoder, N<64>>,
        persistent_nvfp4_256_bf16: Widened<Bf16, Nvfp4Decoder, N<256>>,
        persistent_nvfp4_128_f16: Widened<F16, Nvfp4Decoder, N<128>>,
    }
}
