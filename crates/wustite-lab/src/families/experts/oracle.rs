//! Routing and one expert, in F64.

use wustite::Activation;
use wustite::experts::{Routing, Scores};

use crate::families::activation;
use crate::harness::accuracy::dot;

/// A [`Routing`] whose options the oracle can read.
#[derive(Clone, Copy, Debug)]
pub struct Rule {
    pub experts: usize,
    pub top_k: usize,
    pub scores: Scores,
    pub renormalize: bool,
    pub scale: f32,
    /// All of them, and those that are kept.
    pub groups: [usize; 2],
}

pub fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

/// The `count` greatest, in order, each the first of its value. A value of `None` cannot be taken.
fn greatest(mut values: Vec<Option<f64>>, count: usize) -> Vec<usize> {
    let take = |_| {
        let best = (0..values.len()).fold(0, |best, index| if values[index] > values[best] { index } else { best });
        values[best] = None;
        best
    };
    (0..count).map(take).collect()
}

impl Rule {
    /// Qwen's.
    pub fn new(experts: usize, top_k: usize) -> Self {
        Self { experts, top_k, scores: Scores::Softmax, renormalize: true, scale: 1.0, groups: [1, 1] }
    }

    pub fn routing(&self) -> Routing {
        let routing = Routing::new(self.experts, self.top_k).scores(self.scores).renormalize(self.renormalize);
        routing.scale(self.scale).groups(self.groups[0], self.groups[1])
    }

    /// One token's experts and their weights.
    pub fn choose(&self, logits: &[f32], correction: Option<&[f32]>) -> Vec<(usize, f64)> {
        let logits: Vec<_> = logits[..self.experts].iter().copied().map(f64::from).collect();
        let total: f64 = logits.iter().map(|logit| logit.exp()).sum();
        let score = |id: usize| match self.scores {
            Scores::Softmax => logits[id].exp() / total,
            Scores::Sigmoid => sigmoid(logits[id]),
            _ => logits[id],
        };
        let merit = |id: usize| score(id) + correction.map_or(0.0, |bias| bias[id].into());
        let size = self.experts / self.groups[0];
        let group_merit = |group: usize| {
            let mut merits: Vec<_> = (group * size..(group + 1) * size).map(merit).collect();
            merits.sort_by(|a, b| b.total_cmp(a));
            Some(merits.iter().take(1 + usize::from(correction.is_some())).sum())
        };
        let kept = greatest((0..self.groups[0]).map(group_merit).collect(), self.groups[1]);
        let ids =
            greatest((0..self.experts).map(|id| kept.contains(&(id / size)).then(|| merit(id))).collect(), self.top_k);

        let of_chosen = self.scores == Scores::SoftmaxOfChosen;
        let weight = |id: usize| if of_chosen { logits[id].exp() } else { score(id) };
        let sum = if of_chosen || self.renormalize { ids.iter().map(|&id| weight(id)).sum() } else { 1.0 };
        ids.iter().map(|&id| (id, weight(id) / sum * f64::from(self.scale))).collect()
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Gating {
    Plain(Activation),
    /// gpt-oss's, with this limit.
    Clamped(f32),
}

pub const ALPHA: f32 = 1.702;

impl Gating {
    pub fn apply(self, gate: f64, up: f64) -> f64 {
        match self {
            Self::Plain(function) => activation::oracle(function, gate as f32, up as f32),
            Self::Clamped(limit) => {
                let (gate, up) = (gate.min(limit.into()), up.clamp((-limit).into(), limit.into()));
                (up + 1.0) * gate * sigmoid(f64::from(ALPHA) * gate)
            }
        }
    }
}

/// `x` times an expert's `rows` of all the experts' `w`, plus any bias.
pub fn project(x: &[f64], w: &[f32], bias: Option<&[f32]>, expert: usize, rows: usize) -> Vec<f64> {
    let sum = |row: usize| dot(x, &w[row * x.len()..]);
    (expert * rows..(expert + 1) * rows).map(|row| sum(row) + bias.map_or(0.0, |bias| bias[row].into())).collect()
}
