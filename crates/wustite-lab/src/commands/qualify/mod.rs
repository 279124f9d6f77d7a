//! `wustite-lab qualify`.

mod programs;
mod sanitizer;
mod speed;

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use wustite::KernelSet;

use super::gates;
use crate::evidence::{Build, Record, Results};
use crate::harness::{Level, Target};

#[derive(Clone, Debug, clap::Args)]
pub struct Args {
    /// Run only these parts, each a level or `level/subject`. `--list` names them.
    pub parts: Vec<String>,
    /// The folder for the records.
    #[arg(long, value_name = "DIR", default_value = "evidence")]
    pub out: PathBuf,
    /// A Python that has `wustite` and the peers.
    #[arg(long, value_name = "FILE", default_value = "python3")]
    pub python: PathBuf,
    /// The `wustite` program [default: the one beside this program].
    #[arg(long, value_name = "FILE")]
    pub program: Option<PathBuf>,
    /// The folder that vLLM is installed in.
    #[arg(long, value_name = "DIR", default_value = "vllm-peer")]
    pub vllm: PathBuf,
    /// Once vLLM's engine is warm, time it only when this file exists. Untimed work can run while it starts.
    #[arg(long, value_name = "FILE")]
    pub wait_for: Option<PathBuf>,
    /// Keep what vLLM's engine compiles in this folder, so that its next start is quicker.
    #[arg(long, value_name = "DIR")]
    pub vllm_caches: Option<PathBuf>,
    /// How long one family may take under one sanitizer before it counts as failed.
    #[arg(long, value_name = "SECONDS", default_value_t = 300)]
    pub sanitizer_limit: u32,
    /// Name the parts without running them.
    #[arg(long)]
    pub list: bool,
}

/// Parts that run together, and write a record each.
struct Stage {
    level: Level,
    subjects: Vec<String>,
    run: fn(&Args, Level, &[String], &mut Keeper<'_>) -> Result<()>,
}

/// Saves each record as soon as it is made, so that an interrupted run loses little.
struct Keeper<'a> {
    folder: &'a Path,
    failed: usize,
}

impl Keeper<'_> {
    fn keep(&mut self, mut record: Record) -> Result<()> {
        let (passed, failed) = record.results.counts();
        if failed > 0 {
            record.accepted.clear();
        }
        self.failed += failed;
        println!("{passed} passed, {failed} failed: {}", record.save(self.folder)?.display());
        Ok(())
    }
}

fn stages() -> Vec<Stage> {
    let gates = |level| Stage { level, subjects: vec!["gates".to_owned()], run: run_gates };
    let mut stages: Vec<_> = [Level::Host, Level::Device, Level::Lifecycle, Level::Graph].map(gates).into();
    stages.extend(speed::stages());
    stages.extend(programs::stages());
    stages.push(Stage { level: Level::Sanitizer, subjects: sanitizer::subjects(), run: sanitizer::run });
    stages
}

/// The level and subject of every part.
pub fn parts() -> Vec<(Level, String)> {
    let parts = |stage: Stage| stage.subjects.into_iter().map(move |subject| (stage.level, subject));
    stages().into_iter().flat_map(parts).collect()
}

/// A target for each kernel set that this GPU can run.
fn kernel_sets() -> Result<Vec<Target>> {
    Ok(match Target::Gpu.open()?.info().kernel_set {
        Some(KernelSet::Portable) => vec![Target::GpuPortable],
        _ => vec![Target::Gpu, Target::GpuPortable],
    })
}

fn run_gates(_: &Args, level: Level, _: &[String], keeper: &mut Keeper<'_>) -> Result<()> {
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
    record.results = Results::Gates(gates::Args { on, level: vec![level], ..gates::Args::default() }.outcomes()?);
    keeper.keep(record)
}

impl Args {
    /// The `wustite` program, which must exist.
    fn wustite(&self) -> Result<PathBuf> {
        let program = self.program.clone().unwrap_or(std::env::current_exe()?.with_file_name("wustite"));
        ensure!(program.is_file(), "there is no {}; see --program", program.display());
        Ok(program)
    }

    pub fn run(&self) -> Result<()> {
        let names = |level: Level, subject: &str| [level.to_string(), format!("{level}/{subject}")];
        for part in &self.parts {
            let known = parts().iter().any(|(level, subject)| names(*level, subject).contains(part));
            ensure!(known, "there is no part `{part}`; --list names them");
        }
        let mut stages = stages();
        for Stage { level, subjects, .. } in &mut stages {
            subjects.retain(|s| self.parts.is_empty() || names(*level, s).iter().any(|name| self.parts.contains(name)));
        }
        stages.retain(|stage| !stage.subjects.is_empty());
        if self.list {
            stages.iter().for_each(|s| s.subjects.iter().for_each(|subject| println!("{}/{subject}", s.level)));
            return Ok(());
        }
        Build::of_this_program()?;
        if stages.iter().any(|stage| stage.level != Level::Host) {
            Target::Gpu.open().context("only `qualify host` runs without a GPU")?;
        }
        std::fs::create_dir_all(&self.out).with_context(|| format!("cannot create {}", self.out.display()))?;

        let (mut keeper, mut missing, started) = (Keeper { folder: &self.out, failed: 0 }, Vec::new(), Instant::now());
        for (index, Stage { level, subjects, run }) in stages.iter().enumerate() {
            let name = format!("{level}: {}", subjects.join(", "));
            println!("\n[{}/{}, at {} s] {name}", index + 1, stages.len(), started.elapsed().as_secs());
            // One part's missing tool must not cost the others their records.
            if let Err(error) = run(self, *level, subjects, &mut keeper) {
                println!("not run: {error:#}");
                missing.push(format!("{name} ({error:#})"));
            }
        }
        println!("\nfinished in {} s", started.elapsed().as_secs());
        missing.iter().for_each(|part| println!("not run: {part}"));
        let (failed, missing) = (keeper.failed, missing.len());
        ensure!(failed + missing == 0, "{failed} checks failed, and {missing} stages did not run");
        Ok(())
    }
}
