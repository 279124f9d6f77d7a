//! Exchanges within a warp. All 32 lanes must make each call together.

use crate::raw;
pub use crate::raw::{ballot, elect, shuffle, shuffle_in_eights, shuffle_xor, sync_warp as sync};

/// This thread's lane.
#[inline(always)]
pub fn lane() -> u32 {
    raw::thread_index() % 32
}

/// Whether `condition` holds in any lane.
#[inline(always)]
pub fn any(condition: bool) -> bool {
    ballot(condition) != 0
}

/// [`shuffle`] for 64 bits.
#[inline(always)]
pub fn shuffle_u64(value: u64, lane: u32) -> u64 {
    shuffle(value as u32, lane) as u64 | (shuffle((value >> 32) as u32, lane) as u64) << 32
}

/// [`shuffle_xor`] for an `f32`.
#[inline(always)]
pub fn shuffle_xor_f32(value: f32, mask: u32) -> f32 {
    f32::from_bits(shuffle_xor(value.to_bits(), mask))
}

/// Combines `value` over each aligned run of `LANES` lanes, a power of two. Every lane gets its run's result.
#[inline(always)]
pub fn reduce<const LANES: u32>(mut value: f32, combine: impl Fn(f32, f32) -> f32) -> f32 {
    for step in 0..LANES.trailing_zeros() {
        value = combine(value, shuffle_xor_f32(value, 1 << step));
    }
    value
}

/// The sum of `value` over the warp.
#[inline(always)]
pub fn sum_u32(value: u32) -> u32 {
    raw::warp_sum(value)
}

/// The largest `value` in the warp.
#[inline(always)]
pub fn max_u32(value: u32) -> u32 {
    raw::warp_max(value)
}

/// The sum of `value` over lanes up to and including this one.
#[inline(always)]
pub fn prefix_sum(mut value: u32) -> u32 {
    for step in 0..5 {
        let below = shuffle(value, lane().wrapping_sub(1 << step) % 32);
        value += if lane() >= 1 << step { below } else { 0 };
    }
    value
}
