//! The matched benchmarks, which run in Python beside the peers.

use std::collections::BTreeMap;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::{Args, Keeper};
use crate::evidence::{Record, Results, SpeedRow};
use crate::harness::{Level, workloads};

macro_rules! scripts {
    ($($name:literal),*) => {
        [$((concat!("peers/", $name), include_str!(concat!("../../../peers/", $name))),)* ("workloads.json", workloads::JSON)]
    };
}

/// The program carries them, so that it runs outside the checkout.
const FILES: [(&str, &str); 7] =
    scripts!("matched.py", "timing.py", "attention.py", "gemm.py", "pointwise.py", "step.py");

const METHOD: &str = "We and the peers run in one process, on the same BF16 tensors and stream, each checked against one \
    reference. A time is the device's for one call, inside a CUDA Graph that rotates over up to 200 MB of copies of the \
    data. The backends run in one order and then in the other, and each keeps the better median of nine replays. A row \
    is unranked if the two medians differ by over 5%, for us or for the fastest peer, or if a peer could not run. \
    Planning is timed apart. Eager \
    time is that of up to 100 calls from Python.";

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

pub fn suites() -> Vec<String> {
    ["decode", "prefill", "mixed", "short", "gemm", "pointwise", "sampling", "step"].map(str::to_owned).into()
}

pub fn run(args: &Args, level: Level, suites: &[String], keeper: &mut Keeper<'_>) -> Result<()> {
    let record = Record::begin(level, "", &["peers", "python"], true)?;
    let folder = tempfile::tempdir()?;
    std::fs::create_dir(folder.path().join("peers"))?;
    FILES.iter().try_for_each(|(name, text)| std::fs::write(folder.path().join(name), text))?;
    let (script, results) = (folder.path().join(FILES[0].0), folder.path().join("times.json"));
    let filters = suites.iter().map(|suite| format!("{suite}/"));
    let mut python = Command::new(&args.python);
    let status =
        python.env("FLASHINFER_USE_CUDA_NORM", "1").arg(script).args(filters).arg("--json").arg(&results).status();
    let status = status.with_context(|| format!("cannot start {}; see --python", args.python.display()))?;
    let text = std::fs::read(&results).with_context(|| format!("the benchmarks gave no times ({status})"))?;
    let Times { tools, rows } = serde_json::from_slice(&text)?;
    let mut missing = Vec::new();
    for suite in suites {
        let rows: Vec<_> = rows.iter().filter(|row| row.suite == *suite).cloned().collect();
        if rows.is_empty() {
            missing.push(suite);
            continue;
        }
        keeper.keep(Record {
            subject: suite.clone(),
            tools: tools.clone(),
            method: METHOD.to_owned(),
            commands: vec![format!("FLASHINFER_USE_CUDA_NORM=1 python crates/wustite-lab/peers/matched.py {suite}/")],
            accepted: vec!["The speed-up of each ranked row, on this card.".to_owned()],
            excluded: EXCLUDED.map(str::to_owned).into(),
            results: Results::Speed(rows),
            ..record.clone()
        })?;
    }
    ensure!(missing.is_empty(), "the benchmarks stopped without finishing {missing:?} ({status})");
    Ok(())
}
