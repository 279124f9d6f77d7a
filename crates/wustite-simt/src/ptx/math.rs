//! Arithmetic and conversions.

use crate::HalfFormat;

#[inline(always)]
pub fn fma(a: f32, b: f32, c: f32) -> f32 {
    pure!("fma.rn.f32 {}, {}, {}, {};", reg32, in(reg32) a, in(reg32) b, in(reg32) c)
}

#[inline(always)]
pub fn exp2(x: f32) -> f32 {
    pure!("ex2.approx.ftz.f32 {}, {};", reg32, in(reg32) x)
}

#[inline(always)]
pub fn log2(x: f32) -> f32 {
    pure!("lg2.approx.ftz.f32 {}, {};", reg32, in(reg32) x)
}

#[inline(always)]
pub fn recip(x: f32) -> f32 {
    pure!("rcp.approx.ftz.f32 {}, {};", reg32, in(reg32) x)
}

#[inline(always)]
pub fn rsqrt(x: f32) -> f32 {
    pure!("rsqrt.approx.ftz.f32 {}, {};", reg32, in(reg32) x)
}

#[inline(always)]
pub fn sin(x: f32) -> f32 {
    pure!("sin.approx.ftz.f32 {}, {};", reg32, in(reg32) x)
}

#[inline(always)]
pub fn cos(x: f32) -> f32 {
    pure!("cos.approx.ftz.f32 {}, {};", reg32, in(reg32) x)
}

#[inline(always)]
pub fn pack(format: HalfFormat, low: f32, high: f32) -> u32 {
    match format {
        HalfFormat::Bf16 => pure!("cvt.rn.bf16x2.f32 {}, {}, {};", reg32, in(reg32) high, in(reg32) low),
        HalfFormat::F16 => pure!("cvt.rn.f16x2.f32 {}, {}, {};", reg32, in(reg32) high, in(reg32) low),
    }
}

#[inline(always)]
pub fn multiply_add_pairs(format: HalfFormat, a: u32, b: u32, c: u32) -> u32 {
    match format {
        HalfFormat::Bf16 => pure!("fma.rn.bf16x2 {}, {}, {}, {};", reg32, in(reg32) a, in(reg32) b, in(reg32) c),
        HalfFormat::F16 => pure!("fma.rn.f16x2 {}, {}, {}, {};", reg32, in(reg32) a, in(reg32) b, in(reg32) c),
    }
}

#[inline(always)]
pub fn permute_bytes(low: u32, high: u32, order: u32) -> u32 {
    pure!("prmt.b32 {}, {}, {}, {};", reg32, in(reg32) low, in(reg32) high, in(reg32) order)
}

// Written as moves, which ptxas folds into the operand of an instruction on pairs.
#[inline(always)]
pub fn repeat_half(pair: u32, high: bool) -> u32 {
    match high {
        false => pure!("{{ .reg .b16 l, h; mov.b32 {{l, h}}, {1}; mov.b32 {0}, {{l, l}}; }}", reg32, in(reg32) pair),
        true => pure!("{{ .reg .b16 l, h; mov.b32 {{l, h}}, {1}; mov.b32 {0}, {{h, h}}; }}", reg32, in(reg32) pair),
    }
}

#[inline(always)]
pub fn and_or(value: u32, mask: u32, bits: u32) -> u32 {
    pure!("lop3.b32 {}, {}, {}, {}, 0xea;", reg32, in(reg32) value, in(reg32) mask, in(reg32) bits)
}

#[inline(always)]
pub fn widen_f16(bits: u16) -> f32 {
    pure!("cvt.f32.f16 {}, {};", reg32, in(reg16) bits)
}

#[inline(always)]
pub fn pack_e4m3(low: f32, high: f32) -> u16 {
    pure!("cvt.rn.satfinite.e4m3x2.f32 {}, {}, {};", reg16, in(reg32) high, in(reg32) low)
}

#[inline(always)]
pub fn rough_tanh(x: f32) -> f32 {
    pure!("tanh.approx.f32 {}, {};", reg32, in(reg32) x)
}
