//! Timing one row of the workloads.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use wustite::Scope;

use super::Lab;

const COLD_BYTES: usize = 200_000_000;
const SAMPLES: usize = 9;
const EAGER_CALLS: usize = 100;

type Body = dyn Fn(&mut Lab) -> Result<Measurement>;

/// One row of a suite. Its suite and name are those of the peers' row.
pub struct Bench {
    pub suite: String,
    pub name: String,
    pub body: Box<Body>,
}

impl Bench {
    pub fn new(
        suite: impl Into<String>,
        name: impl Into<String>,
        body: impl Fn(&mut Lab) -> Result<Measurement> + 'static,
    ) -> Self {
        Self { suite: suite.into(), name: name.into(), body: Box::new(body) }
    }
}

/// Times are in microseconds for one call.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Measurement {
    /// The least that a call must move.
    pub bytes: usize,
    pub flops: usize,
    /// The printed plan.
    pub plan: String,
    /// Device time inside a graph.
    pub samples: Vec<f64>,
    /// Device time of calls issued one by one, which at small shapes is the host's time to issue them.
    pub eager_us: f64,
    /// Device time of the work done once for each step, which `samples` leave out.
    pub plan_us: Option<f64>,
}

impl Measurement {
    /// The median sample.
    pub fn us(&self) -> f64 {
        median(&self.samples)
    }

    /// Says what was timed.
    pub fn of(self, plan: impl ToString, bytes: usize, flops: usize) -> Self {
        Self { plan: plan.to_string(), bytes, flops, ..self }
    }
}

/// NaN if there are no samples.
pub fn median(samples: &[f64]) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted.get(sorted.len() / 2).map_or(f64::NAN, |upper| (upper + sorted[(sorted.len() - 1) / 2]) / 2.0)
}

/// How many copies of `bytes` of data to rotate over, so that they do not stay in the cache.
pub fn copies_for(bytes: usize) -> usize {
    (COLD_BYTES / bytes.max(1) + 1).clamp(2, 64)
}

impl Lab {
    /// Times `call`, which is given the number of the copy to use, inside a graph that rotates over `copies`.
    pub fn time(
        &mut self,
        copies: usize,
        mut call: impl FnMut(&mut Scope<'_>, usize) -> wustite::Result<()>,
    ) -> Result<Measurement> {
        let mut repeat = |s: &mut Scope<'_>, calls: usize| (0..calls).try_for_each(|i| call(s, i % copies));
        let each = |time: std::time::Duration, calls: usize| (time.as_secs_f64() * 1e9 / calls as f64).round() / 1e3;
        let calls = copies.max(8);
        self.stream.scope(|s| repeat(s, 1))?;
        let graph = self.stream.capture(|s| repeat(s, calls))?;
        self.stream.scope(|s| s.replay(&graph))?;
        let samples = (0..SAMPLES).map(|_| Ok(each(self.stream.time(|s| s.replay(&graph))?, calls)));
        let samples = samples.collect::<Result<Vec<_>>>()?;
        // Long calls hide the host's time anyway, and a hundred of them would only heat the card.
        let eager_calls = if median(&samples) > 200.0 { calls } else { EAGER_CALLS };
        let eager_us = each(self.stream.time(|s| repeat(s, eager_calls))?, eager_calls);
        Ok(Measurement { samples, eager_us, ..Measurement::default() })
    }
}
