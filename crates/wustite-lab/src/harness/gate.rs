//! A named check of one claim.

use std::collections::BTreeSet;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, anyhow};
use serde::{Deserialize, Serialize};
use wustite::Device;

use super::{Check, Lab, Target};

/// A kind of claim. None implies another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    /// Validation, and the CPU path.
    Host,
    /// Kernels against an independent oracle, between sentinels.
    Device,
    /// Stream order, retention, reuse and failure.
    Lifecycle,
    /// Gates under Compute Sanitizer.
    Sanitizer,
    /// Capture and replay.
    Graph,
    /// Speed beside the peers.
    Performance,
    /// A real model in a real engine.
    Engine,
    /// Latency and throughput under load.
    Serving,
}

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// The least that a gate can run on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Needs {
    Nothing,
    Kernels,
    Gpu,
    LargeGpu,
}

type Body = dyn Fn(&mut Lab) -> Result<()> + Send + Sync;

/// A check named `family/subject`.
#[derive(Clone)]
pub struct Gate {
    pub name: String,
    level: Level,
    needs: Needs,
    needs_hopper: bool,
    needs_busy_workers: bool,
    /// Whether the two kernel sets differ for it, so that emulating both is worth the time.
    pub both_sets: bool,
    body: Arc<Body>,
}

/// How a gate went.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Outcome {
    pub name: String,
    pub level: Level,
    pub target: String,
    /// Absent if it passed.
    pub failure: Option<String>,
    pub seconds: f64,
    pub cases: Vec<String>,
    pub checks: Vec<Check>,
    /// Those that it launched.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub kernels: BTreeSet<String>,
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, level, target, seconds, failure, .. } = self;
        let verdict = if failure.is_some() { "FAILED" } else { "ok" };
        write!(f, "{verdict:7}{target:18}{level:10}{name:44}{seconds:6.2} s")?;
        failure.iter().try_for_each(|failure| write!(f, "\n       {failure}"))
    }
}

impl Gate {
    /// A gate for every target. At [`Level::Graph`], it skips the CPU and [`Lab::run`] goes through a graph.
    pub fn new(
        level: Level,
        name: impl Into<String>,
        body: impl Fn(&mut Lab) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        let needs = if level == Level::Graph { Needs::Kernels } else { Needs::Nothing };
        Self {
            name: name.into(),
            level,
            needs,
            needs_hopper: false,
            needs_busy_workers: false,
            both_sets: false,
            body: Arc::new(body),
        }
    }

    /// A gate at [`Level::Device`]. Its run on the CPU counts at [`Level::Host`].
    pub fn device(name: impl Into<String>, body: impl Fn(&mut Lab) -> Result<()> + Send + Sync + 'static) -> Self {
        Self::new(Level::Device, name, body)
    }

    /// The same gate at [`Level::Graph`], with `-graph` after its name.
    pub fn in_graph(&self) -> Self {
        Self { name: format!("{}-graph", self.name), level: Level::Graph, ..self.clone() }.kernels_only()
    }

    /// Not for the CPU device.
    pub fn kernels_only(self) -> Self {
        Self { needs: self.needs.max(Needs::Kernels), ..self }
    }

    /// Only for the Hopper kernels, real or emulated.
    pub fn hopper_only(self) -> Self {
        Self { needs_hopper: true, ..self }.kernels_only()
    }

    /// Only for a real GPU.
    pub fn gpu_only(self) -> Self {
        Self { needs: self.needs.max(Needs::Gpu), ..self }
    }

    /// Only for a real GPU, and too large for a sanitizer.
    pub fn large_only(self) -> Self {
        Self { needs: Needs::LargeGpu, ..self }
    }

    /// For the emulator's few multiprocessors, or a GPU's large cases: its small ones would leave a GPU mostly idle.
    pub fn with_busy_workers(self) -> Self {
        Self { needs_busy_workers: true, ..self }.kernels_only()
    }

    /// Has `cargo test` emulate the portable set too.
    pub fn both_sets(self) -> Self {
        Self { both_sets: true, ..self }
    }

    pub fn family(&self) -> &str {
        self.name.split('/').next().unwrap_or_default()
    }

    /// The level that a run on `target` counts at, if the gate runs there.
    pub fn level_on(&self, target: Target, large: bool) -> Option<Level> {
        let offered = match target {
            Target::Cpu => Needs::Nothing,
            _ if !target.is_gpu() => Needs::Kernels,
            _ if !large => Needs::Gpu,
            _ => Needs::LargeGpu,
        };
        let level = if target == Target::Cpu && self.level == Level::Device { Level::Host } else { self.level };
        let is_unfit = self.needs_hopper && target.is_portable() || self.needs_busy_workers && offered == Needs::Gpu;
        (self.needs <= offered && !is_unfit).then_some(level)
    }

    /// Runs it. A panic is a failure like any other.
    pub fn run(&self, target: Target, device: &Device, large: bool) -> Outcome {
        let started = Instant::now();
        let (mut cases, mut checks) = Default::default();
        device.take_launched();
        let result = Lab::new(target, device, &self.name, large).and_then(|mut lab| {
            lab.replays = self.level == Level::Graph;
            let result = catch_unwind(AssertUnwindSafe(|| (self.body)(&mut lab)));
            (cases, checks) = (lab.cases, lab.checks);
            result.unwrap_or_else(|_| Err(anyhow!("the gate panicked")))
        });
        Outcome {
            name: self.name.clone(),
            level: self.level_on(target, large).unwrap_or(self.level),
            target: target.to_string(),
            failure: result.err().map(|error| format!("{error:#}")),
            seconds: (started.elapsed().as_secs_f64() * 1e3).round() / 1e3,
            cases,
            checks,
            kernels: device.take_launched().into_iter().map(str::to_owned).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gate_of_hoppers_kernels_is_left_out_elsewhere() {
        let gate = Gate::device("family/subject", |_| Ok(())).hopper_only();
        assert_eq!(gate.level_on(Target::Emulator, true), Some(Level::Device));
        for target in [Target::Cpu, Target::EmulatorPortable, Target::GpuPortable] {
            assert_eq!(gate.level_on(target, true), None);
        }
    }
}
