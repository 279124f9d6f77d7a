//! The `wustite-lab` program.

use std::process::ExitCode;

use clap::Parser;
use wustite_lab::commands::{bench, gates};

/// Checks and times Wustite's operators.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Hold the operators against their oracles.
    Gates(gates::Args),
    /// Time the workloads on a GPU.
    Bench(bench::Args),
}

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Gates(args) => args.run(),
        Command::Bench(args) => args.run(),
    };
    if let Err(error) = &result {
        eprintln!("error: {error:#}");
    }
    ExitCode::from(result.is_err() as u8)
}
