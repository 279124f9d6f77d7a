//! 16-bit floating-point formats, and integer division without a divide instruction.

use crate::raw;

/// A 16-bit floating-point format. Values travel as `u16`, or in pairs as `u32` with the first in the low half.
pub trait Half: Copy + 'static {
    /// Tells the two formats apart where an instruction names its type.
    const IS_BF16: bool;

    /// Rounds two values to nearest even.
    #[inline(always)]
    fn pack(low: f32, high: f32) -> u32 {
        raw::pack(Self::IS_BF16, low, high)
    }

    /// Widens a pair.
    #[inline(always)]
    fn unpack(pair: u32) -> [f32; 2] {
        if Self::IS_BF16 {
            [f32::from_bits(pair << 16), f32::from_bits(pair & 0xffff_0000)]
        } else {
            [raw::widen_f16(pair as u16), raw::widen_f16((pair >> 16) as u16)]
        }
    }
}

/// bfloat16.
#[derive(Clone, Copy, Debug)]
pub struct Bf16;

impl Bf16 {
    /// Multiplies two pairs, element by element, rounding to nearest even.
    #[inline(always)]
    pub fn multiply_pairs(a: u32, b: u32) -> u32 {
        raw::multiply_bf16_pairs(a, b)
    }
}

impl Half for Bf16 {
    const IS_BF16: bool = true;
}

/// IEEE binary16.
#[derive(Clone, Copy, Debug)]
pub struct F16;

impl Half for F16 {
    const IS_BF16: bool = false;
}

/// A divisor prepared on the host, so that a kernel divides numbers below 2^31 by a multiply and a shift.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Divisor {
    value: u32,
    multiplier: u32,
    shift: u32,
}

impl Divisor {
    /// Prepares `value`, which is from 1 to 2^31.
    pub const fn new(value: u32) -> Self {
        let shift = value.next_power_of_two().trailing_zeros();
        let multiplier = ((((1u64 << shift) - value as u64) << 32) / value as u64 + 1) as u32;
        Self { value, multiplier, shift }
    }

    /// The divisor itself.
    #[inline(always)]
    pub fn get(self) -> u32 {
        self.value
    }

    /// `number / self`.
    #[inline(always)]
    pub fn quotient(self, number: u32) -> u32 {
        let high = ((number as u64 * self.multiplier as u64) >> 32) as u32;
        high.wrapping_add(number).wrapping_shr(self.shift)
    }

    /// The quotient and the remainder.
    #[inline(always)]
    pub fn div_rem(self, number: u32) -> (u32, u32) {
        let quotient = self.quotient(number);
        (quotient, number - quotient * self.value)
    }
}
