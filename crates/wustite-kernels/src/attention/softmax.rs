//! The online softmax, on scores in the tensor cores' accumulator layout: each thread has parts of two rows.

use wustite_simt::math::{exp2, fma, tanh};
use wustite_simt::warp;
#[cfg(any(not(target_arch = "nvptx64"), feature = "hopper"))]
use wustite_simt::{Accumulator, Columns, Fragment, Half, HalfFormat};

use super::masking::Masking;
use super::output::Weight;
use super::params::Params;
use super::shape::Shape;
use super::work::Piece;

/// How far, in base-2 logits, a row's maximum may pass its reference before the sums are rescaled. After the first
/// few blocks that almost never happens, and weights of up to 4 lose nothing in either 16-bit type.
const SLACK: f32 = 2.0;

/// What `try_weigh` allows in F16, and in batch-invariant mode.
const LARGEST_WEIGHT: f32 = 4096.0;

/// BF16 has the range of F32, so even sharp scores seldom pass this. The sums still have room for values up to 1e20.
#[cfg(any(not(target_arch = "nvptx64"), feature = "hopper"))]
const LARGEST_BF16_WEIGHT: f32 = (1u64 << 40) as f32;

/// In batch-invariant mode, a reference stays wherever `try_weigh` could have left it. That asks the whole warp, so
/// otherwise one row's large weight would move the references of the others.
const INVARIANT_SLACK: f32 = (LARGEST_WEIGHT as u32).ilog2() as f32 + 1.0;

/// A reference to subtract: 0 in place of -inf, so that a row with no keys yields zeros and not NaN.
#[inline(always)]
pub fn finite(reference: f32) -> f32 {
    if reference == f32::NEG_INFINITY { 0.0 } else { reference }
}

pub struct Softmax<S: Shape> {
    /// The base-2 logit that each row's weights are relative to.
    pub reference: [f32; 2],
    /// This thread's share of each row's total weight.
    sum: [f32; 2],
    masking: S::Masking,
}

impl<S: Shape> Softmax<S> {
    /// For the warp that has 16 of a piece's rows, from `first_row` on.
    #[inline(always)]
    pub fn new(params: &Params, piece: &Piece, first_row: u32) -> Self {
        Self { reference: [f32::NEG_INFINITY; 2], sum: [0.0; 2], masking: Masking::new(params, piece, first_row) }
    }

    /// Caps and masks the products for the keys from `first_key` on.
    #[inline(always)]
    pub fn prepare(&self, params: &Params, scores: &mut [[f32; 4]], first_key: u32) {
        if params.cap_scale != 0.0 {
            scores.as_flattened_mut().iter_mut().for_each(|score| *score = tanh(*score * params.cap_scale));
        }
        self.masking.apply(scores, first_key);
    }

    /// Packs the weights of prepared scores against the old references, without looking for the maximum. That
    /// nearly always serves after the first block. If a weight comes out too large it returns false, having changed
    /// nothing but `weights`.
    #[cfg(any(not(target_arch = "nvptx64"), feature = "hopper"))]
    #[inline(always)]
    pub fn try_weigh<K: Columns>(
        &mut self,
        params: &Params,
        scores: &Accumulator<K>,
        weights: &mut Fragment<S::Query, K>,
    ) -> bool {
        let mut sums = [0.0; 2];
        for (index, tile) in scores.iter().enumerate() {
            for row in 0..2 {
                let weigh = |score| exp2(fma(score, params.scale, -self.reference[row]));
                let (low, high) = (weigh(tile[2 * row]), weigh(tile[2 * row + 1]));
                sums[row] += low + high;
                weights[index / 2][index % 2 * 2 + row] = S::Query::pack(low, high);
            }
        }
        // A row that has had no keys yet gives NaN or infinity, which fail this too.
        let is_roomy = const { matches!(S::Query::HALF, HalfFormat::Bf16) && !S::INVARIANT };
        let small = sums[0] + sums[1] <= if is_roomy { LARGEST_BF16_WEIGHT } else { LARGEST_WEIGHT };
        let fits = !warp::any(!small);
        if fits {
            self.sum = [self.sum[0] + sums[0], self.sum[1] + sums[1]];
        }
        fits
    }

    /// Turns prepared scores into weights. Returns each row's factor for what has been accumulated so far.
    #[inline(always)]
    pub fn weigh(&mut self, params: &Params, scores: &mut [[f32; 4]]) -> [f32; 2] {
        let (mut factors, slack) = ([0.0; 2], const { if S::INVARIANT { INVARIANT_SLACK } else { SLACK } });
        for row in 0..2 {
            let mut top = [f32::NEG_INFINITY; 2];
            for tile in scores.iter() {
                top = [top[0].max(tile[2 * row]), top[1].max(tile[2 * row + 1])];
            }
            let top = warp::reduce::<4>(top[0].max(top[1]), f32::max) * params.scale;
            let old = self.reference[row];
            self.reference[row] = if top > old + slack { top } else { old };
            factors[row] = if old == f32::NEG_INFINITY { 1.0 } else { exp2(old - self.reference[row]) };
        }
        for row in 0..2 {
            let shift = -finite(self.reference[row]);
            self.sum[row] *= factors[row];
            if S::INVARIANT {
                // In the order of `try_weigh`.
                let mut sum = 0.0;
                for tile in scores.iter_mut() {
                    let weigh = |score| exp2(fma(score, params.scale, shift));
                    (tile[2 * row], tile[2 * row + 1]) = (weigh(tile[2 * row]), weigh(tile[2 * row + 1]));
                    sum += tile[2 * row] + tile[2 * row + 1];
                }
                self.sum[row] += sum;
                continue;
            }
            for tile in scores.iter_mut() {
                for score in &mut tile[2 * row..2 * row + 2] {
                    *score = exp2(fma(*score, params.scale, shift));
                    self.sum[row] += *score;
                }
            }
        }
        factors
    }

    /// The references and the sums as bits, for another warp to [`restore`](Self::restore).
    #[cfg(any(not(target_arch = "nvptx64"), feature = "hopper"))]
    #[inline(always)]
    pub fn save(&self) -> [u32; 4] {
        [self.reference[0], self.reference[1], self.sum[0], self.sum[1]].map(f32::to_bits)
    }

    #[cfg(any(not(target_arch = "nvptx64"), feature = "hopper"))]
    #[inline(always)]
    pub fn restore(&mut self, saved: [u32; 4]) {
        [self.reference[0], self.reference[1], self.sum[0], self.sum[1]] = saved.map(f32::from_bits);
    }

    /// Each row's total weight.
    #[inline(always)]
    pub fn totals(&self) -> [f32; 2] {
        [warp::reduce::<4>(self.sum[0], |a, b| a + b), warp::reduce::<4>(self.sum[1], |a, b| a + b)]
    }

    #[inline(always)]
    pub fn weights(&self) -> [Weight; 2] {
        let totals = self.totals();
        [0, 1].map(|row| Weight { reference: self.reference[row], total: totals[row] })
    }

    /// Starts a new segment, and returns the weights of the old one.
    #[inline(always)]
    pub fn restart(&mut self) -> [Weight; 2] {
        let weights = self.weights();
        self.set_weights([Weight::NONE; 2]);
        weights
    }

    /// One thread's share becomes the whole total, so [`weights`](Self::weights) gives back the same bits.
    #[inline(always)]
    pub fn set_weights(&mut self, weights: [Weight; 2]) {
        self.reference = weights.map(|weight| weight.reference);
        self.sum = weights.map(|weight| if warp::lane().is_multiple_of(4) { weight.total } else { 0.0 });
    }
}

/// Applies the factors from [`Softmax::weigh`].
#[inline(always)]
pub fn rescale(sums: &mut [[f32; 4]], factors: [f32; 2]) {
    if warp::any((factors[0] != 1.0) | (factors[1] != 1.0)) {
        for tile in sums {
            *tile = [tile[0] * factors[0], tile[1] * factors[0], tile[2] * factors[1], tile[3] * factors[1]];
        }
    }
}
