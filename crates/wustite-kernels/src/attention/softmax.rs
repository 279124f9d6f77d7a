//! The online softmax, on scores in the tensor cores' accumulator layout: each thread has parts of two rows.

use wustite_simt::math::{exp2, fma, tanh};
use wustite_simt::{Half, warp};

use super::params::Params;
use super::work::Piece;

/// How far, in base-2 logits, a row's maximum may pass its reference before the sums are rescaled. After the first
/// few blocks that almost never happens, and weights of up to 4 lose nothing in either 16-bit type.
const SLACK: f32 = 2.0;

/// A reference to subtract: 0 in place of -inf, so that a row with no keys yields zeros and not NaN.
#[inline(always)]
pub fn finite(reference: f32) -> f32 {
    if reference == f32::NEG_INFINITY { 0.0 } else { reference }
}

pub struct Softmax {
    /// The base-2 logit that each row's weights are relative to.
    pub reference: [f32; 2],
    /// This thread's share of each row's total weight.
    sum: [f32; 2],
    /// The keys that each row sees.
    visible: [(u32, u32); 2],
    /// The keys that all the warp's rows see.
    pub unmasked: (u32, u32),
}

impl Softmax {
    /// For the warp that has 16 of a piece's rows, from `first_row` on.
    #[inline(always)]
    pub fn new(params: &Params, piece: &Piece, first_row: u32) -> Self {
        let visible = |row: u32| {
            let (token, _) = params.unpack_row(piece, (first_row + row).min(piece.rows - 1));
            params.mask.visible(piece.first_position + token as i32, piece.end)
        };
        let row = warp::lane() / 4;
        Self {
            reference: [f32::NEG_INFINITY; 2],
            sum: [0.0; 2],
            visible: [visible(row), visible(row + 8)],
            unmasked: (visible(15).0, visible(0).1),
        }
    }

    /// Turns the products for the keys from `first_key` on into weights. Returns each row's factor for what has
    /// been accumulated so far.
    #[inline(always)]
    pub fn absorb(&mut self, params: &Params, scores: &mut [[f32; 4]], first_key: u32) -> [f32; 2] {
        if params.cap_scale != 0.0 {
            scores.as_flattened_mut().iter_mut().for_each(|score| *score = tanh(*score * params.cap_scale));
        }
        if first_key < self.unmasked.0 || first_key + 8 * scores.len() as u32 > self.unmasked.1 {
            self.mask(scores, first_key + warp::lane() % 4 * 2);
        }
        let mut factors = [0.0; 2];
        for row in 0..2 {
            let mut top = [f32::NEG_INFINITY; 2];
            for tile in scores.iter() {
                top = [top[0].max(tile[2 * row]), top[1].max(tile[2 * row + 1])];
            }
            let top = warp::reduce::<4>(top[0].max(top[1]), f32::max) * params.scale;
            let old = self.reference[row];
            self.reference[row] = if top > old + SLACK { top } else { old };
            factors[row] = exp2(old - finite(self.reference[row]));
        }
        for row in 0..2 {
            let shift = -finite(self.reference[row]);
            self.sum[row] *= factors[row];
            for tile in scores.iter_mut() {
                for score in &mut tile[2 * row..2 * row + 2] {
                    *score = exp2(fma(*score, params.scale, shift));
                    self.sum[row] += *score;
                }
            }
        }
        factors
    }

    /// `first_key` is this thread's own first.
    #[inline(always)]
    fn mask(&self, scores: &mut [[f32; 4]], first_key: u32) {
        let bounds = self.visible.map(|(from, to)| (from as i32 - first_key as i32, to as i32 - first_key as i32));
        for (index, tile) in scores.iter_mut().enumerate() {
            for (element, score) in tile.iter_mut().enumerate() {
                let (key, (from, to)) = ((8 * index + element % 2) as i32, bounds[element / 2]);
                *score = if (from <= key) & (key < to) { *score } else { f32::NEG_INFINITY };
            }
        }
    }

    /// Each row's total weight.
    #[inline(always)]
    pub fn totals(&self) -> [f32; 2] {
        [warp::reduce::<4>(self.sum[0], |a, b| a + b), warp::reduce::<4>(self.sum[1], |a, b| a + b)]
    }
}

/// Applies the factors from [`Softmax::absorb`].
#[inline(always)]
pub fn rescale(sums: &mut [[f32; 4]], factors: [f32; 2]) {
    if warp::any((factors[0] != 1.0) | (factors[1] != 1.0)) {
        for tile in sums {
            *tile = [tile[0] * factors[0], tile[1] * factors[0], tile[2] * factors[1], tile[3] * factors[1]];
        }
    }
}

/// The weights of 16 keys as the left operand of a product.
#[inline(always)]
pub fn pack_weights<H: Half>(weights: &[[f32; 4]], step: usize) -> [u32; 4] {
    let (low, high) = (weights[2 * step], weights[2 * step + 1]);
    [H::pack(low[0], low[1]), H::pack(low[2], low[3]), H::pack(high[0], high[1]), H::pack(high[2], high[3])]
}
