//! Arithmetic and conversions.

use half::{bf16, f16};

use crate::HalfFormat;

/// `a * b + c`, rounded once.
pub fn fma(a: f32, b: f32, c: f32) -> f32 {
    a.mul_add(b, c)
}

/// `2^x`.
pub fn exp2(x: f32) -> f32 {
    x.exp2()
}

/// The hardware's own `tanh`, which PTX promises only to 5e-4. On an H100 its error is at most 8e-6.
pub fn rough_tanh(x: f32) -> f32 {
    x.tanh()
}

/// The logarithm to base 2.
pub fn log2(x: f32) -> f32 {
    x.log2()
}

/// `1 / x`.
pub fn recip(x: f32) -> f32 {
    x.recip()
}

/// `1 / sqrt(x)`.
pub fn rsqrt(x: f32) -> f32 {
    x.sqrt().recip()
}

/// The sine, with an absolute error of 5e-7 from -pi to pi and more beyond.
pub fn sin(x: f32) -> f32 {
    x.sin()
}

/// The cosine, with the accuracy of [`sin`].
pub fn cos(x: f32) -> f32 {
    x.cos()
}

pub fn pack(format: HalfFormat, low: f32, high: f32) -> u32 {
    let round = |x| match format {
        HalfFormat::Bf16 => bf16::from_f32(x).to_bits(),
        HalfFormat::F16 => f16::from_f32(x).to_bits(),
    };
    round(low) as u32 | (round(high) as u32) << 16
}

pub fn multiply_add_pairs(format: HalfFormat, a: u32, b: u32, c: u32) -> u32 {
    let element = |shift: u32| {
        let [a, b, c] = [a, b, c].map(|pair| widen(format, (pair >> shift) as u16));
        a.mul_add(b, c)
    };
    pack(format, element(0), element(16))
}

/// Each nibble of `order` picks a byte of the result from the eight given, or with 8 added, fills it with that
/// byte's sign.
pub fn permute_bytes(low: u32, high: u32, order: u32) -> u32 {
    let bytes = (u64::from(high) << 32 | u64::from(low)).to_le_bytes();
    u32::from_le_bytes(std::array::from_fn(|index| {
        let choice = (order >> (4 * index)) as usize;
        if choice & 8 == 0 { bytes[choice % 8] } else { (bytes[choice % 8] as i8 >> 7) as u8 }
    }))
}

/// The low or the high 16 bits, twice.
pub fn repeat_half(pair: u32, high: bool) -> u32 {
    (if high { pair >> 16 } else { pair & 0xffff }) * 0x1_0001
}

/// `value & mask | bits` in one instruction, which the compiler makes two of when both are constants.
pub fn and_or(value: u32, mask: u32, bits: u32) -> u32 {
    value & mask | bits
}

pub fn widen_f16(bits: u16) -> f32 {
    f16::from_bits(bits).to_f32()
}

pub(super) fn widen(format: HalfFormat, bits: u16) -> f32 {
    match format {
        HalfFormat::Bf16 => f32::from_bits((bits as u32) << 16),
        HalfFormat::F16 => widen_f16(bits),
    }
}

pub(super) fn widen_e4m3(code: u8) -> f32 {
    if code & 0x7f == 0x7f {
        f32::NAN
    } else {
        256.0 * widen_f16((code as u16 & 0x80) << 8 | (code as u16 & 0x7f) << 7)
    }
}

pub fn pack_e4m3(low: f32, high: f32) -> u16 {
    let round = |x: f32| {
        let magnitude = x.abs().min(448.0);
        let exponent = (magnitude.to_bits() >> 23).max(127 - 6);
        let eighths = (magnitude / f32::from_bits((exponent - 3) << 23)).round_ties_even() as u32;
        if x.is_nan() { 0x7f } else { (8 * (exponent - (127 - 6)) + eighths) as u8 | (x.is_sign_negative() as u8) << 7 }
    };
    u16::from_le_bytes([round(low), round(high)])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn e4m3_rounds_to_nearest_even_and_saturates() {
        for code in 0..0x7e {
            let (value, next) = (widen_e4m3(code), widen_e4m3(code + 1));
            assert_eq!(pack_e4m3(value, -value).to_le_bytes(), [code, code | 0x80]);
            let tie = (value + next) / 2.0;
            assert_eq!(pack_e4m3(tie, tie.next_up()).to_le_bytes(), [code.next_multiple_of(2), code + 1]);
        }
        assert_eq!([widen_e4m3(1), widen_e4m3(0x38), widen_e4m3(0x7e)], [1.0 / 512.0, 1.0, 448.0]);
        assert_eq!([pack_e4m3(1000.0, f32::NEG_INFINITY), pack_e4m3(f32::NAN, 0.0)], [0xfe7e, 0x7f]);
    }
}
