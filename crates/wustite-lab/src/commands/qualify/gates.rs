//! The gates of one level. They are shared out among processes, so that their oracles keep every core busy.

use std::collections::BTreeSet;
use std::process::Command;

use anyhow::Result;

use super::{Args, Keeper, Stage, kernel_sets, side_by_side};
use crate::commands::gates::Shard;
use crate::evidence::{Record, Results};
use crate::families;
use crate::harness::{Gate, Level, Outcome, Target, coverage};

pub fn stages() -> [Stage; 4] {
    // The lifecycle gates race streams against each other, which the time slices of other processes would blunt.
    [Level::Host, Level::Device, Level::Lifecycle, Level::Graph].map(|level| Stage {
        level,
        subjects: vec!["gates".to_owned()],
        needs_idle_gpu: level == Level::Lifecycle,
        run,
    })
}

/// A process that dies writes no outcomes, and counts as one failure.
fn run_shard(level: Level, targets: &str, family: &str, shard: Shard) -> Result<Vec<Outcome>> {
    let json = tempfile::NamedTempFile::new()?;
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["gates", &format!("{family}/"), "--level", &level.to_string(), "--on", targets]);
    let status = command.args(["--shard", &shard.to_string(), "--json"]).arg(json.path()).status()?;
    Ok(serde_json::from_slice(&std::fs::read(json.path())?).unwrap_or_else(|_| {
        vec![Outcome {
            name: format!("{family} {shard}"),
            level,
            target: targets.to_owned(),
            failure: Some(format!("its process gave no outcomes ({status})")),
            seconds: 0.0,
            cases: Vec::new(),
            checks: Vec::new(),
            kernels: BTreeSet::new(),
        }]
    }))
}

fn run(_: &Args, level: Level, _: &[String], keeper: &mut Keeper<'_>) -> Result<()> {
    let mut record = Record::begin(level, "gates", level != Level::Host)?;
    let on = if level == Level::Host { vec![Target::Cpu] } else { kernel_sets()? };
    let targets = on.iter().map(Target::to_string).collect::<Vec<_>>().join(",");
    record.commands.push(format!("wustite-lab gates --level {level} --on {targets}"));
    record.method = "Seeded cases, held against f64 oracles, with poisoned outputs between guard bytes.".to_owned();
    let claim = match level {
        Level::Host => "The CPU device meets the contract, and refuses bad arguments, in the listed cases.",
        Level::Device => "The kernels meet the contract, and write nothing else, in the listed cases.",
        Level::Lifecycle => "Work keeps its order and its memory, and streams survive failures, in the listed cases.",
        _ => "Replays recompute poisoned outputs, and return rejections, in the listed cases.",
    };
    record.accepted.push(claim.to_owned());
    record.excluded.push("Shapes and values outside the listed cases, and any other model of GPU.".to_owned());

    let mut gates = families::gates();
    gates.retain(|gate| on.iter().any(|&target| gate.level_on(target, true) == Some(level)));
    let families: BTreeSet<_> = gates.iter().map(Gate::family).collect();
    let shards = families.into_iter().flat_map(|family| {
        Shard::for_gates(gates.iter().filter(|gate| gate.family() == family).count()).map(move |shard| (family, shard))
    });
    let outcomes = side_by_side(shards, |(family, shard)| run_shard(level, &targets, family, shard));
    let mut outcomes = outcomes.into_iter().collect::<Result<Vec<_>>>()?.concat();
    for &target in on.iter().filter(|_| level == Level::Device) {
        let outcome = coverage::every_kernel(level, target, &outcomes)?;
        println!("{outcome}");
        outcomes.push(outcome);
    }
    record.results = Results::Gates(outcomes);
    keeper.keep(record)
}
