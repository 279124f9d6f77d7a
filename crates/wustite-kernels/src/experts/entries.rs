//! The products' kernels, by their type and their weights' format.

use wustite_simt::{Bf16, F16, kernel};

use super::matrix::{Packed, Plain};
use crate::common::bricks::{Fp8Decoder, Int4Decoder, Mxfp4SumsDecoder, Nvfp4Decoder};

#[cfg(not(target_arch = "nvptx64"))]
pub struct Variant {
    /// The first launch and the second.
    pub direct: [&'static wustite_simt::Kernel<super::direct::Params>; 2],
    /// The same two with the grouped algorithm's bits.
    pub ordered: [&'static wustite_simt::Kernel<super::direct::Params>; 2],
    /// In the portable set alone.
    pub tiled: &'static wustite_simt::Kernel<super::tiled::Params>,
}

/// Declares each image's kernels, and `KERNELS`, the table of them all.
macro_rules! variants {
    ($($up:ident $down:ident $tiled:ident $ordered_up:ident $ordered_down:ident: $reader:ty,)*) => {
        // Four, so that a block of the second launch finds room beside three of the first.
        mod direct {
            use super::*;
            use crate::experts::direct::{Params, THREADS, down, up};

            $(
                kernel!($up(Params), threads = THREADS, min_blocks = 4, up::<$reader, false>);
                kernel!($down(Params), threads = THREADS, min_blocks = 4, down::<$reader, false>);
            )*
        }

        mod ordered {
            use super::*;
            use crate::experts::direct::{Params, THREADS, down, up};

            $(
                kernel!($ordered_up(Params), threads = THREADS, min_blocks = 3, up::<$reader, true>);
                kernel!($ordered_down(Params), threads = THREADS, min_blocks = 3, down::<$reader, true>);
            )*
        }

        #[cfg(not(all(target_arch = "nvptx64", feature = "hopper")))]
        mod tiled {
            use super::*;
            use crate::experts::tiled::{Params, THREADS, product};

            $(kernel!($tiled(Params), threads = THREADS, min_blocks = 1, product::<$reader>);)*
        }

        #[cfg(not(target_arch = "nvptx64"))]
        pub static KERNELS: &[(Key, Variant)] = &[$((
            key::<$reader>(),
            Variant {
                direct: [&direct::$up, &direct::$down],
                ordered: [&ordered::$ordered_up, &ordered::$ordered_down],
                tiled: &tiled::$tiled,
            },
        ),)*];
    };
}

/// The codec is none if the weights have that format too.
#[cfg(not(target_arch = "nvptx64"))]
pub type Key = (wustite_simt::Format, Option<crate::common::bricks::Codec>);

#[cfg(not(target_arch = "nvptx64"))]
const fn key<R: super::matrix::Reader>() -> Key {
    (<R::Format as wustite_simt::Element>::FORMAT, R::CODEC)
}

variants! {
    experts_up_bf16 experts_down_bf16 experts_tiled_bf16
        experts_ordered_up_bf16 experts_ordered_down_bf16: Plain<Bf16>,
    experts_up_f16 experts_down_f16 experts_tiled_f16
        experts_ordered_up_f16 experts_ordered_down_f16: Plain<F16>,
    experts_up_fp8_bf16 experts_down_fp8_bf16 experts_tiled_fp8_bf16
        experts_ordered_up_fp8_bf16 experts_ordered_down_fp8_bf16: Packed<Bf16, Fp8Decoder>,
    experts_up_fp8_f16 experts_down_fp8_f16 experts_tiled_fp8_f16
        experts_ordered_up_fp8_f16 experts_ordered_down_fp8_f16: Packed<F16, Fp8Decoder>,
    experts_up_int4_bf16 experts_down_int4_bf16 experts_tiled_int4_bf16
        experts_ordered_up_int4_bf16 experts_ordered_down_int4_bf16: Packed<Bf16, Int4Decoder>,
    experts_up_int4_f16 experts_down_int4_f16 experts_tiled_int4_f16
        experts_ordered_up_int4_f16 experts_ordered_down_int4_f16: Packed<F16, Int4Decoder>,
    experts_up_mxfp4_bf16 experts_down_mxfp4_bf16 experts_tiled_mxfp4_bf16
        experts_ordered_up_mxfp4_bf16 experts_ordered_down_mxfp4_bf16: Packed<Bf16, Mxfp4SumsDecoder>,
    experts_up_nvfp4_bf16 experts_down_nvfp4_bf16 experts_tiled_nvfp4_bf16
        experts_ordered_up_nvfp4_bf16 experts_ordered_down_nvfp4_bf16: Packed<Bf16, Nvfp4Decoder>,
    experts_up_nvfp4_f16 experts_down_nvfp4_f16 experts_tiled_nvfp4_f16
        experts_ordered_up_nvfp4_f16 experts_ordered_down_nvfp4_f16: Packed<F16, Nvfp4Decoder>,
}
