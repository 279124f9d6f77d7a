//! Runs candle-transformers' Qwen3, in the shape of Qwen3-0.6B with seeded random weights.
//!
//! Built without features, it is the stock engine, and writes its results to the file named. Built with `wustite`, it
//! compares itself with that file, and writes checks and figures as JSON to a second one.

#[cfg(feature = "wustite")]
mod compare;

use std::time::Instant;

use anyhow::{Context, Result};
use candle_core::{DType, Device, Shape, Tensor};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};
use candle_transformers::models::qwen3::{Config, ModelForCausalLM};

const SHAPE: &str = include_str!("../../../../tools/shapes/qwen3-0.6b.json");
const BATCH: usize = 4;
const PROMPT: usize = 512;
const STEPS: usize = 32;

/// Weights that BF16 holds exactly, so that F32 runs the same model.
struct RandomWeights;

impl SimpleBackend for RandomWeights {
    fn get(&self, shape: Shape, _: &str, _: Init, dtype: DType, device: &Device) -> candle_core::Result<Tensor> {
        let mean = if shape.rank() == 1 { 1f32 } else { 0.0 };
        Tensor::randn(mean, 0.02, shape, device)?.to_dtype(DType::BF16)?.to_dtype(dtype)
    }

    fn get_unchecked(&self, name: &str, _: DType, _: &Device) -> candle_core::Result<Tensor> {
        candle_core::bail!("the shape of {name} is unknown")
    }

    fn contains_tensor(&self, _: &str) -> bool {
        true
    }
}

/// The logits of a prompt and of each decode step after it, and the tokens per second of those steps.
fn run(device: &Device, dtype: DType) -> Result<(Tensor, f64)> {
    let mut config = serde_json::json!({ "attention_bias": false, "max_window_layers": 28, "rms_norm_eps": 1e-6,
        "use_sliding_window": false, "hidden_act": "silu" });
    config.as_object_mut().context("an object")?.append(&mut serde_json::from_str(SHAPE)?);
    let config: Config = serde_json::from_value(config)?;
    device.set_seed(1)?;
    let weights = VarBuilder::from_backend(Box::new(RandomWeights), dtype, device.clone());
    let mut model = ModelForCausalLM::new(&config, weights)?;
    let ids = (0..BATCH * (PROMPT + STEPS)).map(|index| (index * 7919 % config.vocab_size) as u32);
    let ids = Tensor::from_iter(ids, device)?.reshape((BATCH, ()))?;

    let (mut logits, mut rates) = (Vec::new(), Vec::new());
    for _ in 0..3 {
        model.clear_kv_cache();
        logits = vec![model.forward(&ids.narrow(1, 0, PROMPT)?.contiguous()?, 0)?];
        device.synchronize()?;
        let start = Instant::now();
        for position in PROMPT..PROMPT + STEPS {
            logits.push(model.forward(&ids.narrow(1, position, 1)?.contiguous()?, position)?);
        }
        device.synchronize()?;
        rates.push((BATCH * STEPS) as f64 / start.elapsed().as_secs_f64());
    }
    rates.sort_by(f64::total_cmp);
    Ok((Tensor::cat(&logits, 1)?.to_dtype(DType::F32)?, rates[1]))
}

#[cfg(not(feature = "wustite"))]
fn main() -> Result<()> {
    let path = std::env::args().nth(1).context("usage: wustite-candle-qwen3 STOCK.safetensors")?;
    let device = Device::new_cuda(0)?;
    let ((exact, _), (stock, rate)) = (run(&device, DType::F32)?, run(&device, DType::BF16)?);
    let results = [("exact", exact), ("stock", stock), ("rate", Tensor::new(rate, &device)?)];
    Ok(candle_core::safetensors::save(&results.into(), path)?)
}

#[cfg(feature = "wustite")]
fn main() -> Result<()> {
    let paths = std::env::args().nth(1).zip(std::env::args().nth(2));
    let (stock, json) = paths.context("usage: wustite-candle-qwen3 STOCK.safetensors RECORD.json")?;
    let (logits, rate) = run(&Device::new_cuda(0)?, DType::BF16)?;
    compare::finish(&compare::with_stock(stock.as_ref(), &logits, rate)?, &json)
}
