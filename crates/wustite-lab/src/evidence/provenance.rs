//! What ran, and on what.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use wustite::Device;

use super::sources::sha256;

/// The program that wrote a record, and the tree that it was built from.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Build {
    /// Empty outside a Git checkout.
    pub commit: String,
    /// Whether the tree was exactly that commit.
    pub clean: bool,
    pub toolchain: String,
    pub profile: String,
    /// By area, the lockfile and the kernel images included.
    pub sources: BTreeMap<String, String>,
    pub binary: String,
}

impl Build {
    pub fn of_this_program() -> Result<Self> {
        let sources = option_env!("WUSTITE_STAMP_SOURCES")
            .context("this build does not know its source; build it with --release, or with WUSTITE_STAMP=1")?;
        let fact = |value: Option<&str>| value.unwrap_or_default().to_owned();
        Ok(Self {
            commit: fact(option_env!("WUSTITE_STAMP_COMMIT")),
            clean: fact(option_env!("WUSTITE_STAMP_CLEAN")) == "true",
            toolchain: fact(option_env!("WUSTITE_STAMP_TOOLCHAIN")),
            profile: fact(option_env!("WUSTITE_STAMP_PROFILE")),
            sources: serde_json::from_str(sources)?,
            binary: digest_of_file(&std::env::current_exe()?)?,
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Gpu {
    pub name: String,
    pub multiprocessors: u32,
    /// The latest CUDA version that the driver supports.
    pub cuda: u32,
    /// From `nvidia-smi`, as are the readings. Empty without it.
    pub driver: String,
    pub readings: BTreeMap<String, String>,
}

impl Gpu {
    pub fn read() -> Result<Self> {
        const FIELDS: [&str; 6] =
            ["driver_version", "clocks.sm", "clocks.max.sm", "clocks.mem", "power.limit", "temperature.gpu"];
        let info = Device::cuda(0)?.info().clone();
        // `nvidia-smi` numbers every GPU, and CUDA only the visible ones.
        let visible = std::env::var("CUDA_VISIBLE_DEVICES").unwrap_or_default();
        let id = visible.split(',').next().filter(|id| !id.is_empty()).unwrap_or("0");
        let query = format!("--query-gpu={}", FIELDS.join(","));
        let line = first_line(Command::new("nvidia-smi").args([&query, "--format=csv,noheader", "-i", id]), "");
        let values = line.iter().flat_map(|line| line.split(", "));
        let mut readings: BTreeMap<_, _> =
            FIELDS.iter().zip(values).map(|(&k, v)| (k.to_owned(), v.to_owned())).collect();
        let driver = readings.remove(FIELDS[0]).unwrap_or_default();
        Ok(Self { name: info.name, multiprocessors: info.multiprocessors, cuda: info.driver_version, driver, readings })
    }
}

pub fn digest_of_file(path: &Path) -> Result<String> {
    Ok(sha256(&std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?))
}

/// The first line that a successful command prints with `word` in it.
pub fn first_line(command: &mut Command, word: &str) -> Option<String> {
    let output = command.output().ok().filter(|output| output.status.success())?;
    String::from_utf8_lossy(&output.stdout).lines().find(|line| line.contains(word)).map(str::to_owned)
}
