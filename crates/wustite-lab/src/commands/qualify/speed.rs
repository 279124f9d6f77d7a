//! The matched benchmarks, which run in Python beside the peers.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::process::Command;

use anyhow::{Context, Result};
use serde::Deserialize;

use super::{Args, Keeper, Stage};
use crate::evidence::subjects::{self, INVARIANT, MODEL, PLUGIN};
use crate::evidence::{Record, Results, SpeedRow};
use crate::harness::{Level, workloads};

/// The name and text of each script. The program carries them, so that it runs outside the checkout.
const SCRIPTS: &[(&str, &str)] = &include!(concat!(env!("OUT_DIR"), "/peers.rs"));

const METHOD: &str = "We and the peers run in one process, a new one for each suite, on the same BF16 tensors and stream, \
    each checked against one reference. A time is the device's for one call, inside a CUDA Graph that rotates over up to \
    200 MB of copies of the data. The backends run in one order and then in the other, and each keeps the better median \
    of nine replays. A row is unranked if the two medians differ by over 5%, for us or for the fastest peer, or if a peer \
    could not run. Planning is timed apart. Eager time is that of up to 100 calls from Python. `vllm` is vLLM's \
    FlashAttention-3 as its engine calls it, with scheduler metadata, on a copy of the keys and values in its cache's \
    layout. Where that call caps the splits for a graph, `vllm-auto` leaves them to the kernel.";

const QUANTIZED_METHOD: &str = "Rows are checked, timed and ranked as in the other suites of operators, on the same \
    quantised weights and BF16 activations. The peers are vLLM's kernels, called as its layers call them: CUTLASS and \
    DeepGEMM for FP8, and Marlin and Machete for INT4. Any backend's time includes quantising the activations, if it \
    does that, and leaves out repacking the weights. The activations of an FP8 row are values that FP8 holds exactly, \
    so one reference serves every backend. Humming was not measured, nor was FlashInfer's build of DeepGEMM, which \
    vLLM prefers for block scales with under 32 rows.";

const QUANTIZED_EXCLUDED: [&str; 2] = [
    "Speed against Humming, or against FlashInfer's build of DeepGEMM: neither was measured.",
    "Speed against an FP8 peer whose activations arrive quantised, as when vLLM's compiler fuses that step into a norm.",
];

const EXPERTS_METHOD: &str = "Rows are checked, timed and ranked as in the other suites of operators, from the router's \
    unit-normal BF16 logits to the summed output. Each call has its own logits, and finds its experts cold. The peer is \
    the Triton kernel that vLLM's layer picks on Hopper, with its routing and its own tuning files. In `moe-skewed`, \
    every token takes the same two experts among its eight. An FP8 row's error may be 5e-2, since either side may round \
    the gated product to FP8. A row's bytes are those of the experts that are chosen.";

const EXPERTS_EXCLUDED: [&str; 1] =
    ["Speed against FlashInfer's `mono_moe`, or the experts of DeepGEMM, CUTLASS or Marlin: none was measured."];

const DELTA_METHOD: &str = "Rows are checked, timed and ranked as in the other suites of operators. Both sides go from \
    a layer's BF16 projections and F32 states to its gated norm. The peer is vLLM's Triton kernels, called as its layer \
    calls them: its convolution, then FLA's packed decode or chunked prefill, then FLA's gated norm. Its prefill leaves \
    out gathering and scattering the states. Our states are journaled, and a time is the mean over a journal's six steps.";

const DELTA_EXCLUDED: [&str; 2] = [
    "Speed against FlashInfer's CuTe DSL kernels for the delta rule, which vLLM prefers for prefill: they were not measured.",
    "Speed against a peer whose gated norm is fused by vLLM's compiler, or our speed on vLLM's plain pool of states.",
];

const MODEL_METHOD: &str = "Our engine and vLLM's offline engine run one after the other, with random weights of one \
    shape, greedy sampling, no prefix cache, and the same limit on the tokens in a step. Each keeps a row's number of \
    requests open, with the lengths in the workloads. A time is the median of the steps in which every open request \
    decodes. Each engine runs a row twice and keeps its better figures, and the row is unranked if the two medians \
    differ by over 5%. vLLM first runs every row untimed, and a run in which it still compiles is void. Its start is \
    from its import, with an empty compilation cache unless the record says otherwise, and ours is all of the \
    program's time outside the requests. With experts, both sides' weights are drawn so that tokens stay apart, and an \
    untimed run counts the experts that a layer reads in a step. An engine's row is void if that is under 80% of what \
    uniform routing gives.";

const PLUGIN_METHOD: &str = "Both sides are vLLM's offline engine, with the same settings, and ours has every part of \
    the plug-in on. Rows are run, timed and voided as vLLM's are in the suites of whole models, and each start is from \
    vLLM's import, with an empty compilation cache unless the record says otherwise.";

const INVARIANT_METHOD: &str = "Our engine runs the loads of the `model-` suites with `--batch-invariant`, and its peer \
    `default` is the same program without it. The speed-up is that of output tokens a second, over a whole run with its \
    prompts. The modes run in one order and then in the other, and each keeps its better figures. A row is unranked if \
    a mode's two median decode steps differ by over 5%.";

const EXCLUDED: [&str; 3] = [
    "Speed against Dao's own FlashAttention-3 build, FlashInfer's POD kernel or its CuTe DSL norm: none was measured.",
    "Speed against an engine in the `step` suite: its peer is FlashInfer and cuBLAS in one graph, with no compiler fusions.",
    "Speed against FlashInfer's default sampling order: the peer filters jointly, and we apply top-k and then top-p.",
];

#[derive(Deserialize)]
struct Times {
    tools: BTreeMap<String, String>,
    rows: Vec<SpeedRow>,
    /// The kernels that our side ran, if the script could see them.
    #[serde(default)]
    launched: BTreeSet<String>,
}

/// Each suite has a process of its own. Small kernels slow down as a process ages, the peers' more than ours, so a
/// suite that followed others would read higher than it does alone.
pub fn stages() -> impl Iterator<Item = Stage> {
    let stage = |suite: String| {
        let run = match suite.as_str() {
            INVARIANT => run_invariant,
            PLUGIN => run_plugin,
            model if model.starts_with(MODEL) => run_model,
            _ => run_operators,
        };
        Stage { level: Level::Performance, subjects: vec![suite], needs_idle_gpu: true, run }
    };
    subjects::suites().into_iter().map(stage)
}

/// Runs a script, and makes a record of its times.
fn measure(args: &Args, level: Level, suite: &str, script: &str, arguments: &[&OsStr]) -> Result<Record> {
    let mut record = Record::begin(level, suite, true)?;
    let folder = tempfile::tempdir()?;
    let (peers, results) = (folder.path().join("peers"), folder.path().join("times.json"));
    std::fs::create_dir(&peers)?;
    std::fs::write(folder.path().join("workloads.json"), workloads::JSON)?;
    SCRIPTS.iter().try_for_each(|(name, text)| std::fs::write(peers.join(name), text))?;
    let mut python = Command::new(&args.python);
    python.env("FLASHINFER_USE_CUDA_NORM", "1").arg(peers.join(script)).args(arguments);
    if suite != INVARIANT {
        python.arg("--vllm").arg(&args.vllm);
    }
    let status = python.arg("--json").arg(&results).status();
    let status = status.with_context(|| format!("cannot start {}; see --python", args.python.display()))?;
    let text = std::fs::read(&results).with_context(|| format!("the benchmarks gave no times ({status})"))?;
    let Times { tools, rows, launched } = serde_json::from_slice(&text)?;
    subjects::keep_launched(&mut record.measures, &launched, &record.build.sources)?;
    let accepted = vec!["The speed-up of each ranked row, on this card.".to_owned()];
    Ok(Record { tools, accepted, results: Results::Speed(rows), ..record })
}

fn run_operators(args: &Args, level: Level, subjects: &[String], keeper: &mut Keeper<'_>) -> Result<()> {
    let filter = format!("{}/", subjects[0]);
    let (method, excluded) = match subjects::is_quantized(&subjects[0]) {
        true => (QUANTIZED_METHOD, &QUANTIZED_EXCLUDED[..]),
        false if subjects::has_experts(&subjects[0]) => (EXPERTS_METHOD, &EXPERTS_EXCLUDED[..]),
        false if subjects[0].starts_with("delta-") => (DELTA_METHOD, &DELTA_EXCLUDED[..]),
        false => (METHOD, &EXCLUDED[..]),
    };
    keeper.keep(Record {
        method: method.to_owned(),
        commands: vec![format!("FLASHINFER_USE_CUDA_NORM=1 python crates/wustite-lab/peers/matched.py {filter}")],
        excluded: excluded.iter().map(|&claim| claim.to_owned()).collect(),
        ..measure(args, level, &subjects[0], "matched.py", &[filter.as_ref()])?
    })
}

fn run_invariant(args: &Args, level: Level, _: &[String], keeper: &mut Keeper<'_>) -> Result<()> {
    keeper.keep(Record {
        method: INVARIANT_METHOD.to_owned(),
        commands: vec!["python crates/wustite-lab/peers/model_invariant.py wustite".to_owned()],
        excluded: vec!["Speed against another engine's batch-invariant mode: none was measured.".to_owned()],
        ..measure(args, level, INVARIANT, "model_invariant.py", &[args.wustite()?.as_os_str()])?
    })
}

/// Passes on the flags that save time while vLLM starts, and notes what its start time then does not show.
fn shorten_start<'a>(args: &'a Args, suite: &str, arguments: &mut Vec<&'a OsStr>, excluded: &mut Vec<String>) {
    if let Some(file) = &args.wait_for {
        arguments.extend(["--wait-for".as_ref(), file.as_os_str()]);
        excluded.push(format!("vLLM's start time on an idle machine: for `{suite}` it started beside other work."));
    }
    if let Some(folder) = &args.vllm_caches {
        arguments.extend(["--vllm-caches".as_ref(), folder.as_os_str()]);
        excluded.push(format!("vLLM's first start: for `{suite}` it could reuse kernels that it had compiled before."));
    }
}

fn run_model(args: &Args, level: Level, subjects: &[String], keeper: &mut Keeper<'_>) -> Result<()> {
    let (suite, program) = (&subjects[0], args.wustite()?);
    let mut arguments = vec![program.as_os_str(), suite.as_ref()];
    let mut excluded = vec!["Speed of a whole model with real weights, or through either engine's server.".to_owned()];
    shorten_start(args, suite, &mut arguments, &mut excluded);
    keeper.keep(Record {
        method: MODEL_METHOD.to_owned(),
        commands: vec![format!("python crates/wustite-lab/peers/model.py wustite {suite}")],
        excluded,
        ..measure(args, level, suite, "model.py", &arguments)?
    })
}

fn run_plugin(args: &Args, level: Level, _: &[String], keeper: &mut Keeper<'_>) -> Result<()> {
    let mut arguments = Vec::new();
    let mut excluded = vec!["Speed of the plug-in with real weights, or on several GPUs.".to_owned()];
    shorten_start(args, PLUGIN, &mut arguments, &mut excluded);
    keeper.keep(Record {
        method: PLUGIN_METHOD.to_owned(),
        commands: vec!["python crates/wustite-lab/peers/model_plugin.py".to_owned()],
        excluded,
        ..measure(args, level, PLUGIN, "model_plugin.py", &arguments)?
    })
}
