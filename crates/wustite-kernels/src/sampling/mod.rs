//! Argmax and sampling, in two kernels and with no sort.
//!
//! [`scan`] reads the logits once, over the whole GPU, and leaves a summary of each *group* of 256. [`select`] gives
//! a row to a block and a group to a thread, and goes back only to the groups that can hold a surviving token.

use core::f32::consts::LOG2_E;

use wustite_simt::math::recip;
use wustite_simt::{Global, Word};

use crate::common::chunk::Chunk;
use crate::common::status::Status;

pub mod scan;
pub mod select;
mod threshold;

/// Logits in a group: eight for each lane of a warp.
pub const GROUP: u32 = 256;
/// The most groups in a row.
pub const MAX_GROUPS: u32 = 1024;

/// What both kernels take. Any of the vectors but `tokens` may be absent; without `seeds`, every row is greedy.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Params {
    pub logits: Global<u8>,
    /// In bytes.
    pub row_stride: u64,
    /// For each row and group: the largest logit, the bits of its token, and the sums of `exp(logit - largest)`
    /// at the row's temperature and at 1.
    pub summaries: Global<[f32; 4]>,
    pub temperatures: Global<f32>,
    pub top_k: Global<i32>,
    pub top_p: Global<f32>,
    pub min_p: Global<f32>,
    pub seeds: Global<u64>,
    pub positions: Global<i32>,
    pub tokens: Global<i32>,
    pub logprobs: Global<f32>,
    pub faults: Global<i32>,
    pub status: Status,
    pub vocabulary: u32,
    /// How many logits of a row can be read eight at a time.
    pub aligned: u32,
    pub groups: u32,
    /// Zero, so that equal launches have equal bytes.
    pub padding: u32,
}

/// The 32 random bits of the token at `position`: output number `position` of a SplitMix64 generator, whose state
/// starts as the hash of `seed` so that nearby seeds are unrelated.
#[inline(always)]
pub fn random_bits(seed: u64, position: i32) -> u32 {
    const STEP: u64 = 0x9e37_79b9_7f4a_7c15;
    let mix = |z: u64| {
        let z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ (z >> 31)
    };
    (mix(mix(seed).wrapping_add(STEP.wrapping_mul(position as u32 as u64 + 1))) >> 32) as u32
}

#[inline(always)]
fn setting<T: Word>(vector: Global<T>, row: u32, default: T) -> T {
    if vector.is_null() { default } else { vector.offset(row).load() }
}

/// What turns a difference of logits into a power of two. It is kept finite and above zero.
#[inline(always)]
#[allow(clippy::manual_clamp, reason = "`clamp` keeps NaN, and can panic")]
fn sharpness(temperature: f32) -> f32 {
    (LOG2_E * recip(temperature)).max(1e-30).min(1e30)
}

/// A number that orders as the logit does.
#[inline(always)]
fn key_of(logit: f32) -> u32 {
    // Adding zero makes -0 equal to +0.
    let bits = (logit + 0.0).to_bits();
    bits ^ ((bits as i32 >> 31) as u32 | 1 << 31)
}

#[inline(always)]
fn logit_of(key: u32) -> f32 {
    f32::from_bits(key ^ ((!key as i32 >> 31) as u32 | 1 << 31))
}

/// The eight logits from token `first`, a multiple of eight. Those past the end are minus infinity.
#[inline(always)]
fn load_logits<Wide: Chunk, Narrow: Chunk>(params: &Params, row: u32, first: u32) -> [f32; 8] {
    let row = params.logits.offset(row as u64 * params.row_stride);
    let mut logits = [f32::NEG_INFINITY; 8];
    if first < params.aligned {
        let chunk = Wide::load(row, first / 8);
        for i in 0..8 {
            logits[i] = chunk.get(i);
        }
    } else {
        for i in 0..8 {
            if first + (i as u32) < params.vocabulary {
                logits[i] = Narrow::load(row, first + i as u32).get(0);
            }
        }
    }
    logits
}
