//! Tensor-core instructions.

use crate::wgmma::{Shape, Width};
use crate::{Half, HalfFormat};

#[inline(always)]
pub fn load_matrices(row: u32, transpose: bool) -> [u32; 4] {
    let (a, b, c, d);
    macro_rules! load {
        ($suffix:literal) => {
            ptx!(
                concat!("ldmatrix.sync.aligned.m8n8.x4", $suffix, ".shared.b16 {{{}, {}, {}, {}}}, [{}];"),
                out(reg32) a, out(reg32) b, out(reg32) c, out(reg32) d, in(reg32) row
            )
        };
    }
    if transpose {
        load!(".trans")
    } else {
        load!("")
    }
    [a, b, c, d]
}

#[inline(always)]
pub fn mma(format: HalfFormat, a: [u32; 4], b: [u32; 2], mut sum: [f32; 4]) -> [f32; 4] {
    macro_rules! multiply {
        ($types:literal) => {
            ptx!(
                concat!(
                    "mma.sync.aligned.m16n8k16.row.col.f32.", $types, ".f32 ",
                    "{{{0}, {1}, {2}, {3}}}, {{{4}, {5}, {6}, {7}}}, {{{8}, {9}}}, {{{0}, {1}, {2}, {3}}};"
                ),
                inout(reg32) sum[0], inout(reg32) sum[1], inout(reg32) sum[2], inout(reg32) sum[3],
                in(reg32) a[0], in(reg32) a[1], in(reg32) a[2], in(reg32) a[3], in(reg32) b[0], in(reg32) b[1]
            )
        };
    }
    match format {
        HalfFormat::Bf16 => multiply!("bf16.bf16"),
        HalfFormat::F16 => multiply!("f16.f16"),
    }
    sum
}

/// A `wgmma` whose accumulator is the listed tiles of `$sum`, followed by the operands in `$rest`.
macro_rules! wgmma_tiles {
    (@slots $tile:literal) => { ", {}, {}, {}, {}" };
    ($shape:literal, [$before:literal $types:literal], $access:ident $sum:ident[$($tile:literal)*], $rest:literal, $($operands:tt)*) => {
        ptx!(
            concat!(
                $before, "wgmma.mma_async.sync.aligned.", $shape, $types, " {{{}, {}, {}, {}",
                $(wgmma_tiles!(@slots $tile),)* "}}, ", $rest
            ),
            $access(reg32) $sum[0][0], $access(reg32) $sum[0][1], $access(reg32) $sum[0][2], $access(reg32) $sum[0][3],
            $(
                $access(reg32) $sum[$tile][0], $access(reg32) $sum[$tile][1],
                $access(reg32) $sum[$tile][2], $access(reg32) $sum[$tile][3],
            )*
            $($operands)*
        )
    };
}

/// Picks the instruction for the element type and the accumulator's width.
macro_rules! wgmma {
    (@typed $types:tt, $width:ident, $access:ident $sum:ident, $($rest:tt)*) => {
        match $width::SHAPE {
            Shape::M64N32 => wgmma_tiles!("m64n32", $types, $access $sum[1 2 3], $($rest)*),
            Shape::M64N64 => wgmma_tiles!("m64n64", $types, $access $sum[1 2 3 4 5 6 7], $($rest)*),
            Shape::M64N96 => wgmma_tiles!("m64n96", $types, $access $sum[1 2 3 4 5 6 7 8 9 10 11], $($rest)*),
            Shape::M64N128 => {
                wgmma_tiles!("m64n128", $types, $access $sum[1 2 3 4 5 6 7 8 9 10 11 12 13 14 15], $($rest)*)
            }
            Shape::M64N256 => wgmma_tiles!(
                "m64n256",
                $types,
                $access $sum[1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31],
                $($rest)*
            ),
        }
    };
    ($half:ident, $($rest:tt)*) => {
        match $half::HALF {
            HalfFormat::Bf16 => wgmma!(@typed ["" "k16.f32.bf16.bf16"], $($rest)*),
            HalfFormat::F16 => wgmma!(@typed ["" "k16.f32.f16.f16"], $($rest)*),
        }
    };
}

// The fence and commit around a run of `wgmma` are intrinsics, which keeps the run converged.
#[inline(always)]
pub fn wgmma_shared<H: Half, W: Width>(sum: &mut [[f32; 4]], a: u64, b: u64, accumulate: bool) {
    if accumulate {
        wgmma!(H, W, inout sum, "{}, {}, 1, 1, 1, 0, 0;", in(reg64) a, in(reg64) b)
    } else {
        wgmma!(H, W, out sum, "{}, {}, 0, 1, 1, 0, 0;", in(reg64) a, in(reg64) b)
    }
}

#[inline(always)]
pub fn wgmma_registers<H: Half, W: Width>(sum: &mut [[f32; 4]], a: [u32; 4], b: u64) {
    wgmma!(
        H, W, inout sum, "{{{}, {}, {}, {}}}, {}, 1, 1, 1, 1;",
        in(reg32) a[0], in(reg32) a[1], in(reg32) a[2], in(reg32) a[3], in(reg64) b
    )
}

#[inline(always)]
pub fn wgmma_transposed<H: Half, W: Width>(sum: &mut [[f32; 4]], a: [u32; 4], b: u64) {
    wgmma!(
        H, W, inout sum, "{{{}, {}, {}, {}}}, {}, 1, 1, 1, 0;",
        in(reg32) a[0], in(reg32) a[1], in(reg32) a[2], in(reg32) a[3], in(reg64) b
    )
}

#[inline(always)]
pub fn wgmma_transposed_first<H: Half, W: Width>(sum: &mut [[f32; 4]], a: [u32; 4], b: u64) {
    wgmma!(
        H, W, out sum, "{{{}, {}, {}, {}}}, {}, 0, 1, 1, 0;",
        in(reg32) a[0], in(reg32) a[1], in(reg32) a[2], in(reg32) a[3], in(reg64) b
    )
}

#[inline(always)]
pub fn wgmma_fp8<W: Width>(sum: &mut [[f32; 4]], a: [u32; 4], b: u64, accumulate: bool) {
    macro_rules! multiply {
        ($before:literal, $rest:literal) => {
            wgmma!(
                @typed [$before "k32.f32.e4m3.e4m3"], W, inout sum, $rest,
                in(reg32) a[0], in(reg32) a[1], in(reg32) a[2], in(reg32) a[3], in(reg64) b
            )
        };
    }
    if accumulate {
        return multiply!("", "{{{}, {}, {}, {}}}, {}, 1, 1, 1;");
    }
    // If ptxas knew that the old sums are not read, it would give the new ones other registers, and spill.
    multiply!(
        "{{ .reg .pred never; .reg .u32 bytes; mov.u32 bytes, %dynamic_smem_size; setp.eq.u32 never, bytes, 0; ",
        "{{{}, {}, {}, {}}}, {}, never, 1, 1; }}"
    )
}

#[inline(always)]
pub fn wgmma_settle(sum: &mut [[f32; 4]]) {
    for [a, b, c, d] in sum {
        ptx!("/* {} {} {} {} */", inout(reg32) * a, inout(reg32) * b, inout(reg32) * c, inout(reg32) * d);
    }
}
