//! Requests whose every token is forced, so that two engines' logits can be compared step by step.

use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use mistralrs::{
    CustomLogitsProcessor, DeviceMapSetting, Model, ModelDType, NormalRequest, Request, RequestMessage, SamplingParams,
    TextModelBuilder,
};

use crate::VOCABULARY;

const BATCH: usize = 4;
const PROMPT: usize = 512;
const STEPS: usize = 32;

fn token(request: usize, position: usize) -> usize {
    (request * (PROMPT + STEPS) + position) * 7919 % (VOCABULARY - 1)
}

/// Keeps one request's logits, with the time that each came.
struct Forcer {
    request: usize,
    seen: Mutex<Vec<(Instant, Tensor)>>,
}

impl CustomLogitsProcessor for Forcer {
    fn apply(&self, logits: &Tensor, context: &[u32]) -> candle_core::Result<Tensor> {
        self.seen.lock().unwrap_or_else(PoisonError::into_inner).push((Instant::now(), logits.clone()));
        let mut forced = vec![0f32; VOCABULARY];
        forced[token(self.request, context.len())] = 100.0;
        Tensor::new(forced, logits.device())
    }
}

/// The logits of each prompt and of each decode step after it, and the tokens per second of those steps.
async fn run_batch(model: &Model) -> Result<(Tensor, f64)> {
    let (sender, mut responses) = tokio::sync::mpsc::channel(BATCH);
    let forcers: Vec<_> = (0..BATCH).map(|request| Arc::new(Forcer { request, seen: Mutex::default() })).collect();
    for (index, forcer) in forcers.iter().enumerate() {
        let prompt = RequestMessage::CompletionTokens((0..PROMPT).map(|at| token(index, at) as u32).collect());
        let sampling = SamplingParams { max_len: Some(1 + STEPS), ..SamplingParams::deterministic() };
        let mut request = NormalRequest::new_simple(prompt, sampling, sender.clone(), index, None, None);
        request.logits_processors = Some(vec![forcer.clone()]);
        model.inner().get_sender(None)?.send(Request::Normal(Box::new(request))).await?;
    }
    drop(sender);
    for _ in 0..BATCH {
        responses.recv().await.context("the engine stopped")?.as_result()?;
    }
    let seen = forcers.iter().flat_map(|forcer| forcer.seen.lock().unwrap_or_else(PoisonError::into_inner).clone());
    let (times, logits): (Vec<_>, Vec<_>) = seen.unzip();
    ensure!(logits.len() == BATCH * (1 + STEPS), "the engine sampled {} times", logits.len());
    // From when the last prompt is done, since the engine may start some requests before it has seen the others.
    let start = times.iter().step_by(1 + STEPS).max().context("no requests")?;
    let (end, decoded) = (times.iter().max().unwrap_or(start), times.iter().filter(|&time| time > start).count());
    let logits = Tensor::stack(&logits, 0)?.to_device(&Device::Cpu)?.to_dtype(DType::F32)?;
    Ok((logits, decoded as f64 / (*end - *start).as_secs_f64()))
}

/// Loads the checkpoint, and gives the median of three batches.
pub async fn run(folder: &Path, dtype: ModelDType) -> Result<(Tensor, f64)> {
    let builder = TextModelBuilder::new(folder.display()).with_dtype(dtype).with_prefix_cache_n(None);
    let model = builder.with_device_mapping(DeviceMapSetting::dummy()).build().await?;
    let mut batches = [run_batch(&model).await?, run_batch(&model).await?, run_batch(&model).await?];
    batches.sort_by(|a, b| a.1.total_cmp(&b.1));
    let [_, median, _] = batches;
    Ok(median)
}
