//! Runs mistral.rs's Qwen2, through its own scheduler and KV cache.
//!
//! Built without features, it is the stock engine, and writes a checkpoint and its results to the folder named. Built
//! with `wustite`, it compares itself with that folder, times both GEMVs, and writes checks and figures as JSON.

#[cfg(not(feature = "wustite"))]
mod checkpoint;
#[cfg(feature = "wustite")]
#[path = "../../../candle/qwen3/src/compare.rs"]
mod compare;
#[cfg(feature = "wustite")]
mod gemv;
mod requests;

use std::path::PathBuf;

use anyhow::{Context, Result};
use candle_core::Device;
use mistralrs::ModelDType;

/// Small, because mistral.rs samples on the host, which would hide the model's time.
const VOCABULARY: usize = 4096;
const STOCK: &str = "stock.results";

#[cfg(not(feature = "wustite"))]
#[tokio::main]
async fn main() -> Result<()> {
    let folder = PathBuf::from(std::env::args().nth(1).context("usage: wustite-mistralrs-check FOLDER")?);
    checkpoint::write(&folder, &Device::new_cuda(0)?)?;
    let (exact, _) = requests::run(&folder, ModelDType::F32).await?;
    let (stock, rate) = requests::run(&folder, ModelDType::BF16).await?;
    let results = [("exact", exact), ("stock", stock), ("rate", candle_core::Tensor::new(rate, &Device::Cpu)?)];
    Ok(candle_core::safetensors::save(&results.into(), folder.join(STOCK))?)
}

#[cfg(feature = "wustite")]
#[tokio::main]
async fn main() -> Result<()> {
    let paths = std::env::args().nth(1).map(PathBuf::from).zip(std::env::args().nth(2));
    let (folder, json) = paths.context("usage: wustite-mistralrs-check FOLDER RECORD.json")?;
    let (logits, rate) = requests::run(&folder, ModelDType::BF16).await?;
    let mut record = compare::with_stock(&folder.join(STOCK), &logits, rate)?;
    gemv::add_to(&mut record, &Device::new_cuda(0)?)?;
    compare::finish(&record, &json)
}
