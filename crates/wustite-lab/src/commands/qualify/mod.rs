//! `wustite-lab qualify`.

mod gates;
mod programs;
mod sanitizer;
mod speed;

use std::panic::resume_unwind;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use wustite::KernelSet;

use crate::evidence::{Build, Record};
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
    /// How long one group of gates may take under one sanitizer before it counts as failed.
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
    /// True if it times something, or fills the machine. The other stages share the GPU, before any of these starts.
    needs_idle_gpu: bool,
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
    let mut stages = Vec::from(gates::stages());
    stages.extend(speed::stages());
    stages.extend(programs::stages());
    // It fills every core by itself, and its long kernels would hold up each wait of the other parts.
    stages.push(Stage {
        level: Level::Sanitizer,
        subjects: sanitizer::subjects(),
        needs_idle_gpu: true,
        run: sanitizer::run,
    });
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

/// Whether the untimed parts fit on the GPU together. It is asked once, before any has started. Alone, each needs no
/// more than 20 GB.
static HAS_ROOM: LazyLock<bool> = LazyLock::new(|| {
    let free = Target::Gpu.open().and_then(|gpu| gpu.free_memory());
    free.ok().flatten().is_none_or(|bytes| bytes >= 70 << 30)
});

/// Gives each job a thread, if there is room. They only wait for other processes, so they stay out of the pool of workers.
fn side_by_side<J: Send, R: Send>(jobs: impl IntoIterator<Item = J>, run: impl Fn(J) -> R + Sync) -> Vec<R> {
    let run = &run;
    if !*HAS_ROOM {
        return jobs.into_iter().map(run).collect();
    }
    std::thread::scope(|threads| {
        let started: Vec<_> = jobs.into_iter().map(|job| threads.spawn(move || run(job))).collect();
        started.into_iter().map(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic))).collect()
    })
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

        let started = Instant::now();
        let run = |Stage { level, subjects, run, .. }| {
            let (name, mut keeper) =
                (format!("{level}: {}", subjects.join(", ")), Keeper { folder: &self.out, failed: 0 });
            println!("\n[at {} s] {name}", started.elapsed().as_secs());
            // One part's missing tool must not cost the others their records.
            let missing = run(self, level, &subjects, &mut keeper).err().map(|error| format!("{name} ({error:#})"));
            let end = missing.as_ref().map_or(format!("ended: {name}"), |part| format!("not run: {part}"));
            println!("[at {} s] {end}", started.elapsed().as_secs());
            (keeper.failed, missing)
        };
        let (alone, together): (Vec<_>, Vec<_>) = stages.into_iter().partition(|stage| stage.needs_idle_gpu);
        let (mut failed, mut missing) = (0, 0);
        let ends: Vec<_> = side_by_side(together, run).into_iter().chain(alone.into_iter().map(run)).collect();
        println!("\nfinished in {} s", started.elapsed().as_secs());
        for (failures, not_run) in ends {
            failed += failures;
            if let Some(part) = not_run {
                println!("not run: {part}");
                missing += 1;
            }
        }
        ensure!(failed + missing == 0, "{failed} checks failed, and {missing} stages did not run");
        Ok(())
    }
}
