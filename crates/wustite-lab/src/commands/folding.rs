//! `wustite-lab folding`: the engine with graph folding off and on, from one binary.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::write_json;
use crate::families::runtime::{SwitchCost, switch_costs};
use crate::harness::{Lab, Target, median};

/// The shape of Qwen3-0.6B.
const MODEL: &str = r#"{"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "hidden_size": 1024,
    "intermediate_size": 3072, "num_hidden_layers": 28, "num_attention_heads": 16, "num_key_value_heads": 8,
    "head_dim": 128, "vocab_size": 151936, "max_position_embeddings": 40960, "rms_norm_eps": 1e-6,
    "rope_theta": 1000000, "hidden_act": "silu", "tie_word_embeddings": true, "torch_dtype": "bfloat16"}"#;

/// In each wave of the first, about ten requests end at every step, so that nearly every step is another bucket's.
/// They sample, because with random weights greedy decoding soon repeats one token, which would hide a wrong replay.
const WORKLOADS: [(&str, &str); 3] = [
    ("switching", "--seed 1 --concurrency 256 --num-prompts 2048 --input-len 1 --output-len 24 --waves"),
    ("small", "--seed 2 --concurrency 6 --num-prompts 14 --input-len 200 --output-len 48"),
    ("medium", "--seed 3 --concurrency 48 --num-prompts 70 --input-len 64 --output-len 48"),
];
const COMMON: &str = "--device cuda --temperature 0.3 --min-output-len 1";

/// Launches sized by the row class fold as identical captures. Those sized by the bucket fold only by update.
const ROUTES: [&str; 2] = ["class", "bucket"];
/// The runs with folding off must agree before the others count. They come first and last, so that drift shows as
/// noise between them.
const MODES: [&str; 4] = ["off", "exact", "coarse", "off"];

#[derive(Clone, Debug, clap::Args)]
pub struct Args {
    /// The `wustite` program.
    #[arg(long, value_name = "FILE", default_value = "target/release/wustite")]
    pub program: PathBuf,
    /// Run only the first this many of the three workloads.
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u8).range(0..=3))]
    pub workloads: u8,
    /// Write the record to this file.
    #[arg(long, value_name = "FILE")]
    pub json: Option<PathBuf>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    pub device: String,
    pub runs: Vec<Run>,
    pub switches: Vec<SwitchCost>,
}

/// One process of `wustite bench`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Run {
    pub workload: String,
    pub route: String,
    pub mode: String,
    /// FNV-1a of the file of token ids.
    pub tokens: String,
    pub tpot_ms: f64,
    pub graphs: Graphs,
}

/// As `wustite bench` reports them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Graphs {
    pub captures: u64,
    pub executables: u64,
    pub probes: u64,
    pub updates: u64,
    pub update_seconds: f64,
    pub capture_seconds: f64,
    pub capture_bytes: u64,
    shapes: Vec<Shape>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Shape {
    shape: String,
    replays: u64,
}

impl Args {
    pub fn run(&self) -> Result<()> {
        let record = self.measure()?;
        self.json.iter().try_for_each(|path| write_json(path, &record))?;
        record.check()
    }

    /// Runs every cell, with a line for each.
    pub fn measure(&self) -> Result<Record> {
        let device = Target::Gpu.open()?;
        let folder = std::env::temp_dir().join(format!("wustite-folding-{}", std::process::id()));
        std::fs::create_dir(&folder).with_context(|| format!("cannot create {}", folder.display()))?;
        let runs = self.run_cells(&folder);
        std::fs::remove_dir_all(&folder)?;
        let runs = runs?;

        let switches = switch_costs(&mut Lab::new(Target::Gpu, &device, "folding", true)?, 199)?;
        println!("\nswitch                nodes  prepare us  replay us  total us");
        for SwitchCost { route, nodes, prepare_us, replay_us, total_us } in &switches {
            println!("{route:22}{nodes:5}{prepare_us:12.1}{replay_us:11.1}{total_us:10.1}");
        }
        Ok(Record { device: device.info().name.clone(), runs, switches })
    }

    fn run_cells(&self, folder: &Path) -> Result<Vec<Run>> {
        std::fs::write(folder.join("config.json"), MODEL)?;
        println!("workload   launches mode    executables probes updates replays  MiB  capture ms  TPOT ms  tokens");
        let mut runs = Vec::new();
        for &workload in &WORKLOADS[..self.workloads.into()] {
            for mode in MODES {
                for route in ROUTES {
                    let run = self.bench(folder, workload, route, mode)?;
                    println!("{run}");
                    runs.push(run);
                }
            }
        }
        Ok(runs)
    }

    fn bench(&self, folder: &Path, (workload, flags): (&str, &str), route: &str, mode: &str) -> Result<Run> {
        let [config, ids, report] = ["config.json", "ids.json", "report.json"].map(|name| folder.join(name));
        let mut command = Command::new(&self.program);
        command.arg("bench").args(flags.split(' ')).args(COMMON.split(' '));
        command.args(["--graph-launches", route, "--graph-dedup", mode]);
        command.arg("--model").arg(config).arg("--output-token-ids").arg(&ids).arg("--json").arg(&report);
        let output = command.output().with_context(|| format!("cannot run {}", self.program.display()))?;
        ensure!(output.status.success(), "{command:?} failed: {}", String::from_utf8_lossy(&output.stderr));

        let mut report: serde_json::Value = serde_json::from_slice(&std::fs::read(report)?)?;
        let fnv = |hash: u64, byte: &u8| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3);
        Ok(Run {
            workload: workload.to_owned(),
            route: route.to_owned(),
            mode: mode.to_owned(),
            tokens: format!("{:016x}", std::fs::read(ids)?.iter().fold(0xcbf2_9ce4_8422_2325, fnv)),
            tpot_ms: report["tpot_ms"]["mean"].as_f64().context("the report has no time per output token")?,
            graphs: serde_json::from_value(report["graphs"].take()).context("the report has no graph statistics")?,
        })
    }
}

impl Record {
    /// Fails if folding changed a result or did not happen. Speed is printed, as it is a finding either way.
    pub fn check(&self) -> Result<()> {
        for workload in self.runs.chunk_by(|a, b| a.workload == b.workload) {
            for route in ROUTES {
                let cell: Vec<_> = workload.iter().filter(|run| run.route == route).collect();
                check_cell(&cell).with_context(|| format!("{}, launches by {route}", workload[0].workload))?;
            }
        }
        let distinct = |field: fn(&Run) -> &String| {
            self.runs.iter().filter(|run| run.route == ROUTES[0]).map(field).collect::<BTreeSet<_>>().len()
        };
        ensure!(distinct(|run| &run.tokens) == distinct(|run| &run.workload), "two workloads gave the same tokens");

        let tpot = |route, mode| {
            let runs =
                self.runs.iter().filter(|run| run.workload == WORKLOADS[0].0 && run.route == route && run.mode == mode);
            median(&runs.map(|run| run.tpot_ms).collect::<Vec<_>>())
        };
        let fastest_off = tpot("class", "off").min(tpot("bucket", "off"));
        for (route, mode) in [("class", "exact"), ("class", "coarse"), ("bucket", "coarse")] {
            let change = 100.0 * (tpot(route, mode) / fastest_off - 1.0);
            println!("{route}, {mode}: {change:+.1}% time per output token, against the faster way with folding off");
        }
        Ok(())
    }
}

/// One workload by one route, in every mode.
fn check_cell(runs: &[&Run]) -> Result<()> {
    let &[off, exact, coarse, off_again] = runs else { anyhow::bail!("a mode is missing") };
    let same = |run: &Run| run.tokens == off.tokens && run.graphs.shapes == off.graphs.shapes;
    ensure!(same(off_again), "void: two runs with folding off disagree");
    ensure!(same(exact) && same(coarse), "folding changed the tokens or the replays");
    ensure!(off.graphs.shapes.iter().filter(|shape| shape.replays > 0).count() >= 3, "fewer than three buckets ran");
    ensure!(off.graphs.captures == 35 && off.graphs.executables == 35, "not every bucket was captured");
    ensure!(coarse.graphs.executables <= 8, "coarse folding left {} executables", coarse.graphs.executables);
    ensure!(exact.graphs.probes == 0, "exact folding made a probe");
    if off.route == "bucket" {
        ensure!(coarse.graphs.probes > 0, "nothing folded by update");
        ensure!(off.workload != WORKLOADS[0].0 || coarse.graphs.updates > 0, "no executable was switched");
    }
    Ok(())
}

impl std::fmt::Display for Run {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { workload, route, mode, tokens, tpot_ms, graphs } = self;
        let Graphs { executables, probes, updates, .. } = graphs;
        let replays: u64 = graphs.shapes.iter().map(|shape| shape.replays).sum();
        let (mib, capture_ms) = (graphs.capture_bytes >> 20, graphs.capture_seconds * 1e3);
        write!(f, "{workload:11}{route:9}{mode:8}{executables:11}{probes:7}{updates:8}{replays:8}{mib:5}")?;
        write!(f, "{capture_ms:12.1}{tpot_ms:9.3}  {tokens}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cell_is_void_or_fails_when_tokens_differ() {
        let run = |mode: &str, executables| {
            let shapes = ["1", "2", "4"].map(|shape| Shape { shape: shape.into(), replays: 1 }).into();
            let (probes, updates, capture_bytes, update_seconds, capture_seconds) = Default::default();
            let graphs = Graphs {
                captures: 35,
                executables,
                probes,
                updates,
                update_seconds,
                capture_seconds,
                capture_bytes,
                shapes,
            };
            let [workload, route, mode, tokens] = ["small", "class", mode, "1"].map(String::from);
            Run { workload, route, mode, tokens, tpot_ms: 1.0, graphs }
        };
        let verdict = |changed: Option<usize>| {
            let mut runs = [run("off", 35), run("exact", 7), run("coarse", 7), run("off", 35)];
            changed.inspect(|&which| runs[which].tokens = "2".into());
            check_cell(&runs.each_ref()).map_err(|error| error.to_string())
        };
        assert_eq!(verdict(None), Ok(()));
        assert!(verdict(Some(3)).unwrap_err().starts_with("void"));
        assert!(verdict(Some(2)).unwrap_err().starts_with("folding changed"));
    }
}
