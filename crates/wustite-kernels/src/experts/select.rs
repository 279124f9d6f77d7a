//! How one warp finds a token's choices. Lane `l` has the logits of experts `l`, `l + 32` and so on.
//!
//! Everything is read from L2: a kernel that routes before its dependency wait cannot trust its L1.

use core::array::from_fn;
use core::f32::consts::LOG2_E;

use wustite_simt::math::{div, exp2, recip, sigmoid};
use wustite_simt::{Bf16, F16, Global, Half, keep_rolled, warp};

use super::choices::{Choices, LEAST_SUM, LogitFormat, MAX_EXPERTS, Scores, key_of, mask};
use crate::common::status::{Code, Status};

/// A slot that takes no expert.
pub const SKIPPED: i32 = -1;

/// A lane's slot of a token.
#[derive(Clone, Copy)]
pub struct Chosen {
    /// Among the stored experts, or [`SKIPPED`].
    pub expert: i32,
    /// Among all the routed experts.
    id: u32,
    /// The largest logit, and the inverse of the softmax's sum, where the scores need them.
    softmax: [f32; 2],
}

#[inline(always)]
fn exp(x: f32) -> f32 {
    exp2(x * LOG2_E)
}

#[inline(always)]
fn value_of(key: u32) -> f32 {
    f32::from_bits(key ^ ((!key as i32 >> 31) as u32 | 1 << 31))
}

/// The warp's greatest key and the lowest index that has it. That one becomes 0.
#[inline(always)]
fn take_best<const N: usize>(keys: &mut [u32; N]) -> (u32, u32) {
    let index = |i: usize| 32 * i as u32 + warp::lane();
    let best = warp::max_u32(keys.iter().fold(0, |best, &key| best.max(key)));
    let first = !warp::max_u32((0..N).rev().fold(0, |first, i| if keys[i] == best { !index(i) } else { first }));
    *keys = from_fn(|i| if index(i) == first { 0 } else { keys[i] });
    (best, first)
}

/// The largest of the warp's values, and the inverse of the sum that their softmax divides by.
#[inline(always)]
fn softmax_of<const N: usize>(values: [f32; N]) -> [f32; 2] {
    let largest = value_of(warp::max_u32(key_of(values.into_iter().fold(f32::NEG_INFINITY, f32::max))));
    let own = values.into_iter().fold(0.0, |sum, value| sum + exp(value - largest));
    [largest, recip(warp::reduce::<32>(own, |a, b| a + b))]
}

impl Choices {
    /// For a kernel whose predecessor writes none of it, and lets it start only after its own wait.
    #[inline(always)]
    pub fn assume_constant(&self) {
        self.logits.assume_constant();
        [self.correction, self.expert_scales, self.weights].into_iter().for_each(|array| array.assume_constant());
        [self.ids, self.map, self.live_tokens].into_iter().for_each(|array| array.assume_constant());
    }

    /// Lane `s` gets the token's slot `s`. Only the first `ranks` of the routed ones are found.
    #[inline(always)]
    pub fn choose(&self, token: u32, ranks: u32) -> Chosen {
        let (lane, live) = (warp::lane(), self.live());
        let (id, softmax) = if !self.ids.is_null() {
            let id = self.ids.offset(token * self.top_k + lane.min(self.top_k - 1)).load_from_l2();
            (id as u32, [0.0; 2])
        } else if self.experts <= MAX_EXPERTS / 2 {
            self.rank::<{ MAX_EXPERTS as usize / 64 }>(token, ranks)
        } else {
            self.rank::<{ MAX_EXPERTS as usize / 32 }>(token, ranks)
        };
        let is_routed = lane < ranks && id < self.experts;
        let local = if is_routed && !self.map.is_null() { self.map.offset(id).load_from_l2() as u32 } else { id };
        let shared = lane.wrapping_sub(self.top_k);
        let expert = match token < live {
            true if is_routed && local < self.local_experts => local as i32,
            true if shared < self.shared_experts => (self.local_experts + shared) as i32,
            _ => SKIPPED,
        };
        Chosen { expert, id: if is_routed { id } else { 0 }, softmax }
    }

    /// The weight of this lane's slot, given all of the token's.
    #[inline(always)]
    pub fn weigh(&self, token: u32, Chosen { id, softmax, .. }: Chosen) -> f32 {
        let (lane, is_routed) = (warp::lane(), warp::lane() < self.top_k);
        let is_weighed = is_routed || self.shared_gate != 0;
        if !self.ids.is_null() {
            let place = token * (self.top_k + self.shared_gate) + lane.min(self.top_k);
            return if is_weighed { self.weights.offset(place).load_from_l2() } else { 1.0 };
        }
        let factor = if self.expert_scales.is_null() { 1.0 } else { self.expert_scales.offset(id).load_from_l2() };
        let [logit] = self.logits_at(token, [if is_routed { id } else { self.experts - 1 + self.shared_gate }]);
        let weight = match (self.scores, self.renormalize != 0) {
            (Scores::Softmax | Scores::Sigmoid, false) => self.score(logit, softmax),
            (Scores::Sigmoid, true) => {
                let score = if is_routed { sigmoid(logit) } else { 0.0 };
                score * recip(warp::reduce::<32>(score, |a, b| a + b) + LEAST_SUM)
            }
            (Scores::SoftmaxOfChosen, _) | (Scores::Softmax, true) => {
                let [largest, inverse] = softmax_of([if is_routed { logit } else { f32::NEG_INFINITY }]);
                exp(logit - largest) * inverse
            }
        };
        match (is_routed, is_weighed) {
            (true, _) => weight * self.scale * factor,
            (false, true) => sigmoid(logit),
            (false, false) => 1.0,
        }
    }

    /// Reports what is wrong among the entries `first`, `first + stride` and so on, and says whether anything is.
    #[inline(always)]
    pub fn report_faults(&self, status: Status, first: u32, stride: u32) -> bool {
        let live = self.live();
        if live > self.tokens {
            status.report(Code::TokenCount, self.tokens, live as i32);
            return true;
        }
        let report = |code, array: Global<i32>, [rows, width]: [u32; 2], limit: u32| {
            let (mut index, mut is_faulty) = (first, false);
            while !array.is_null() && index < rows * width {
                keep_rolled();
                let value = array.offset(index).load_from_l2();
                if value != SKIPPED && value as u32 >= limit {
                    status.report(code, div(index, width), value);
                    is_faulty = true;
                }
                index += stride;
            }
            is_faulty
        };
        report(Code::ExpertId, self.ids, [live, self.top_k], self.experts)
            | report(Code::ExpertMap, self.map, [self.experts, 1], self.local_experts)
    }

    #[inline(always)]
    fn live(&self) -> u32 {
        if self.live_tokens.is_null() { self.tokens } else { self.live_tokens.load_from_l2() as u32 }
    }

    #[inline(always)]
    fn logits_at<const N: usize>(&self, token: u32, columns: [u32; N]) -> [f32; N] {
        let row = self.logits.offset(token as u64 * self.logit_stride);
        if self.format == LogitFormat::F32 {
            return from_fn(|i| row.cast::<f32>().offset(columns[i]).load_from_l2());
        }
        let bits: [u32; N] = from_fn(|i| row.cast::<u16>().offset(columns[i]).load_from_l2() as u32);
        from_fn(|i| if self.format == LogitFormat::Bf16 { Bf16::unpack(bits[i])[0] } else { F16::unpack(bits[i])[0] })
    }

    #[inline(always)]
    fn score(&self, logit: f32, [largest, inverse]: [f32; 2]) -> f32 {
        match self.scores {
            Scores::Softmax => exp(logit - largest) * inverse,
            Scores::SoftmaxOfChosen => logit,
            Scores::Sigmoid => sigmoid(logit),
        }
    }

    /// Lane `r` gets the id of rank `r`, for up to `32 * N` experts.
    #[inline(always)]
    fn rank<const N: usize>(&self, token: u32, ranks: u32) -> (u32, [f32; 2]) {
        let exists = |i: usize| 32 * i as u32 + warp::lane() < self.experts;
        let column = |i: usize| (32 * i as u32 + warp::lane()).min(self.experts - 1);
        let (mut merits, mut softmax) = (self.logits_at::<N>(token, from_fn(column)), [0.0; 2]);
        let is_corrected = !self.correction.is_null();
        if self.scores == Scores::Softmax && (self.renormalize == 0 || is_corrected) {
            softmax = softmax_of::<N>(from_fn(|i| if exists(i) { merits[i] } else { f32::NEG_INFINITY }));
        }
        // With no bias, logits have the order of their scores, and keep it where those round to one value.
        if is_corrected {
            let biases: [f32; N] = from_fn(|i| self.correction.offset(column(i)).load_from_l2());
            merits = from_fn(|i| self.score(merits[i], softmax) + biases[i]);
        }
        let mut keys: [u32; N] = from_fn(|i| key_of(merits[i]) & mask(exists(i)));
        if self.kept_groups < self.groups {
            self.keep_groups(&mut keys, is_corrected && self.group_size > 1);
        }
        let mut own = 0;
        for rank in 0..ranks {
            keep_rolled();
            let (_, id) = take_best(&mut keys);
            own = if warp::lane() == rank { id } else { own };
        }
        (own, softmax)
    }

    /// Clears the keys outside the best groups, which count as their best one or two.
    #[inline(always)]
    fn keep_groups<const N: usize>(&self, keys: &mut [u32; N], counts_two: bool) {
        let is_in = |i: usize, group: u32| {
            (32 * i as u32 + warp::lane()).wrapping_sub(group * self.group_size) < self.group_size
        };
        let mut own = [0];
        for group in 0..self.groups {
            keep_rolled();
            let mut members: [u32; N] = from_fn(|i| if is_in(i, group) { keys[i] } else { 0 });
            let best = take_best(&mut members).0;
            let key = if counts_two { key_of(value_of(best) + value_of(take_best(&mut members).0)) } else { best };
            own[0] = if warp::lane() == group { key } else { own[0] };
        }
        let mut kept = [0; N];
        for _ in 0..self.kept_groups {
            keep_rolled();
            let (_, group) = take_best(&mut own);
            kept = from_fn(|i| if is_in(i, group) { keys[i] } else { kept[i] });
        }
        *keys = kept;
    }
}
