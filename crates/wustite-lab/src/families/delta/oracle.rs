//! The gated delta layer in F64, one token at a time, as its definition reads.

use rayon::prelude::*;

use crate::harness::accuracy::dot;

/// One layer's sizes and weights.
#[derive(Clone, Debug)]
pub struct Layer {
    pub key_heads: usize,
    pub value_heads: usize,
    pub dim: usize,
    pub conv: Vec<f32>,
    pub a_log: Vec<f32>,
    pub dt_bias: Vec<f32>,
    pub norm: Vec<f32>,
    pub scale: f64,
    pub normalize: bool,
}

/// What a request carries from one token to the next.
#[derive(Clone, Debug)]
pub struct Memory {
    /// `[value head, value channel, key channel]`.
    pub state: Vec<f64>,
    /// `[3, channel]`, the oldest first.
    pub history: Vec<f32>,
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

// No iterator, which a development build would not inline.
fn decay_and_add(row: &mut [f64], decay: f64, gain: f64, key: &[f64]) {
    let mut at = 0;
    while at < row.len() {
        row[at] = decay * row[at] + gain * key[at];
        at += 1;
    }
}

impl Layer {
    pub fn channels(&self) -> usize {
        (2 * self.key_heads + self.value_heads) * self.dim
    }

    pub fn blank(&self) -> Memory {
        Memory { state: vec![0.0; self.value_heads * self.dim * self.dim], history: vec![0.0; 3 * self.channels()] }
    }

    pub fn convolve(&self, memory: &mut Memory, qkv: &[f32]) -> Vec<f64> {
        memory.history.extend(qkv);
        let term = |channel: usize, tap: usize| {
            f64::from(memory.history[tap * qkv.len() + channel]) * f64::from(self.conv[4 * channel + tap])
        };
        let sums = (0..qkv.len()).map(|channel| (0..4).map(|tap| term(channel, tap)).sum::<f64>());
        let activated = sums.map(|x| x * sigmoid(x)).collect();
        memory.history.drain(..qkv.len());
        activated
    }

    /// `gates` gives a value head's log decay and beta.
    pub fn recur(&self, memory: &mut Memory, qkv: &[f64], gates: impl Fn(usize) -> (f64, f64) + Sync) -> Vec<f64> {
        let heads: Vec<_> = qkv.chunks(self.dim).collect();
        let unit = |head: &[f64]| -> Vec<f64> {
            let length = if self.normalize { (dot(head, head) + 1e-6).sqrt() } else { 1.0 };
            head.iter().map(|x| x / length).collect()
        };
        let mut out = vec![0.0; self.value_heads * self.dim];
        let each = memory.state.par_chunks_mut(self.dim * self.dim).zip(out.par_chunks_mut(self.dim));
        each.enumerate().with_min_len(2).for_each(|(head, (state, out))| {
            let key_head = head * self.key_heads / self.value_heads;
            let (q, k) = (unit(heads[key_head]), unit(heads[self.key_heads + key_head]));
            let (log_decay, beta) = gates(head);
            let decay = log_decay.exp();
            for ((row, v), out) in state.chunks_mut(self.dim).zip(heads[2 * self.key_heads + head]).zip(out) {
                let gain = beta * (v - decay * dot(row, &k));
                decay_and_add(row, decay, gain, &k);
                *out = self.scale * dot(row, &q);
            }
        });
        out
    }

    pub fn run(&self, memory: &mut Memory, [qkv, z, a, b]: [&[f32]; 4]) -> Vec<f64> {
        let qkv = self.convolve(memory, qkv);
        let mut out = self.recur(memory, &qkv, |head| {
            let softplus = (f64::from(a[head]) + f64::from(self.dt_bias[head])).exp().ln_1p();
            (-f64::from(self.a_log[head]).exp() * softplus, sigmoid(b[head].into()))
        });
        for (head, z) in out.chunks_mut(self.dim).zip(z.chunks(self.dim)) {
            let rms = (dot(head, head) / self.dim as f64 + 1e-6).sqrt();
            for ((x, &weight), &z) in head.iter_mut().zip(&self.norm).zip(z) {
                *x *= f64::from(weight) * f64::from(z) * sigmoid(z.into()) / rms;
            }
        }
        out
    }
}
