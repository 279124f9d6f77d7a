//! The numbers of an FP8 cache, in instructions that every GPU has.

use wustite_simt::math::permute_bytes;
use wustite_simt::{Global, Half};

use super::bricks::power_of_two;

/// What the stored keys, or values, of each head are multiplied by.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Scales {
    /// Null if every scale is 1.
    pub first: Global<f32>,
    /// 1, or 0 if the heads share a scale.
    pub step: u64,
}

impl Scales {
    pub const ONE: Self = Self { first: Global::NULL, step: 0 };

    #[inline(always)]
    pub fn of(&self, head: u32, load: impl Fn(Global<f32>) -> f32) -> f32 {
        if self.first.is_null() { 1.0 } else { load(self.first.offset(head * self.step as u32)) }
    }
}

/// Whether a scale is positive, and leaves its reciprocal and its products well within F32.
#[inline(always)]
pub fn is_scale(scale: f32) -> bool {
    (1e-18..=1e18).contains(&scale)
}

/// The nearest code, or the even one of two. Large values saturate at 448, and a NaN stays one.
#[inline(always)]
pub fn round(value: f32) -> u8 {
    /// Its last place is that of the subnormal codes, so adding it rounds to them.
    const SUBNORMAL_ROUNDER: f32 = 16384.0;
    let magnitude = value.abs().min(448.0);
    let bits = magnitude.to_bits();
    let normal = ((bits + 0x7_ffff + (bits >> 20 & 1)) >> 20).wrapping_sub((127 - 7) << 3);
    let code = if magnitude < 1.0 / 64.0 { (magnitude + SUBNORMAL_ROUNDER).to_bits() } else { normal };
    if value.is_nan() { 0x7f } else { code as u8 | (value.to_bits() >> 24) as u8 & 0x80 }
}

/// The power of two that [`widen_bits`] leaves a code too small by.
pub const fn lost_exponent<H: Half>() -> u32 {
    H::EXPONENT_BIAS - 7
}

/// Two of a word's four codes as a pair. With its bits at the low end of the wider exponent, a subnormal code is right
/// too, and only the bias differs. The NaN code comes out as 480 does.
#[inline(always)]
pub fn widen_bits<H: Half>(codes: u32, [low, high]: [u32; 2]) -> u32 {
    let (signed, shift) = (permute_bytes(codes, 0, 0x8080 + 0x11 * low + 0x1100 * high), H::MANTISSA_BITS - 3);
    signed << shift & ((0x8000 | 0x7f << shift) * 0x1_0001)
}

/// The same with their exact values.
#[inline(always)]
pub fn widen<H: Half>(codes: u32, which: [u32; 2]) -> u32 {
    H::multiply_pairs(widen_bits::<H>(codes, which), power_of_two::<H>(lost_exponent::<H>()))
}

#[cfg(test)]
mod tests {
    use wustite_simt::{Bf16, E4m3, F16};

    use super::*;

    #[test]
    fn rounding_is_that_of_the_hardware() {
        for bits in (0..1 << 16).flat_map(|high: u32| [high << 16, high << 16 | 1, high << 16 | 0xffff]) {
            let value = f32::from_bits(bits);
            assert_eq!(round(value), E4m3::pack([value; 4]) as u8, "{value}");
        }
    }

    #[test]
    fn widening_undoes_rounding() {
        for code in (0..=255).filter(|code| code & 0x7f != 0x7f) {
            let word = u32::from_le_bytes([1, code, 2, code ^ 0x80]);
            for pair in [Bf16::unpack(widen::<Bf16>(word, [1, 3])), F16::unpack(widen::<F16>(word, [1, 3]))] {
                assert_eq!(pair.map(round), [code, code ^ 0x80]);
                assert_eq!(pair[0].to_bits() << 12, 0);
            }
        }
    }
}
