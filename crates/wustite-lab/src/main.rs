//! The `wustite-lab` program.

use std::process::ExitCode;

use clap::Parser;
use wustite_lab::commands::{attention_range, bench, folding, gates, qualify, record, report};

/// Checks and times Wustite's operators.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Check every claim on this GPU, and write the records.
    Qualify(qualify::Args),
    /// Check the records, say which are current, and write the docs from them.
    Report(report::Args),
    /// Run any command that writes JSON results, and make a record of it.
    Record(record::Args),
    /// Hold the operators against their oracles.
    Gates(gates::Args),
    /// Time the workloads on a GPU.
    Bench(bench::Args),
    /// Time attention between and beyond the workloads, against the card's ceilings.
    AttentionRange(attention_range::Args),
    /// Run the engine on a GPU with graph folding off and on.
    Folding(folding::Args),
}

fn main() -> ExitCode {
    // SAFETY: no other thread runs yet. A reader that has gone, such as `head`, then ends the program with no panic.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
    wustite_lab::families::runtime::lose_device_if_asked();
    let result = match Command::parse() {
        Command::Qualify(args) => args.run(),
        Command::Report(args) => args.run(),
        Command::Record(args) => args.run(),
        Command::Gates(args) => args.run(),
        Command::Bench(args) => args.run(),
        Command::AttentionRange(args) => args.run(),
        Command::Folding(args) => args.run(),
    };
    if let Err(error) = &result {
        eprintln!("error: {error:#}");
    }
    ExitCode::from(result.is_err() as u8)
}
