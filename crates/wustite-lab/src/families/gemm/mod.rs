//! Linear layers and their fusions.

pub(super) mod checkpoint;
mod invariant;
mod invariant_timing;
mod packed;
mod packed_timing;
mod packing;
pub(super) mod persistent;

use std::fmt;

use rayon::prelude::*;
use wustite::gemm::{Gemm, GemmSpec, Provider, Tile, Weights};
use wustite::{Activation, DType, KernelSet, Scope, Tensor, View};

use self::checkpoint::Matrix;
use super::{activation, norm};
use crate::harness::accuracy::dot;
use crate::harness::{Bench, Context, Gate, Input, Lab, Level, Measurement, Result, Workloads, copies_for, ensure};

const EPSILON: f32 = 1e-4;

/// One layer, with every option that the oracle has to know.
#[derive(Clone, Copy)]
struct Layer {
    /// Of `x`, of the weights and of `y`.
    dtypes: [DType; 3],
    /// Rows, outputs and inputs.
    sizes: [usize; 3],
    norm: bool,
    norm_offset: f32,
    bias: bool,
    gate: Option<Activation>,
    scale: f32,
    accumulate: bool,
}

impl fmt::Display for Layer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {:?}", self.spec(), self.dtypes)?;
        if self.norm_offset != 0.0 {
            write!(f, ", offset {}", self.norm_offset)?;
        }
        self.gate.iter().try_for_each(|gate| write!(f, ", {gate:?}"))
    }
}

impl Layer {
    fn plain(dtype: DType, sizes: [usize; 3]) -> Self {
        Self {
            dtypes: [dtype; 3],
            sizes,
            norm: false,
            norm_offset: 0.0,
            bias: false,
            gate: None,
            scale: 1.0,
            accumulate: false,
        }
    }

    /// The projections of a transformer, and the other gates.
    fn fusions(self) -> [Self; 6] {
        let [x, w, _] = self.dtypes;
        [
            Self { norm: true, bias: true, ..self },
            Self { accumulate: true, ..self },
            Self { norm: true, gate: Some(Activation::Silu), ..self },
            Self { norm: true, dtypes: [x, w, DType::F32], ..self },
            Self { bias: true, gate: Some(Activation::GeluTanh), ..self },
            Self { gate: Some(Activation::Gelu), ..self },
        ]
    }

    /// Gemma's norms and Granite's factors, and an offset that no kernel fuses.
    fn factors(self) -> [Self; 5] {
        let [x, w, _] = self.dtypes;
        [
            Self { norm: true, norm_offset: 1.0, gate: Some(Activation::GeluTanh), ..self },
            Self { norm: true, norm_offset: -0.3, ..self },
            Self { scale: 0.22, accumulate: true, ..self },
            Self { bias: true, scale: -3.0, accumulate: true, ..self },
            Self { norm: true, scale: 0.125, dtypes: [x, w, DType::F32], ..self },
        ]
    }

    fn spec(&self) -> GemmSpec {
        let ([rows, outputs, inputs], [x, w, y]) = (self.sizes, self.dtypes);
        let spec = GemmSpec::new(x, rows, outputs, inputs).weight_dtype(w).output_dtype(y).constant_weights(true);
        let spec = self.gate.into_iter().fold(spec.bias(self.bias).accumulate(self.accumulate), GemmSpec::gated);
        let spec = spec.scale(self.scale).norm_weight_offset(self.norm_offset);
        if self.norm { spec.rms_norm(EPSILON) } else { spec }
    }

    fn oracle(&self, w: &[f32], [x, bias, norm, y]: &[Input; 4], quantized: bool) -> Vec<f64> {
        let [rows, outputs, inputs] = self.sizes;
        let gains: Vec<f32> = norm.values.iter().map(|weight| weight + self.norm_offset).collect();
        let mut normed = match self.norm {
            true => norm::oracle(&x.values, &gains, EPSILON as f64),
            false => x.values.iter().map(|&x| x as f64).collect(),
        };
        if quantized {
            persistent::round_to_fp8(&mut normed, &x.values, self.norm.then_some(&gains), inputs);
        }
        let projection = |row: usize, output: usize| {
            let sum = dot(&normed[row * inputs..][..inputs], &w[output * inputs..]);
            sum + if self.bias { bias.values[output] as f64 } else { 0.0 }
        };
        let element = |index: usize| {
            let (row, output) = (index / outputs, index % outputs);
            let first = projection(row, output);
            let gated = |gate| activation::oracle(gate, first as f32, 1.0) * projection(row, outputs + output);
            let old = if self.accumulate { y.values[index] as f64 } else { 0.0 };
            old + self.scale as f64 * self.gate.map_or(first, gated)
        };
        (0..rows * outputs).into_par_iter().map(element).collect()
    }

    /// Runs the plan that `adjust` leads to on all its rows, and on the first alone.
    fn check(self, lab: &mut Lab, adjust: impl FnOnce(GemmSpec) -> GemmSpec) -> Result<()> {
        self.check_with(lab, None, adjust)
    }

    /// The same, on `packed` in place of random weights in 16 bits.
    fn check_with(
        self,
        lab: &mut Lab,
        packed: Option<&Matrix>,
        adjust: impl FnOnce(GemmSpec) -> GemmSpec,
    ) -> Result<()> {
        let ([rows, outputs, inputs], [x, w, y]) = (self.sizes, self.dtypes);
        let weight_rows = if self.gate.is_some() { 2 * outputs } else { outputs };
        let gemm = adjust(self.spec()).plan(&lab.device)?;
        lab.case(format!("{self}, {}", gemm.provider()), |lab| {
            let data = [
                // Small enough for epsilon to matter.
                lab.normal(x, &[rows, inputs], if self.norm { 0.01 } else { 1.0 })?,
                lab.normal(w, &[weight_rows], 1.0)?,
                lab.normal(w, &[inputs], 1.0)?,
                lab.normal(y, &[rows, outputs], 1.0)?,
            ];
            let dense;
            let (weights, w) = match packed {
                Some(matrix) => (Weights::packed(&matrix.packed), &matrix.values),
                None => {
                    dense = lab.normal(w, &[weight_rows, inputs], (inputs as f32).sqrt().recip())?;
                    (Weights::new(dense.view()), &dense.values)
                }
            };
            let ([x, bias, norm, old], expected) = (&data, self.oracle(w, &data, gemm.quantizes_activations()));
            let weights = self.bias.then(|| bias.view()).into_iter().fold(weights, Weights::bias);
            let weights = if self.norm { weights.norm(norm.view()) } else { weights };
            let mut out = if self.accumulate { lab.in_place(old)? } else { lab.output(y, &[rows, outputs])? };
            let unwritten = out.values()?.split_off(outputs);
            lab.run(|s| out.fresh(s).and_then(|y| gemm.run(s, x.view(), weights, y)))?;
            lab.check_l2("y", &out.values()?, &expected, outputs)?;
            if rows == 1 {
                return Ok(());
            }
            let first = x.view().narrow(0, 0..1)?;
            lab.run(|s| out.fresh(s).and_then(|y| gemm.run(s, first, weights, y.narrow(0, 0..1)?)))
                .context("one row")?;
            let values = out.values()?;
            lab.check_l2("one row", &values[..outputs], &expected[..outputs], outputs)?;
            lab.check_equal("the other rows", &values[outputs..], &unwritten)
        })
    }
}

pub fn gates() -> Vec<Gate> {
    let native = Gate::device("gemm/fusions", |lab| fusions(lab, Provider::Native)).both_sets();
    let vendor = Gate::device("gemm/cublaslt-fusions", |lab| fusions(lab, Provider::CublasLt)).gpu_only();
    let dense = vec![
        Gate::device("gemm/shapes", |lab| shapes(lab, Provider::Native)).both_sets(),
        Gate::device("gemm/cublaslt-shapes", |lab| shapes(lab, Provider::CublasLt)).gpu_only(),
        Gate::device("gemm/tiles", tiles).kernels_only().both_sets(),
        Gate::device("gemm/factors", factors).both_sets(),
        Gate::device("gemm/far-rows", far_rows).large_only(),
        Gate::new(Level::Lifecycle, "gemm/chain", chain).kernels_only(),
        native.in_graph(),
        native,
        vendor.in_graph(),
        vendor,
    ];
    [dense, packing::gates(), packed::gates(), persistent::gates(), invariant::gates()].concat()
}

fn native(spec: GemmSpec) -> GemmSpec {
    spec.provider(Provider::Native)
}

fn shapes(lab: &mut Lab, provider: Provider) -> Result<()> {
    let mut sizes = vec![[1, 1, 1], [1, 50, 192], [3, 7, 37], [8, 24, 520], [17, 61, 128], [70, 40, 72], [130, 9, 64]];
    if lab.large {
        sizes.extend([[1, 4096, 4096], [5, 50_257, 576], [32, 1536, 8960], [64, 6144, 1024], [515, 1001, 1027]]);
        sizes.extend([[16, 256, 1536], [128, 1024, 3072], [1000, 2048, 1024]]);
    }
    for &dtype in lab.dtypes() {
        sizes.iter().try_for_each(|&sizes| Layer::plain(dtype, sizes).check(lab, |spec| spec.provider(provider)))?;
    }
    Ok(())
}

fn fusions(lab: &mut Lab, provider: Provider) -> Result<()> {
    let mut dtypes: Vec<_> = lab.dtypes().iter().map(|&dtype| [dtype; 3]).collect();
    if lab.device.is_cpu() {
        dtypes.extend([[DType::F32, DType::BF16, DType::F32], [DType::F32, DType::F16, DType::F32]]);
    }
    let sizes = lab
        .sized(&[[2, 40, 128], [11, 43, 37]][..], &[[1, 3072, 1024], [11, 43, 37], [32, 1536, 576], [200, 1536, 576]]);
    for dtypes in dtypes {
        for layer in sizes.iter().flat_map(|&sizes| Layer { dtypes, ..Layer::plain(dtypes[0], sizes) }.fusions()) {
            // cuBLASLt may have no one algorithm for a bias on odd rows. The planner must then find a way.
            let forced = provider == Provider::Native || !layer.bias || layer.sizes[2].is_multiple_of(8);
            layer.check(lab, |spec| if forced { spec.provider(provider) } else { spec })?;
        }
    }
    Ok(())
}

/// With the planner's choice, which for the most rows on a GPU is cuBLASLt wherever that can serve.
fn factors(lab: &mut Lab) -> Result<()> {
    let sizes = lab.sized(&[[2, 72, 128], [11, 75, 37]][..], &[[1, 3072, 1024], [32, 1536, 576], [600, 1536, 1024]]);
    for &dtype in lab.dtypes() {
        for layer in sizes.iter().flat_map(|&sizes| Layer::plain(dtype, sizes).factors()) {
            layer.check(lab, |spec| spec)?;
        }
    }
    Ok(())
}

/// Every kernel, with ragged tiles and a ring that goes round, whatever the planner would choose here.
fn tiles(lab: &mut Lab) -> Result<()> {
    let copying = &[[16, 8], [32, 32], [64, 32]][..];
    let tma = &[[16, 8], [32, 8], [16, 16], [32, 16], [16, 32], [32, 32], [64, 32], [64, 64], [64, 128]][..];
    // Hopper copies by hand only when the inputs end inside a panel.
    let kinds = match lab.device.info().kernel_set {
        Some(KernelSet::Hopper) => [(tma, 0), (copying, 8)],
        _ => [(copying, 0), (copying, 8)],
    };
    for (&warp @ [rows, tokens], tail) in kinds.iter().flat_map(|&(warps, tail)| warps.iter().map(move |w| (w, tail))) {
        let (outputs, tokens) = (2 * rows - 4, if rows == 64 { tokens } else { tokens - 1 });
        let shared_bytes = (256 * (outputs + tokens) + 3072) * 3;
        let tile = Tile { tokens, outputs, depth: 128, warp, shared_bytes, prefetch_bytes: 1 << 15 };
        let sizes = [tokens as usize + 2, outputs as usize + lab.sized(1, 1000), lab.sized(448, 1984) + tail];
        let layer = Layer::plain(DType::BF16, sizes);
        lab.case(format!("{warp:?}"), |lab| {
            let normed = Layer { norm: true, accumulate: true, ..layer };
            let offset = Layer { norm_offset: 1.0, scale: 1.5, ..normed };
            let layers = [layer, normed, offset, Layer::plain(DType::F16, sizes)];
            layers.into_iter().try_for_each(|layer| layer.check(lab, |spec| spec.tile(tile)))
        })?;
    }
    Ok(())
}

/// Rows of every argument that lie beyond element 2^32.
fn far_rows(lab: &mut Lab) -> Result<()> {
    let (dtype, rows, stride) = (DType::BF16, 9, (1 << 29) + 64);
    let mut buffer = Tensor::zeros(&lab.device, dtype, &[rows, stride])?;
    for inputs in [128, 72, 35] {
        let (x, w) = (lab.normal(dtype, &[rows, inputs], 1.0)?, lab.normal(dtype, &[rows, inputs], 1.0)?);
        let (mut near, mut far) = (lab.output(dtype, &[rows, rows])?, lab.output(dtype, &[rows, rows])?);
        let gemm = native(GemmSpec::new(dtype, rows, rows, inputs)).plan(&lab.device)?;
        let buffer = buffer.view_mut();
        let columns = |start: usize, count: usize| buffer.narrow(1, start..start + count);
        let (far_x, far_w, far_y) = (columns(0, inputs)?, columns(256, inputs)?, columns(512, rows)?);
        lab.run(|s| {
            gemm.run(s, x.view(), Weights::new(w.view()), near.view_mut())?;
            s.copy(x.view(), far_x)?;
            s.copy(w.view(), far_w)?;
            gemm.run(s, far_x, Weights::new(far_w), far_y)?;
            s.copy(far_y, far.view_mut())
        })?;
        lab.check_equal(&format!("{inputs} inputs"), &far.values()?, &near.values()?)?;
    }
    Ok(())
}

/// Launches that overlap in a graph give the bits of launches that are waited for one by one. Each reads what the
/// one before wrote and overwrites what it read, and the last of a round takes its weights from the one before.
fn chain(lab: &mut Lab) -> Result<()> {
    let (dtype, width, rounds) = (DType::BF16, lab.sized(64, 1024), lab.sized(2, 100));
    for rows in [1, lab.sized(9, 32)] {
        let spec = |outputs| native(GemmSpec::new(dtype, rows, outputs, width));
        let up = spec(width).constant_weights(true).rms_norm(EPSILON).gated(Activation::Silu).plan(&lab.device)?;
        let down = spec(width).constant_weights(true).accumulate(true).plan(&lab.device)?;
        let gram = spec(rows).output_dtype(DType::F32).accumulate(true).plan(&lab.device)?;
        let (w, gain) = (lab.normal(dtype, &[3 * width, width], 0.03)?, lab.normal(dtype, &[width], 1.0)?);
        let (up_weights, down_weights) = (w.view().narrow(0, width..3 * width)?, w.view().narrow(0, 0..width)?);
        let launch = |s: &mut Scope<'_>, index: usize, [state, inner, sums]: [View<'_>; 3]| match index % 3 {
            0 => up.run(s, state, Weights::new(up_weights).norm(gain.view()), inner),
            1 => down.run(s, inner, Weights::new(down_weights), state),
            _ => gram.run(s, inner, Weights::new(state), sums),
        };
        let starts = [lab.normal(dtype, &[rows, width], 1.0)?, lab.normal(DType::F32, &[rows, rows], 1.0)?];
        let mut results = Vec::new();
        for overlapped in [false, true] {
            let mut buffers =
                [lab.in_place(&starts[0])?, lab.output(dtype, &[rows, width])?, lab.in_place(&starts[1])?];
            let views = buffers.each_mut().map(|buffer| buffer.view_mut());
            if overlapped {
                let graph = lab.stream.capture(|s| (0..3 * rounds).try_for_each(|index| launch(s, index, views)))?;
                lab.run(|s| s.replay(&graph))?;
            } else {
                (0..3 * rounds).try_for_each(|index| lab.run(|s| launch(s, index, views)))?;
            }
            results.push([buffers[0].values()?, buffers[2].values()?].concat());
        }
        ensure!(results[0].iter().all(|value| value.is_finite()), "the chain overflowed");
        lab.check_equal(&format!("{rows} rows"), &results[1], &results[0])?;
    }
    Ok(())
}

/// The `gemm` suite, and the `tiled` one, which puts the two providers side by side on a prefill's shapes.
pub fn benches(workloads: &Workloads) -> Vec<Bench> {
    let bench = |suite, prefix: String, sizes @ [m, n, k]: [usize; 3], provider: Option<Provider>| {
        let spec = provider.into_iter().fold(Layer::plain(DType::BF16, sizes).spec(), GemmSpec::provider);
        Bench::new(suite, format!("{prefix}{m}x{n}x{k}"), move |lab| time(lab, &spec.plan(&lab.device)?, sizes))
    };
    let mut benches = Vec::new();
    for &m in &workloads.gemm.rows {
        let shapes = workloads.gemm.models.values().flatten();
        benches.extend(shapes.map(|&[n, k]| bench("gemm", String::new(), [m, n, k], None)));
    }
    for sizes in [[128, 4096, 4096], [512, 4096, 4096], [512, 24576, 4096], [2048, 4096, 4096]] {
        let providers = [Provider::Native, Provider::CublasLt];
        benches.extend(providers.map(|provider| bench("tiled", format!("{provider}-"), sizes, Some(provider))));
    }
    benches.extend(packed_timing::benches(workloads));
    benches.extend(invariant_timing::benches());
    benches
}

fn time(lab: &mut Lab, gemm: &Gemm, [m, n, k]: [usize; 3]) -> Result<Measurement> {
    let (dtype, copies) = (DType::BF16, copies_for(2 * n * k));
    let (x, w) = (lab.noise(dtype, &[m, k], 1.0)?, lab.noises(copies, dtype, &[n, k])?);
    let mut y = Tensor::zeros(&lab.device, dtype, &[m, n])?;
    let measurement = lab.time(copies, |s, i| gemm.run(s, x.view(), Weights::new(w[i].view()), y.view_mut()))?;
    Ok(measurement.of(gemm, 2 * n * k, 2 * m * n * k))
}
