//! `wustite doctor`.

use std::io::Write;

use anyhow::Result;
use wustite::Device;

use crate::setup::describe;

pub fn run() -> Result<()> {
    let mut out = std::io::stdout().lock();
    writeln!(out, "wustite:  {}", env!("CARGO_PKG_VERSION"))?;
    let gpus: Vec<_> = match Device::cuda_count() {
        Ok(count) => (0..count).map(Device::cuda).collect(),
        Err(error) => {
            writeln!(out, "driver:   {error}")?;
            Vec::new()
        }
    };
    if let Some(version) = gpus.iter().flatten().map(|gpu| gpu.info().driver_version).next() {
        writeln!(out, "driver:   supports CUDA {}.{}", version / 1000, version % 1000 / 10)?;
    }
    for (ordinal, gpu) in gpus.iter().enumerate() {
        writeln!(out, "cuda:{ordinal}:   {}", gpu.as_ref().map_or_else(ToString::to_string, details))?;
    }
    match wustite::gemm::cublaslt() {
        Ok(found) => writeln!(out, "cuBLASLt: version {} at {}", found.version, found.path.display())?,
        Err(error) => writeln!(out, "cuBLASLt: {error}")?,
    }
    let chosen = gpus.into_iter().next().and_then(Result::ok).unwrap_or_else(Device::cpu);
    Ok(writeln!(out, "runs on:  {}", describe(&chosen))?)
}

fn details(gpu: &Device) -> String {
    let info = gpu.info();
    let (major, minor) = info.compute_capability;
    let free = gpu.free_memory().ok().flatten().unwrap_or(0);
    let kernels = info.kernel_set.map_or("no".into(), |set| set.to_string());
    format!(
        "{}, sm_{major}{minor}, {} multiprocessors, {} of {} MiB free, {kernels} kernels",
        info.name,
        info.multiprocessors,
        free >> 20,
        info.total_memory >> 20
    )
}
