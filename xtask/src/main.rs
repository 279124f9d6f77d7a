//! Turns the Rust kernels into the images that the library embeds. See `docs/building.md`.

mod canary;
mod compile;
mod image;
mod ptx;
mod ptxas;
mod tools;
mod workspace;

use std::io::Write;
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};

use compile::{Compiler, Set};
use image::Image;
use workspace::Workspace;

const USAGE: &str = "\
usage: cargo xtask kernels [FAMILY...] [--set hopper|portable] [--check]
           build the images in crates/wustite/images; with --check, rebuild and compare them
       cargo xtask sass FAMILY [ENTRY] [--set hopper|portable]
           print the machine code of the entry ENTRY, or of those whose name contains it
       cargo xtask clippy [FAMILY...] [--set hopper|portable]
           lint the device code

Each build leaves FAMILY.ptx and FAMILY.cubin in target/kernels/SET/.";

struct Options {
    names: Vec<String>,
    sets: Vec<Set>,
    check: bool,
}

impl Options {
    fn parse(mut arguments: impl Iterator<Item = String>) -> Result<Self> {
        let mut options = Self { names: Vec::new(), sets: Set::ALL.to_vec(), check: false };
        while let Some(argument) = arguments.next() {
            match argument.as_str() {
                "--check" => options.check = true,
                "--set" => {
                    let name = arguments.next().unwrap_or_default();
                    let set = Set::ALL.into_iter().find(|set| set.name() == name);
                    options.sets = vec![set.context("--set takes `hopper` or `portable`")?];
                }
                flag if flag.starts_with('-') => bail!("unknown option `{flag}`\n\n{USAGE}"),
                _ => options.names.push(argument),
            }
        }
        Ok(options)
    }
}

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let task = match arguments.next().as_deref() {
        Some("kernels") => kernels,
        Some("sass") => sass,
        Some("clippy") => clippy,
        None | Some("help" | "--help" | "-h") => {
            println!("{USAGE}");
            return Ok(());
        }
        Some(other) => bail!("unknown task `{other}`\n\n{USAGE}"),
    };
    task(&Workspace::locate(), &Options::parse(arguments)?)
}

fn kernels(workspace: &Workspace, options: &Options) -> Result<()> {
    let families = workspace.select_families(&options.names)?;
    let compiler = Compiler::new(workspace)?;
    if options.check {
        canary::check(&compiler)?;
    }
    let mut stale = Vec::new();
    for family in &families {
        for &set in &options.sets {
            let image = Image::build(&compiler, workspace, family, set)?;
            print!("{image}");
            image.ensure_clean()?;
            if !options.check {
                image.write(workspace)?;
            } else if !image.matches_committed(workspace) {
                stale.push(format!("{family} ({})", set.name()));
            }
        }
    }
    ensure!(stale.is_empty(), "images differ from their source: {}; run `cargo xtask kernels`", stale.join(", "));
    Ok(())
}

fn sass(workspace: &Workspace, options: &Options) -> Result<()> {
    let (family, wanted) = match options.names.as_slice() {
        [family] => (family, ""),
        [family, entry] => (family, entry.as_str()),
        _ => bail!("{USAGE}"),
    };
    workspace.select_families(std::slice::from_ref(family))?;
    // A kernel that spills is the one most worth reading, so its faults are only printed.
    let image = Image::build(&Compiler::new(workspace)?, workspace, family, options.sets[0])?;
    if let Err(faults) = image.ensure_clean() {
        eprintln!("warning: {faults}");
    }
    let listing = tools::disassemble(image.cubin_path())?;
    let sections: Vec<(&str, &str)> = listing
        .split("//--------------------- .text.")
        .skip(1)
        .filter_map(|section| Some((section.split_whitespace().next()?, section.split_once('\n')?.1)))
        .filter(|(name, _)| name.contains(wanted))
        .collect();
    ensure!(!sections.is_empty(), "family `{family}` has no entry whose name contains `{wanted}`");
    let exact = sections.iter().any(|(name, _)| *name == wanted);
    for (name, code) in sections.iter().filter(|(name, _)| !exact || *name == wanted) {
        // A closed pipe, as under `head`, is not an error.
        if write!(std::io::stdout(), "// {name}\n{code}").is_err() {
            break;
        }
    }
    Ok(())
}

fn clippy(workspace: &Workspace, options: &Options) -> Result<()> {
    let families = workspace.select_families(&options.names)?;
    let compiler = Compiler::new(workspace)?;
    for &set in &options.sets {
        for family in &families {
            compiler.clippy(family, set)?;
        }
    }
    Ok(())
}
