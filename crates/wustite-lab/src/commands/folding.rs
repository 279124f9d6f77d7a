//! `wustite-lab folding`: the engine with graph folding off and on, from one binary.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::write_json;
use crate::families::runtime::{SwitchCost, switch_costs};
use crate::harness::{Lab, Target};

const MODEL: &str = include_str!("../../../../tools/shapes/qwen3-0.6b.json");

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

/// The route and mode of a run with neither flag.
const DEFAULT: &str = "default";

#[derive(Clone, Debug, clap::Args)]
pub struct Args {
    /// The `wustite` program.
    #[arg(long, value_name = "FILE", default_value = "target/release/wustite")]
    pub program: PathBuf,
    /// Run only the workload that changes bucket at nearly every step.
    #[arg(long)]
    pub quick: bool,
    /// Write the checks, the figures and every run to this file.
    #[arg(long, value_name = "FILE")]
    pub json: Option<PathBuf>,
}

/// One process of `wustite bench`.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Run {
    workload: String,
    route: String,
    mode: String,
    /// FNV-1a of the file of token ids.
    tokens: String,
    tpot_ms: f64,
    graphs: Graphs,
}

/// As `wustite bench` reports them.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Graphs {
    captures: u64,
    executables: u64,
    probes: u64,
    updates: u64,
    update_seconds: f64,
    capture_seconds: f64,
    capture_bytes: u64,
    shapes: Vec<Shape>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Shape {
    shape: String,
    replays: u64,
}

impl Args {
    pub fn run(&self) -> Result<()> {
        let device = Target::Gpu.open()?;
        let folder = std::env::temp_dir().join(format!("wustite-folding-{}", std::process::id()));
        std::fs::create_dir(&folder).with_context(|| format!("cannot create {}", folder.display()))?;
        let runs = self.run_all(&folder);
        std::fs::remove_dir_all(&folder)?;
        let (runs, switches) = (runs?, switch_costs(&mut Lab::new(Target::Gpu, &device, "folding", true)?, 199)?);

        println!("\nswitch                nodes  prepare us  replay us  total us");
        for SwitchCost { route, nodes, prepare_us, replay_us, total_us } in &switches {
            println!("{route:22}{nodes:5}{prepare_us:12.1}{replay_us:11.1}{total_us:10.1}");
        }
        let (checks, figures) = (checks(&runs), figures(&runs, &switches));
        println!("{figures:#}");
        let record = json!({ "checks": checks, "figures": figures, "runs": runs, "switches": switches });
        self.json.iter().try_for_each(|path| write_json(path, &record))?;
        let failed: Vec<_> = checks.into_iter().filter(|check| !check.1).map(|check| check.0).collect();
        ensure!(failed.is_empty(), "these do not hold: {}", failed.join("; "));
        Ok(())
    }

    fn run_all(&self, folder: &Path) -> Result<Vec<Run>> {
        std::fs::write(folder.join("config.json"), MODEL)?;
        println!("workload   launches mode    executables probes updates replays  MiB  capture ms  TPOT ms  tokens");
        let cells = || MODES.into_iter().flat_map(|mode| ROUTES.map(|route| (route, mode)));
        let mut runs = Vec::new();
        let mut keep = |run: Result<Run>| run.inspect(|run| println!("{run}")).map(|run| runs.push(run));
        for (route, mode) in [(DEFAULT, DEFAULT)].into_iter().chain(cells()) {
            keep(self.bench(folder, 0, WORKLOADS[0], route, mode))?;
        }
        if self.quick {
            return Ok(runs);
        }
        println!("The rest share the GPU, so only their tokens and counts mean anything.");
        for &workload in &WORKLOADS[1..] {
            std::thread::scope(|threads| {
                let start =
                    |(index, (route, mode))| threads.spawn(move || self.bench(folder, index, workload, route, mode));
                let started: Vec<_> = cells().enumerate().map(start).collect();
                started
                    .into_iter()
                    .try_for_each(|thread| keep(thread.join().expect("running a program does not panic")))
            })?;
        }
        Ok(runs)
    }

    /// Runs that go on at the same time have different indices.
    fn bench(
        &self,
        folder: &Path,
        index: usize,
        (workload, flags): (&str, &str),
        route: &str,
        mode: &str,
    ) -> Result<Run> {
        let [ids, report] = ["ids", "report"].map(|name| folder.join(format!("{name}-{index}.json")));
        let mut command = Command::new(&self.program);
        command.arg("bench").args(flags.split(' ')).args(COMMON.split(' '));
        if route != DEFAULT {
            command.args(["--graph-launches", route, "--graph-dedup", mode]);
        }
        command
            .arg("--model")
            .arg(folder.join("config.json"))
            .arg("--output-token-ids")
            .arg(&ids)
            .arg("--json")
            .arg(&report);
        let output = command.output().with_context(|| format!("cannot run {}", self.program.display()))?;
        ensure!(output.status.success(), "{command:?} failed: {}", String::from_utf8_lossy(&output.stderr));

        let mut report: Value = serde_json::from_slice(&std::fs::read(report)?)?;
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

/// One workload by one route, in each of [`MODES`].
fn cell<'a>(runs: &'a [Run], workload: &str, route: &str) -> Option<[&'a Run; 4]> {
    runs.iter().filter(|run| run.workload == workload && run.route == route).collect::<Vec<_>>().try_into().ok()
}

fn cells(runs: &[Run]) -> impl Iterator<Item = [&Run; 4]> {
    WORKLOADS.iter().flat_map(move |(workload, _)| ROUTES.iter().filter_map(move |route| cell(runs, workload, route)))
}

impl Run {
    fn agrees_with(&self, other: &Self) -> bool {
        self.tokens == other.tokens && self.graphs.shapes == other.graphs.shapes
    }

    fn replays(&self) -> u64 {
        self.graphs.shapes.iter().map(|shape| shape.replays).sum()
    }
}

/// That folding happened and changed no result. Speed is a finding either way, so it is among the figures.
fn checks(runs: &[Run]) -> BTreeMap<String, bool> {
    let mut checks = BTreeMap::new();
    for [off, exact, coarse, off_again] in cells(runs) {
        let mut check = |claim, holds| checks.insert(format!("{}, by {}: {claim}", off.workload, off.route), holds);
        let valid = off.agrees_with(off_again);
        check("two runs with folding off agree", valid);
        check("tokens and replays are the same with it on", valid && off.agrees_with(exact) && off.agrees_with(coarse));
        check("three buckets ran", off.graphs.shapes.iter().filter(|shape| shape.replays > 0).count() >= 3);
        if off.route == "bucket" {
            check("exact makes no probe", exact.graphs.probes == 0);
            check("coarse folds by update", coarse.graphs.probes > 0 && coarse.graphs.updates > 0);
        }
    }
    let hashes: Vec<_> = cells(runs).filter(|cell| cell[0].route == ROUTES[0]).map(|cell| &cell[0].tokens).collect();
    checks.insert("the workloads give different tokens".into(), BTreeSet::from_iter(&hashes).len() == hashes.len());
    let folds = |run: &Run| run.route == DEFAULT && run.graphs.captures == 35 && run.graphs.executables <= 8;
    checks.insert("by default, 35 buckets share at most 8 executables".into(), runs.iter().any(folds));
    checks
}

fn figures(runs: &[Run], switches: &[SwitchCost]) -> Value {
    let round = |value: f64| (value * 1e3).round() / 1e3;
    let (default, switching) =
        (&runs[0], ROUTES.map(|route| cell(runs, WORKLOADS[0].0, route).expect("it always runs")));
    let off_tpot = |[off, .., off_again]: [&Run; 4]| off.tpot_ms.midpoint(off_again.tpot_ms);
    let mut figures = json!({
        "captured": default.graphs.captures,
        "executables": default.graphs.executables,
        "tokens_identical": cells(runs).all(|cell| cell.iter().all(|run| run.agrees_with(cell[0]))),
        "tpot_ratio": round(default.tpot_ms / off_tpot(switching[0]).min(off_tpot(switching[1]))),
    });
    for run in switching.as_flattened() {
        let label = format!("{}, {}: executables, MiB, capture ms, TPOT ms", run.route, run.mode);
        let Graphs { executables, capture_bytes, capture_seconds, .. } = run.graphs;
        let row = format!("{executables}, {}, {:.0}, {:.3}", capture_bytes >> 20, capture_seconds * 1e3, run.tpot_ms);
        figures[&label] = figures[&label].as_str().map_or(row.clone(), |first| format!("{first}; again {row}")).into();
    }
    for switch in switches {
        figures[format!("host us to switch, {}", switch.route)] = (switch.prepare_us + switch.replay_us).round().into();
    }
    figures
}

impl std::fmt::Display for Run {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { workload, route, mode, tokens, tpot_ms, graphs } = self;
        let Graphs { executables, probes, updates, .. } = graphs;
        let replays = self.replays();
        let (mib, capture_ms) = (graphs.capture_bytes >> 20, graphs.capture_seconds * 1e3);
        write!(f, "{workload:11}{route:9}{mode:8}{executables:11}{probes:7}{updates:8}{replays:8}{mib:5}")?;
        write!(f, "{capture_ms:12.1}{tpot_ms:9.3}  {tokens}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cell_fails_if_any_of_its_runs_has_other_tokens() {
        let failed = |changed: usize| {
            let runs: Vec<Run> = (0..MODES.len())
                .map(|index| {
                    let shapes = ["1", "2", "4"].map(|shape| json!({ "shape": shape, "replays": 1 }));
                    let graphs = json!({ "captures": 35, "executables": 7, "probes": 0, "updates": 0, "shapes": shapes,
                        "update_seconds": 0, "capture_seconds": 0, "capture_bytes": 0 });
                    let run = json!({ "workload": "small", "route": "class", "mode": MODES[index], "tpot_ms": 1,
                        "tokens": (index == changed).to_string(), "graphs": graphs });
                    serde_json::from_value(run).unwrap()
                })
                .collect();
            checks(&runs).into_iter().filter(|(claim, holds)| claim.starts_with("small") && !holds).count()
        };
        // With the runs that have folding off in disagreement, the cell is void, and shows nothing of the others.
        assert_eq!([0, 1, 2, 3, usize::MAX].map(failed), [2, 1, 1, 2, 0]);
    }
}
