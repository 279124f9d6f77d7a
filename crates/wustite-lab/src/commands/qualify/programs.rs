//! The parts that are commands of their own.

use std::path::Path;

use anyhow::{Result, ensure};

use super::{Args, Keeper, Stage};
use crate::commands::record;
use crate::harness::Level;

/// Scripts are found from the current folder, which is the checkout.
const COMMANDS: &[(Level, &str, &str)] = &[
    (Level::Performance, "attention-range", "{lab} attention-range --json {json}"),
    (Level::Performance, "prefill-variants", "{lab} bench prefill-variants/ --json {json}"),
    (Level::Performance, "gemm-prefill", "{lab} bench tiled/ --json {json}"),
    (Level::Graph, "folding", "{lab} folding --program {wustite} --json {json}"),
    (
        Level::Engine,
        "logits",
        "{python} tools/reference/logits.py {wustite} families tools/shapes/qwen3-0.6b.json --device cuda --json {json}",
    ),
    (Level::Engine, "greedy", "{python} tools/reference/greedy.py {wustite} --device cuda --json {json}"),
    (Level::Engine, "transformers", "{python} bindings/python/qualify.py --json {json}"),
    (
        Level::Engine,
        "invariance-dense",
        "{wustite} check-invariance --model tools/shapes/qwen3-8b.json --layers 4 --device cuda --json {json}",
    ),
    (
        Level::Engine,
        "invariance-experts",
        "{wustite} check-invariance --model tools/shapes/qwen3-30b-a3b-fp8.json --layers 4 --device cuda --json {json}",
    ),
    (
        Level::Engine,
        "invariance-hybrid",
        "{wustite} check-invariance --model tools/shapes/qwen3.5-35b-a3b-fp8.json --layers 4 --device cuda --json {json}",
    ),
    (
        Level::Engine,
        "invariance-windows",
        "{wustite} check-invariance --model tools/shapes/gpt-oss-20b.json --layers 4 --kv-cache-dtype fp8 --device cuda --json {json}",
    ),
    (
        Level::Engine,
        "load-speed",
        "{python} tools/reference/load_speed.py {wustite} tools/shapes/qwen3.5-35b-a3b-fp8.json --layers 12 --json {json}",
    ),
    (Level::Serving, "load", "{python} tools/serving/load.py {wustite} tools/shapes/qwen3-8b.json --json {json}"),
    (
        Level::Serving,
        "load-vllm",
        "{python} tools/serving/load.py {wustite} tools/shapes/qwen3.5-35b-a3b-fp8.json --vllm {vllm} --json {json}",
    ),
    (
        Level::Serving,
        "options-cost",
        "{python} tools/serving/options_cost.py {wustite} tools/shapes/qwen3-8b.json --json {json}",
    ),
    (
        Level::Serving,
        "steady-state",
        "{python} tools/serving/steady.py {wustite} tools/shapes/qwen3-0.6b.json tools/shapes/qwen3-8b.json --json {json}",
    ),
];

pub fn stages() -> impl Iterator<Item = Stage> {
    COMMANDS.iter().map(|&(level, subject, _)| {
        let times_nothing = ["logits", "greedy"].contains(&subject) || subject.starts_with("invariance-");
        Stage { level, subjects: vec![subject.to_owned()], needs_idle_gpu: !times_nothing, run }
    })
}

fn run(args: &Args, level: Level, subjects: &[String], keeper: &mut Keeper<'_>) -> Result<()> {
    let word = |word| -> Result<String> {
        Ok(match word {
            "{lab}" => std::env::current_exe()?.display().to_string(),
            "{wustite}" => args.wustite()?.display().to_string(),
            "{python}" => args.python.display().to_string(),
            "{vllm}" => args.vllm.display().to_string(),
            other => String::from(other),
        })
    };
    for &(_, subject, command) in COMMANDS.iter().filter(|part| part.0 == level && subjects[0] == part.1) {
        for file in command.split(' ').filter(|word| word.ends_with(".py") || word.ends_with(".json")) {
            ensure!(Path::new(file).is_file(), "there is no {file}; run this part from the checkout");
        }
        let (subject, starts_vllm) = (subject.to_owned(), command.contains("{vllm}"));
        let mut command = command.split(' ').map(word).collect::<Result<Vec<_>>>()?;
        for (flag, path) in [("--wait-for", &args.wait_for), ("--vllm-caches", &args.vllm_caches)] {
            if let Some(path) = path.as_ref().filter(|_| starts_vllm) {
                command.extend([flag.to_owned(), path.display().to_string()]);
            }
        }
        keeper.keep(record::Args { level, subject, out: args.out.clone(), uses: Vec::new(), command }.measure()?)?;
    }
    Ok(())
}
