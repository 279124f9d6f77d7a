//! A run on Wustite's attention, beside the stock engine's. The check of mistral.rs has this file too.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use candle_core::cuda::CudaStorageSlice;
use candle_core::cuda::cudarc::driver::DevicePtr;
use candle_core::{D, DType, Device, Storage, Tensor};
use candle_flash_attn as flash;
use serde_json::{Value, json};

/// The largest relative L2 error of a row.
pub fn error(found: &Tensor, exact: &Tensor) -> Result<f32> {
    let norm = |rows: &Tensor| rows.sqr()?.sum(D::Minus1)?.sqrt();
    let errors = (norm(&(found.to_dtype(DType::F32)? - exact)?)? / norm(exact)?)?;
    Ok(errors.flatten_all()?.to_vec1::<f32>()?.into_iter().map(f32::abs).max_by(f32::total_cmp).unwrap_or(f32::NAN))
}

pub fn address(tensor: &Tensor) -> Result<u64> {
    let (storage, _) = tensor.storage_and_layout();
    let Storage::Cuda(storage) = &*storage else { bail!("not on a GPU") };
    let CudaStorageSlice::BF16(slice) = &storage.slice else { bail!("not BF16") };
    Ok(slice.device_ptr(slice.stream()).0)
}

/// Checks and figures, for the `logits` and tokens per second of the model that has just run.
pub fn with_stock(stock: &Path, logits: &Tensor, rate: f64) -> Result<Value> {
    let stock = candle_core::safetensors::load(stock, logits.device())
        .with_context(|| format!("cannot read {}", stock.display()))?;
    let get = |name| stock.get(name).with_context(|| format!("the stock results have no `{name}`"));
    let (ours, theirs, counters) =
        (error(logits, get("exact")?)?, error(get("stock")?, get("exact")?)?, flash::counters());

    let mut checks = BTreeMap::from([
        ("the engine's own model called our attention", counters.calls > 0),
        ("the adapter copied nothing", counters.copies == 0),
        ("logits are about as near to F32 as the stock engine's", ours <= 1.5 * theirs),
    ]);
    let (in_place, accurate) = direct_calls(&Device::new_cuda(0)?)?;
    checks.extend([("the addresses were candle's own", in_place), ("every way to describe a batch agrees", accurate)]);
    let on_own_stream = std::thread::spawn(|| direct_calls(&Device::new_cuda_with_stream(0)?)).join();
    checks.insert("so does another thread, on its own stream", matches!(on_own_stream, Ok(Ok((true, true)))));
    let round = |value: f64| (value * 1e4).round() / 1e4;
    Ok(json!({
        "checks": checks,
        "figures": {
            "attention calls": counters.calls,
            "logit error, wustite": round(ours.into()),
            "logit error, stock": round(theirs.into()),
            "tokens/s, wustite": rate.round(),
            "tokens/s, stock": get("rate")?.to_scalar::<f64>()?.round(),
        },
        "excluded": ["Speed against the real `candle-flash-attn`: the stock engine has its standard attention."],
    }))
}

/// Prints and writes `record`, and fails if one of its checks does.
pub fn finish(record: &Value, json: &str) -> Result<()> {
    println!("{:#}\n{:#}", record["checks"], record["figures"]);
    std::fs::write(json, format!("{record}\n")).with_context(|| format!("cannot write {json}"))?;
    let checks = record["checks"].as_object().context("there are no checks")?;
    ensure!(checks.values().all(|holds| holds == true), "a check failed");
    Ok(())
}

/// Two requests of 5 queries and 32 keys, with a window of 9 and a soft cap, as a dense, a ragged and a paged batch.
/// Returns whether they were read in place, and whether they equal candle's own operators in F32.
fn direct_calls(device: &Device) -> Result<(bool, bool)> {
    let (scale, left, right, cap) = (0.125, Some(9), Some(0), 2.0);
    let random = |length| Tensor::randn(0f32, 1.0, (2, length, 2, 64), device)?.to_dtype(DType::BF16);
    let (q, k, v) = (random(5)?, random(32)?, random(32)?);

    let by_head = |tensor: &Tensor| tensor.to_dtype(DType::F32)?.transpose(1, 2)?.contiguous();
    let logits = ((by_head(&q)?.matmul(&by_head(&k)?.t()?)? * f64::from(scale / cap))?.tanh()? * f64::from(cap))?;
    let hidden =
        (27..32).flat_map(|own| (0..32).map(move |key| if (own - 9..=own).contains(&key) { 0f32 } else { -1e9 }));
    let logits = logits.broadcast_add(&Tensor::from_iter(hidden, device)?.reshape((5, 32))?)?;
    let exact = candle_nn::ops::softmax_last_dim(&logits)?.matmul(&by_head(&v)?)?.transpose(1, 2)?.flatten_to(1)?;

    let dense = flash::flash_attn_alibi_windowed_softcap(&q, &k, &v, None, scale, left, right, cap)?.flatten_to(1)?;
    let in_place = flash::counters().addresses == [address(&q)?, address(&k)?, address(&v)?];
    let (q, k, v) = (q.flatten_to(1)?, k.flatten_to(1)?, v.flatten_to(1)?);
    let (queries, keys) = (Tensor::new(&[0u32, 5, 10], device)?, Tensor::new(&[0u32, 32, 64], device)?);
    let ragged = flash::flash_attn_varlen_alibi_windowed_softcap(
        &q, &k, &v, None, &queries, &keys, 5, 32, scale, left, right, cap,
    )?;
    let (k, v, table) =
        (k.reshape((4, 16, 2, 64))?, v.reshape((4, 16, 2, 64))?, Tensor::new(&[[0u32, 1], [2, 3]], device)?);
    let paged = flash::flash_attn_varlen_paged_windowed(
        &q,
        &k,
        &v,
        &queries,
        &keys,
        &table,
        None,
        5,
        32,
        scale,
        left,
        right,
        16,
        Some(cap),
    )?;
    let errors = [error(&dense, &exact)?, error(&ragged, &exact)?, error(&paged, &exact)?];
    Ok((in_place, errors.iter().all(|&error| error < 1e-2)))
}
