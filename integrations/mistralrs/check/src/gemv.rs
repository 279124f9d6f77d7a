//! mistral.rs's GEMV beside ours, by the method of the matched benchmarks.

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use serde_json::{Value, json};
use wustite::gemm::{GemmSpec, Weights};
use wustite::{Scope, Stream, View};

use crate::compare::{address, error};

const WORKLOADS: &str = include_str!("../../../../crates/wustite-lab/workloads.json");
/// Above 8 rows, mistral.rs calls cuBLAS.
const ROWS: [usize; 2] = [1, 8];
const COLD_BYTES: usize = 200_000_000;
const SAMPLES: usize = 9;
const MOST_ERROR: f32 = 1e-2;

unsafe extern "C" {
    /// From `mistralrs-quant`, whose public `gemv` also allocates its output, which would be timed too.
    fn launch_gemv_bf16(w: u64, x: u64, bias: u64, y: u64, m: i32, k: i32, rows: i32, has_bias: bool, stream: usize);
}

/// One backend's results for one shape.
#[derive(Default)]
struct Timed {
    error: f32,
    /// Microseconds for a call, in each order of the backends.
    orders: Vec<Vec<f64>>,
}

impl Timed {
    fn best_us(&self) -> f64 {
        let median = |samples: &Vec<f64>| {
            let mut sorted = samples.clone();
            sorted.sort_by(f64::total_cmp);
            sorted[SAMPLES / 2]
        };
        self.orders.iter().map(median).fold(f64::INFINITY, f64::min)
    }
}

/// Ours, and then theirs.
fn time(device: &Device, rows: usize, [outputs, inputs]: [usize; 2]) -> Result<[Timed; 2]> {
    let random = |height| Tensor::randn(0f32, 1.0, (height, inputs), device)?.to_dtype(DType::BF16);
    let copies = (COLD_BYTES / (2 * outputs * inputs) + 1).clamp(2, 64);
    let (x, weights) = (random(rows)?, (0..copies).map(|_| random(outputs)).collect::<Result<Vec<_>, _>>()?);
    let exact = x.to_dtype(DType::F32)?.matmul(&weights[0].to_dtype(DType::F32)?.t()?)?;
    let out = Tensor::zeros((rows, outputs), DType::BF16, device)?;

    let gpu = wustite_candle::device(device)?;
    // SAFETY: the tensors are whole allocations that outlive the graphs, and each stream is idle while the other works.
    let view = |tensor: &Tensor| unsafe {
        anyhow::Ok(View::from_raw(gpu, address(tensor)?, wustite::DType::BF16, tensor.dims(), tensor.stride())?)
    };
    let (x, y, weights) = (view(&x)?, view(&out)?, weights.iter().map(view).collect::<Result<Vec<_>>>()?);
    let gemm = GemmSpec::new(wustite::DType::BF16, rows, outputs, inputs).constant_weights(true).plan(gpu)?;
    let mut stream = Stream::new(gpu)?;
    let raw = stream.as_raw();
    let call = |s: &mut Scope<'_>, backend: usize, w: View<'_>| {
        if backend == 0 {
            return gemm.run(s, x, Weights::new(w), y);
        }
        let [m, k, rows] = [outputs, inputs, rows].map(|size| size as i32);
        // SAFETY: the three arrays are packed, and have these sizes.
        unsafe { launch_gemv_bf16(w.address(), x.address(), 0, y.address(), m, k, rows, false, raw) };
        Ok(())
    };

    let (mut results, calls) = (<[Timed; 2]>::default(), copies.max(8));
    for backend in [0, 1, 1, 0] {
        device.synchronize()?;
        stream.scope(|s| {
            s.fill_bytes(y, 0xff)?;
            call(s, backend, weights[0])
        })?;
        results[backend].error = error(&out, &exact)?;
        let graph = stream.capture(|s| (0..calls).try_for_each(|index| call(s, backend, weights[index % copies])))?;
        stream.scope(|s| s.replay(&graph))?;
        let sample = |_| Ok((stream.time(|s| s.replay(&graph))?.as_secs_f64() * 1e9 / calls as f64).round() / 1e3);
        results[backend].orders.push((0..SAMPLES).map(sample).collect::<Result<_>>()?);
    }
    Ok(results)
}

/// Adds a figure and the samples for each of Qwen2.5-1.5B's shapes.
pub fn add_to(record: &mut Value, device: &Device) -> Result<()> {
    let workloads: Value = serde_json::from_str(WORKLOADS)?;
    let shapes: Vec<[usize; 2]> = serde_json::from_value(workloads["gemm"]["qwen2.5-1.5b"].clone())?;
    let mut accurate = true;
    for (rows, shape @ [outputs, inputs]) in ROWS.into_iter().flat_map(|rows| shapes.iter().map(move |&s| (rows, s))) {
        let ([ours, theirs], name) = (time(device, rows, shape)?, format!("GEMV {rows}x{outputs}x{inputs}"));
        accurate &= ours.error <= MOST_ERROR && theirs.error <= MOST_ERROR;
        let (ours_us, theirs_us) = (ours.best_us(), theirs.best_us());
        record["figures"][&name] =
            format!("{ours_us:.1} µs, against its {theirs_us:.1} µs: {:.2}×", theirs_us / ours_us).into();
        record["samples"][&name] = json!({ "wustite": ours.orders, "mistralrs": theirs.orders });
    }
    record["checks"]["both GEMVs agree with F32"] = accurate.into();
    Ok(())
}
