//! The sanitizer matrix: each family's device gates, in each kernel set, under each of Compute Sanitizer's tools.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::mpsc;
use std::time::Instant;

use anyhow::{Context, Result};

use super::{Args, Keeper, kernel_sets};
use crate::commands::gates::Shard;
use crate::evidence::{CommandResult, Record, Results, first_line};
use crate::families;
use crate::harness::{Level, Outcome, Target, coverage};

/// The slowest first, so that its cells start first.
const TOOLS: [&str; 4] = ["racecheck", "memcheck", "synccheck", "initcheck"];
/// Gates with this in their name run another vendor's kernels. What the tools say of those is recorded, not judged.
const VENDOR: &str = "cublaslt";
const SHOWN_LINES: usize = 12;

pub fn subjects() -> Vec<String> {
    [VENDOR].into_iter().chain(TOOLS).map(str::to_owned).collect()
}

/// The gates that one process runs. racecheck would take minutes over the whole of a large family.
#[derive(Clone)]
struct Group {
    target: Target,
    family: String,
    shard: Shard,
}

impl Group {
    fn name(&self) -> String {
        if self.shard == Shard::WHOLE { self.family.clone() } else { format!("{} {}", self.family, self.shard) }
    }

    /// Of `wustite-lab`.
    fn arguments(&self) -> String {
        let Self { target, family, shard } = self;
        let selection = if family == VENDOR { VENDOR.to_owned() } else { format!("{family}/ --skip {VENDOR}") };
        format!("gates {selection} --shard {shard} --on {target} --level device --small")
    }
}

/// The largest families first, since they take longest.
fn groups(targets: &[Target]) -> Vec<Group> {
    let mut groups = Vec::new();
    for &target in targets {
        let mut sizes = BTreeMap::<String, usize>::new();
        for gate in families::gates() {
            if gate.level_on(target, false) == Some(Level::Device) && !gate.name.contains(VENDOR) {
                *sizes.entry(gate.family().to_owned()).or_default() += 1;
            }
        }
        for (family, size) in sizes {
            groups.extend(Shard::for_gates(size).map(|shard| Group { target, family: family.clone(), shard }));
        }
    }
    groups.sort_by_key(|group| Reverse(group.shard.count));
    groups
}

/// The program, and its version.
fn find() -> Result<(PathBuf, String)> {
    let home = std::env::var_os("CUDA_HOME").map_or_else(|| "/usr/local/cuda".into(), PathBuf::from);
    let versioned =
        |path: PathBuf| first_line(Command::new(&path).arg("--version"), "Version").map(|line| (path, line));
    let found = ["compute-sanitizer".into(), home.join("bin/compute-sanitizer")].into_iter().find_map(versioned);
    found.context("`compute-sanitizer`, from the CUDA toolkit, is neither on the PATH nor under CUDA_HOME")
}

struct Cell {
    command: String,
    summary: String,
    outcome: Outcome,
}

fn run_cell(sanitizer: &Path, seconds: u32, tool: &str, group: &Group) -> Result<Cell> {
    let (started, options) = (Instant::now(), ["--tool", tool, "--error-exitcode", "1"]);
    let (name, target, arguments) = (group.name(), group.target, group.arguments());
    // `timeout` ends the sanitizer's child too.
    let mut command = Command::new("timeout");
    command.args(["--kill-after=2", &seconds.to_string()]).arg(sanitizer).args(options);
    let json = tempfile::NamedTempFile::new()?;
    let output =
        command.arg(std::env::current_exe()?).args(arguments.split(' ')).arg("--json").arg(json.path()).output()?;
    // Gates that were cut short wrote nothing, and fail below.
    let gates: Vec<Outcome> = serde_json::from_slice(&std::fs::read(json.path())?).unwrap_or_default();
    let text = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes)).concat();
    let summary = text
        .lines()
        .rfind(|line| line.contains("SUMMARY"))
        .unwrap_or(if output.status.code() == Some(124) { "out of time" } else { "no summary" })
        .trim_start_matches(['=', ' ']);
    let findings: Vec<_> = text.lines().filter(|line| !line.starts_with("ok ")).take(SHOWN_LINES).collect();
    // Racecheck's warnings do not change its exit status.
    let clean = output.status.success() && summary.contains("SUMMARY: 0 ");
    println!(
        "{:7}{tool:11}{target:14}{name:14}{:5.1} s  {summary}",
        if clean { "ok" } else { "FOUND" },
        started.elapsed().as_secs_f64()
    );
    let outcome = Outcome {
        name,
        level: Level::Sanitizer,
        target: target.to_string(),
        failure: (!clean).then(|| format!("{summary}\n{}", findings.join("\n"))),
        seconds: started.elapsed().as_secs_f64().round(),
        cases: gates.iter().map(|gate| gate.name.clone()).collect(),
        checks: Vec::new(),
        kernels: gates.into_iter().flat_map(|gate| gate.kernels).collect(),
    };
    let command = format!("compute-sanitizer {} wustite-lab {arguments}", options.join(" "));
    Ok(Cell { command, summary: summary.to_owned(), outcome })
}

pub fn run(args: &Args, level: Level, subjects: &[String], keeper: &mut Keeper<'_>) -> Result<()> {
    let ((sanitizer, version), targets) = (find()?, kernel_sets()?);
    let vendors = Group { target: targets[0], family: VENDOR.to_owned(), shard: Shard::WHOLE };
    let start = |tool: &str, group: Group| {
        let (sender, receiver) = mpsc::channel();
        let (sanitizer, seconds, tool) = (sanitizer.clone(), args.sanitizer_limit, tool.to_owned());
        rayon::spawn_fifo(move || _ = sender.send(run_cell(&sanitizer, seconds, &tool, &group)));
        receiver
    };
    // All in one queue, or each tool would wait for its slowest family.
    let queued = subjects.iter().map(|subject| match subject.as_str() {
        VENDOR => TOOLS.map(|tool| start(tool, vendors.clone())).into(),
        tool => groups(&targets).into_iter().map(|group| start(tool, group)).collect(),
    });
    for (subject, cells) in subjects.iter().zip(queued.collect::<Vec<Vec<_>>>()) {
        let mut record = Record::begin(level, subject, true)?;
        record.tools.insert("compute-sanitizer".to_owned(), version.clone());
        record.method = "Every small device gate, a few in each process, with no suppressions.".to_owned();
        let cells = cells.into_iter().map(|cell| cell.recv()?).collect::<Result<Vec<_>>>()?;
        record.commands = cells.iter().map(|cell| cell.command.clone()).collect();
        if subject == VENDOR {
            let figures = TOOLS.iter().zip(&cells).map(|(&tool, cell)| (tool.to_owned(), cell.summary.as_str().into()));
            let outcomes = serde_json::to_value(cells.iter().map(|cell| &cell.outcome).collect::<Vec<_>>())?;
            let data = [("cells".to_owned(), outcomes)].into_iter().collect();
            record.results =
                Results::Command(CommandResult { figures: figures.collect(), data, ..CommandResult::default() });
            record.excluded.push(
                "Anything about cuBLASLt's own kernels: the sanitizers' words on them are only recorded.".to_owned(),
            );
        } else {
            let mut outcomes: Vec<_> = cells.into_iter().map(|cell| cell.outcome).collect();
            for &target in &targets {
                outcomes.push(coverage::every_kernel(level, target, &outcomes)?);
            }
            outcomes.iter().filter_map(|outcome| outcome.failure.as_ref()).for_each(|failure| println!("{failure}"));
            record.results = Results::Gates(outcomes);
            record.accepted.push(format!("{subject} finds nothing in the listed gates."));
            record.excluded.extend([
                "Sanitizer runs of full-size cases, and of lifecycle and graph gates.",
                "Reads of global memory that only its allocation has written: tensors start as zeros, which initcheck accepts.",
            ].map(str::to_owned));
        }
        keeper.keep(record)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use clap::{Args as _, FromArgMatches};

    use super::*;
    use crate::commands::gates;

    #[test]
    fn the_groups_hold_each_gate_once() -> Result<()> {
        let selected = |arguments: &str, target| -> Result<Vec<String>> {
            let command = gates::Args::augment_args(clap::Command::new("gates"));
            let args = gates::Args::from_arg_matches(&command.try_get_matches_from(arguments.split(' '))?)?;
            Ok(args.selected(target).into_iter().map(|gate| gate.name).collect())
        };
        for target in [Target::Gpu, Target::GpuPortable] {
            let mut grouped = Vec::new();
            for group in groups(&[target]) {
                let names = selected(&group.arguments(), target)?;
                assert!((1..=Shard::MOST_GATES).contains(&names.len()), "{} has {names:?}", group.name());
                grouped.extend(names);
            }
            let mut all = selected("gates --skip cublaslt --level device --small", target)?;
            grouped.sort();
            all.sort();
            assert_eq!(grouped, all);
        }
        Ok(())
    }
}
