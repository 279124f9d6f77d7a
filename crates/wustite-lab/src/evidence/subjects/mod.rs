//! Which areas of the source each record depends on.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use super::sources::is_named_for;
use crate::harness::{Level, coverage, workloads};

/// The suites that time operators beside their peers, in the order that they are run and shown, each with its topics.
const OPERATOR_SUITES: &[(&str, &[&str])] = &[
    ("decode", &["attention"]),
    ("prefill", &["attention"]),
    ("mixed", &["attention"]),
    ("short", &["attention"]),
    ("fp8-kv", &["attention"]),
    ("mla", &["attention"]),
    ("heads", &["attention"]),
    ("gemm", &["gemm"]),
    ("fp8", QUANTIZED),
    ("fp8-prefill", QUANTIZED),
    ("int4", QUANTIZED),
    ("int4-prefill", QUANTIZED),
    ("moe", EXPERTS),
    ("moe-skewed", EXPERTS),
    ("moe-mxfp4", EXPERTS),
    ("pointwise", &["pointwise", "norm", "activation", "rope", "append"]),
    ("sampling", &["sampling"]),
    ("delta-step", &["delta"]),
    ("delta-prefill", &["delta"]),
    ("step", &["step", "attention", "gemm", "pointwise", "embedding", "norm", "rope", "append", "sampling"]),
];

const QUANTIZED: &[&str] = &["quantized", "gemm"];
const EXPERTS: &[&str] = &["experts", "quantized", "gemm"];

/// The first topic of a suite of operators. A suite of whole engines has none.
pub fn operator_of(subject: &str) -> Option<&'static str> {
    OPERATOR_SUITES.iter().find(|suite| suite.0 == subject).map(|suite| suite.1[0])
}

pub fn has_experts(subject: &str) -> bool {
    OPERATOR_SUITES.contains(&(subject, EXPERTS))
}

pub fn is_quantized(subject: &str) -> bool {
    OPERATOR_SUITES.contains(&(subject, QUANTIZED))
}

/// A suite that times a whole engine has this before the name of its shape, and is a section of the workloads.
pub const MODEL: &str = "model-";

/// The suite that times vLLM with our plug-in against vLLM without it.
pub const PLUGIN: &str = "vllm";

/// The suite whose peer is our own default mode, and whose speed-up is of throughput.
pub const INVARIANT: &str = "invariant";

pub fn times_an_engine(suite: &str) -> bool {
    suite.starts_with(MODEL) || [PLUGIN, INVARIANT].contains(&suite)
}

/// Every suite that has peers.
pub fn suites() -> Vec<String> {
    let models = workloads::sections().into_iter().filter(|section| section.starts_with(MODEL));
    OPERATOR_SUITES
        .iter()
        .map(|suite| suite.0.to_owned())
        .chain(models)
        .chain([PLUGIN, INVARIANT].map(str::to_owned))
        .collect()
}

/// Those of `areas` that a record depends on. Unless it is known to be narrower, it depends on every operator.
pub fn measures(level: Level, subject: &str, areas: &BTreeMap<String, String>) -> Vec<String> {
    let select = |kinds: &[&str], topics: Option<&[&str]>| -> Vec<String> {
        let is_chosen = |area: &&String| {
            let Some((kind, name)) = area.split_once('/') else { return kinds.contains(&area.as_str()) };
            let is_about = |&topic: &&str| name == topic || kind == "images" && is_named_for(name, topic);
            kinds.contains(&kind) && topics.is_none_or(|topics| topics.iter().any(is_about))
        };
        areas.keys().filter(is_chosen).cloned().collect()
    };
    let library_and = |kinds: &[&str], topics| select(&[&["library", "images"], kinds].concat(), topics);
    let suite = OPERATOR_SUITES.iter().find(|suite| suite.0 == subject).map(|suite| suite.1);
    match (level, subject) {
        (Level::Performance, _) if suite.is_some() => library_and(&["python", "peers", "workloads"], suite),
        (Level::Performance, _) if subject.starts_with(MODEL) || subject == INVARIANT => {
            [library_and(&["engine"], None), select(&["peers", "workloads"], Some(&["model", subject]))].concat()
        }
        (Level::Performance, PLUGIN) => {
            [library_and(&["python", "integrations"], None), select(&["peers", "workloads"], Some(&["model"]))].concat()
        }
        (Level::Performance, "attention-range" | "prefill-variants") => {
            library_and(&["method", "gates", "workloads"], Some(&["attention", "gemm"]))
        }
        (Level::Performance, "gemm-prefill") => library_and(&["method", "gates", "workloads"], Some(&["gemm"])),
        (Level::Performance, _) => library_and(&["method", "gates", "workloads", "python", "peers", "engine"], None),
        (_, "gates") | (Level::Device | Level::Lifecycle | Level::Sanitizer, _) => {
            library_and(&["method", "gates"], None)
        }
        (Level::Host, "planted-faults") => library_and(&["method", "gates", "faults", "emulator"], None),
        (Level::Host, "cpu-attention") => library_and(&["python", "reference"], None),
        (Level::Host, _) => library_and(&["engine", "reference"], None),
        (Level::Graph, _) => library_and(&["method", "gates", "engine"], None),
        (Level::Engine, "transformers") => library_and(&["python", "transformers"], Some(&["attention"])),
        (Level::Engine, "candle" | "mistralrs") => {
            library_and(&["integrations"], Some(&["attention", "gemm", "pointwise", "norm"]))
        }
        (Level::Engine, _) if subject.starts_with("invariance-") => library_and(&["engine"], None),
        (Level::Engine, _) if ["greedy", "load-speed"].contains(&subject) || subject.starts_with("logits") => {
            library_and(&["engine", "reference"], None)
        }
        (Level::Engine, _) => library_and(&["engine", "reference", "python", "pytorch", "integrations"], None),
        (Level::Serving, "load-vllm") => {
            let topics = ["model", "model-qwen3.5-35b-a3b-fp8"];
            [library_and(&["engine", "server"], None), select(&["peers", "workloads"], Some(&topics))].concat()
        }
        (Level::Serving, _) => library_and(&["engine", "server"], None),
    }
}

/// Replaces the images among `measures` with those that hold the `launched` kernels. If none does, the launches were
/// not seen, and the record keeps every image of its topics.
pub fn keep_launched(
    measures: &mut Vec<String>,
    launched: &BTreeSet<String>,
    areas: &BTreeMap<String, String>,
) -> Result<()> {
    let images = coverage::images_of(launched)?.into_iter().map(|name| format!("images/{name}"));
    let images: Vec<_> = images.filter(|area| areas.contains_key(area)).collect();
    if !images.is_empty() {
        measures.retain(|area| !area.starts_with("images/"));
        measures.extend(images);
    }
    Ok(())
}

#[cfg(test)]
mod tests;
