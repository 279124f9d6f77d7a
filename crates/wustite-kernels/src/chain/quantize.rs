//! [Rounding](crate::common::rounding) tokens to FP8, as a launch of its own.

use wustite_simt::{Bf16, F16, kernel};

use crate::common::rounding::{Params, THREADS, quantize};

// At 64 registers a thread, a block fits beside a narrow product's.
kernel!(quantize_bf16(Params), threads = THREADS, min_blocks = 4, quantize::<Bf16, false>);
kernel!(quantize_f16(Params), threads = THREADS, min_blocks = 4, quantize::<F16, false>);
kernel!(quantize_norm_bf16(Params), threads = THREADS, min_blocks = 4, quantize::<Bf16, true>);
kernel!(quantize_norm_f16(Params), threads = THREADS, min_blocks = 4, quantize::<F16, true>);

/// Without the norm, and with it.
#[cfg(not(target_arch = "nvptx64"))]
pub static KERNELS: crate::Table<2, Params> = &[
    (wustite_simt::Format::Bf16, [&quantize_bf16, &quantize_norm_bf16]),
    (wustite_simt::Format::F16, [&quantize_f16, &quantize_norm_f16]),
];
