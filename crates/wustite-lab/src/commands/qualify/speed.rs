//! The matched benchmarks, which run in Python beside the peers.

use std::collections::BTreeMap;
use std::process::Command;

use anyhow::{Context, Result};
use serde::Deserialize;

use super::{Args, Keeper, Stage};
use crate::evidence::{Record, Results, SpeedRow};
use crate::harness::workloads::SUITES;
use crate::harness::{Level, workloads};

macro_rules! scripts {
    ($($name:literal),*) => {
        [$((concat!("peers/", $name), include_str!(concat!("../../../peers/", $name))),)* ("workloads.json", workloads::JSON)]
    };
}

/// The program carries them, so that it runs outside the checkout.
const FILES: [(&str, &str); 7] =
    scripts!("matched.py", "timing.py", "attention.py", "gemm.py", "pointwise.py", "step.py");

const METHOD: &str = "We and the peers run in one process, a new one for each suite, on the same BF16 tensors and stream, \
    each checked against one reference. A time is the device's for one call, inside a CUDA Graph that rotates over up to \
    200 MB of copies of the data. The backends run in one order and then in the other, and each keeps the better median \
    of nine replays. A row is unranked if the two medians differ by over 5%, for us or for the fastest peer, or if a peer \
    could not run. Planning is timed apart. Eager time is that of up to 100 calls from Python.";

const EXCLUDED: [&str; 3] = [
    "Speed against Dao's own FlashAttention-3 build, FlashInfer's POD kernel or its CuTe DSL norm: none was measured.",
    "Speed against vLLM: the `step` peer is FlashInfer and cuBLAS in one graph, with no compiler fusions.",
    "Speed against FlashInfer's default sampling order: the peer filters jointly, and we apply top-k and then top-p.",
];

#[derive(Deserialize)]
struct Times {
    tools: BTreeMap<String, String>,
    rows: Vec<SpeedRow>,
}

/// Each suite has a process of its own. Small kernels slow down as a process ages, the peers' more than ours, so a
/// suite that followed others would read higher than it does alone.
pub fn stages() -> impl Iterator<Item = Stage> {
    SUITES.into_iter().map(|suite| Stage { level: Level::Performance, subjects: vec![suite.to_owned()], run })
}

fn run(args: &Args, level: Level, subjects: &[String], keeper: &mut Keeper<'_>) -> Result<()> {
    let record = Record::begin(level, &subjects[0], &["peers", "python"], true)?;
    let folder = tempfile::tempdir()?;
    std::fs::create_dir(folder.path().join("peers"))?;
    FILES.iter().try_for_each(|(name, text)| std::fs::write(folder.path().join(name), text))?;
    let (script, results) = (folder.path().join(FILES[0].0), folder.path().join("times.json"));
    let filter = format!("{}/", record.subject);
    let mut python = Command::new(&args.python);
    python.env("FLASHINFER_USE_CUDA_NORM", "1").arg(script).args([&filter, "--json"]).arg(&results);
    let status = python.status().with_context(|| format!("cannot start {}; see --python", args.python.display()))?;
    let text = std::fs::read(&results).with_context(|| format!("the benchmarks gave no times ({status})"))?;
    let Times { tools, rows } = serde_json::from_slice(&text)?;
    keeper.keep(Record {
        tools,
        method: METHOD.to_owned(),
        commands: vec![format!("FLASHINFER_USE_CUDA_NORM=1 python crates/wustite-lab/peers/matched.py {filter}")],
        accepted: vec!["The speed-up of each ranked row, on this card.".to_owned()],
        excluded: EXCLUDED.map(str::to_owned).into(),
        results: Results::Speed(rows),
        ..record
    })
}
