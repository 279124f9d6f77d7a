//! Writing a piece's result: to the output, or to a slot if its tile is split.

use core::f32::consts::LOG2_E;

use wustite_simt::math::{exp2, fma, log2, recip, sigmoid};
use wustite_simt::{Global, Half, warp};

use super::extras::Options;
use super::params::Params;
use super::shape::Shape;
use super::softmax::{Softmax, finite};
use super::work::{HIGHEST_IN_SLOT, Piece};
use crate::common::chunk::{Chunk, Eight};

/// A row's weights sum to `total`, relative to the base-2 logit `reference`.
#[derive(Clone, Copy)]
pub struct Weight {
    pub reference: f32,
    pub total: f32,
}

impl Weight {
    /// Of a row that has seen no key.
    pub const NONE: Self = Self { reference: f32::NEG_INFINITY, total: 0.0 };

    #[inline(always)]
    fn lse(self) -> f32 {
        self.reference + log2(self.total)
    }

    #[inline(always)]
    fn normaliser(self) -> f32 {
        if self.total == 0.0 { 0.0 } else { recip(self.total) }
    }
}

/// Where a row's sums go, and the factor that normalises them.
#[derive(Clone, Copy)]
pub struct Destination {
    pub row: Global<[u32; 4]>,
    pub factor: f32,
    /// Of a word. The output takes any, so code that can only write there has no check.
    highest: u32,
    /// Of the output's row, or null.
    gate: Global<[u32; 4]>,
}

impl Destination {
    /// The output, or this piece's slot if its tile is split. The lane that `leads` writes the log-sum-exp.
    #[inline(always)]
    pub fn of<S: Shape>(
        params: &Params,
        piece: &Piece,
        row: u32,
        weight: Weight,
        first_chunk: u32,
        leads: bool,
    ) -> Self {
        if piece.split == 0 {
            return Self::output::<S>(params, piece, row, weight, leads);
        }
        let (lse, row) = params.partial::<S>(piece.slot + piece.part(), row, first_chunk);
        if leads {
            lse.store_relaxed(weight.lse().to_bits().min(HIGHEST_IN_SLOT));
        }
        Self { row, factor: weight.normaliser(), highest: HIGHEST_IN_SLOT, gate: Global::NULL }
    }

    #[inline(always)]
    pub fn output<S: Shape>(params: &Params, piece: &Piece, row: u32, mut weight: Weight, leads: bool) -> Self {
        let (token, head) = params.unpack_row(piece, row);
        let token = piece.first_token + token;
        let mut kept = 1.0;
        if !params.sinks.is_null() {
            let sink = params.sinks.offset(head).load() * LOG2_E;
            let reference = weight.reference.max(sink);
            kept = exp2(weight.reference - finite(reference));
            weight = Weight { reference, total: fma(weight.total, kept, exp2(sink - finite(reference))) };
        }
        if leads && !params.lse.base.is_null() {
            params.lse.at(token, head).store(weight.lse() * params.lse_scale);
        }
        let gate = if S::GATES && !params.gate.base.is_null() { params.gate.at(token, head) } else { Global::NULL };
        Self { row: params.out.at(token, head), factor: kept * weight.normaliser(), highest: u32::MAX, gate }
    }

    /// The same, from a later chunk on.
    #[inline(always)]
    fn skip(self, chunks: u32) -> Self {
        let gate = if self.gate.is_null() { self.gate } else { self.gate.offset(chunks) };
        Self { row: self.row.offset(chunks), gate, ..self }
    }

    /// Normalises and rounds two sums.
    #[inline(always)]
    fn pack<H: Half>(&self, low: f32, high: f32) -> u32 {
        H::pack(low * self.factor, high * self.factor).min(self.highest)
    }

    /// Writes columns `8 * chunk` to `8 * chunk + 7`.
    #[inline(always)]
    pub fn store<H: Half>(&self, chunk: u32, sums: [f32; 8]) {
        let pair = |at: usize| self.pack::<H>(sums[at], sums[at + 1]);
        self.put::<H>(chunk, [pair(0), pair(2), pair(4), pair(6)]);
    }

    /// Any gate takes the rounded values, so that it gives the same bits however a tile was finished.
    #[inline(always)]
    fn put<H: Half>(&self, chunk: u32, mut pairs: [u32; 4]) {
        if !self.gate.is_null() {
            let (gates, values) = (Eight::<H>::load(self.gate.cast(), chunk), Eight::<H>::from_bits(pairs));
            pairs = Eight::<H>::from_fn(|i| sigmoid(gates.get(i)) * values.get(i)).bits();
        }
        self.row.offset(chunk).store_relaxed(pairs);
    }
}

/// Writes a warp's accumulators: 16 rows from `first_row` on, and a chunk for each tile from `first_chunk` on.
#[inline(always)]
pub fn store_tiles<S: Shape>(
    params: &Params,
    extras: &S::Extras,
    piece: &Piece,
    softmax: &Softmax<S>,
    sums: &[[f32; 4]],
    first_row: u32,
    first_chunk: u32,
) {
    let (lane, totals) = (warp::lane(), softmax.totals());
    for half in 0..2 {
        if half == 1 && first_row + 8 >= piece.rows {
            break;
        }
        let row = first_row + 8 * half as u32 + lane / 4;
        let live = row < piece.rows;
        let weight = Weight { reference: softmax.reference[half], total: totals[half] };
        let to =
            Destination::of::<S>(params, piece, row.min(piece.rows - 1), weight, first_chunk, live && lane % 4 == 0);
        let first = to.skip(first_chunk + lane % 4);
        for four in 0..sums.len() / 4 {
            let pair = |at: usize| {
                let tile = sums[4 * four + at];
                to.pack::<S::Query>(tile[2 * half], tile[2 * half + 1])
            };
            let chunk = transpose_quad([pair(0), pair(1), pair(2), pair(3)]);
            if S::Extras::GENERAL && !extras.stores_chunk(piece, first_chunk + lane % 4 + 4 * four as u32) {
                continue;
            }
            if live {
                first.put::<S::Query>(4 * four as u32, chunk);
            }
        }
    }
}

/// Transposes 4 x 4 words among four lanes, so that each can store 16 adjacent bytes.
#[inline(always)]
fn transpose_quad([a, b, c, d]: [u32; 4]) -> [u32; 4] {
    let trade = |low: u32, high: u32, mask: u32| {
        let upper = warp::lane() & mask != 0;
        let received = warp::shuffle_xor(if upper { low } else { high }, mask);
        if upper { (received, high) } else { (low, received) }
    };
    let ((a, b), (c, d)) = (trade(a, b, 1), trade(c, d, 1));
    let ((a, c), (b, d)) = (trade(a, c, 2), trade(b, d, 2));
    [a, b, c, d]
}
