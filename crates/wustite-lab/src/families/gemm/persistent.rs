//! The persistent kernel, for many rows.

use wustite::gemm::{Cut, GemmSpec, WeightLayout, Weights};
use wustite::{Activation, DType};

use super::Layer;
use super::checkpoint::{Scheme, e4m3};
use crate::harness::{Gate, Lab, Result, ensure};

const INT4: Scheme = Scheme::int4(WeightLayout::CompressedInt4, 32, true);

/// Weights, whether `x` may be quantised, and the tokens of the kernels for BF16 and for F16.
type Kernels = (Option<Scheme>, bool, [&'static [u32]; 2]);

const KERNELS: [Kernels; 6] = [
    (None, false, [&[64, 128, 256], &[128, 256]]),
    (Some(Scheme::FP8_BLOCKS), true, [&[32, 64, 128, 256], &[64, 128, 256]]),
    (Some(Scheme::FP8_BLOCKS), false, [&[64, 128], &[128]]),
    (Some(INT4), false, [&[64, 128, 256]; 2]),
    (Some(Scheme::MXFP4), false, [&[64, 256], &[]]),
    (Some(Scheme::NVFP4), false, [&[64, 256], &[128]]),
];

pub fn gates() -> Vec<Gate> {
    let fusions = Gate::device("gemm/persistent-fusions", fusions).hopper_only();
    vec![
        Gate::device("gemm/persistent-tiles", tiles).hopper_only(),
        Gate::device("gemm/persistent-rows", rows).hopper_only(),
        Gate::device("gemm/persistent-quantization", quantization).hopper_only(),
        fusions.in_graph(),
        fusions,
    ]
}

/// Moves `normed` as far as `x` times the gains moves when each row is scaled by a power of two, and rounded to FP8.
pub fn round_to_fp8(normed: &mut [f64], x: &[f32], gains: Option<&[f32]>, width: usize) {
    let sizes: Vec<f64> = (0..0x7f).map(e4m3).collect();
    for (normed, x) in normed.chunks_mut(width).zip(x.chunks(width)) {
        let size = |i: usize| f64::from(x[i] * gains.map_or(1.0, |gains| gains[i])).abs();
        let factor = (448.0 / (0..width).map(size).fold(0.0, f64::max)).log2().floor().exp2();
        for i in (0..width).filter(|&i| size(i) > 0.0) {
            let exact = size(i) * factor;
            let above = sizes.partition_point(|&size| size < exact);
            let (down, up) = (exact - sizes[above - 1], sizes[above] - exact);
            let nearest = if up < down || up == down && above % 2 == 0 { above } else { above - 1 };
            normed[i] *= sizes[nearest] / exact;
        }
    }
}

fn check(lab: &mut Lab, layer: Layer, scheme: Option<Scheme>, quantize: bool, cut: Cut) -> Result<()> {
    let adjust = |spec: GemmSpec| spec.quantize_activations(quantize).cut(cut);
    lab.case(format!("{cut:?}"), |lab| match scheme {
        Some(scheme) => layer.check_packed(lab, scheme, adjust),
        None => layer.check(lab, adjust),
    })
}

fn cut(lab: &Lab, tokens: u32, weight_rows: u32, cluster: u32) -> Cut {
    // Small rings, so that few inputs go round them.
    let rings = (192 - weight_rows) * 6 * tokens + (40 << 10);
    Cut { tokens, weight_rows, cluster, shared_bytes: lab.device.info().shared_memory.min((35 << 10) + rings) }
}

/// Every kernel, with ragged tiles and an odd number of panels. The ways to share a tile take turns.
fn tiles(lab: &mut Lab) -> Result<()> {
    let mut turn = 0;
    for (scheme, quantize, by_dtype) in KERNELS {
        for (&dtype, all_tokens) in lab.dtypes().iter().zip(by_dtype) {
            for &tokens in all_tokens {
                let weight_rows = if tokens < 256 && turn % 3 == 0 { 64 } else { 128 };
                let rows = tokens as usize - 5 + lab.sized(0, 300);
                let outputs = weight_rows as usize - [8, 3][turn / 2 % 2] + lab.sized(0, 256);
                let inputs = lab.sized(320, 1088) + if scheme.is_none() { 8 } else { 0 };
                let cut = cut(lab, tokens, weight_rows, 1 + u32::from(turn % lab.sized(5, 2) == 1));
                check(lab, Layer::plain(dtype, [rows, outputs, inputs]), scheme, quantize, cut)?;
                turn += 1;
            }
        }
    }
    Ok(())
}

fn fusions(lab: &mut Lab) -> Result<()> {
    let weights = [Some(Scheme::FP8_ROWS), None, Some(INT4)];
    let plain = |outputs| Layer::plain(DType::BF16, [lab.sized(37, 150), outputs, lab.sized(192, 576)]);
    let wide = |layer| Layer { dtypes: [DType::BF16, DType::BF16, DType::F32], accumulate: true, ..layer };
    let half = |layer| Layer { dtypes: [DType::F16; 3], accumulate: true, norm: true, ..layer };
    let mut layers = [&plain(80).fusions()[..], &plain(80).factors()].concat();
    let odd = Layer { bias: true, accumulate: true, ..plain(35) };
    layers.extend([
        Layer { gate: Some(Activation::Silu), ..odd },
        odd,
        half(odd),
        wide(odd),
        wide(plain(80)),
        half(plain(80)),
    ]);
    for (turn, layer) in layers.into_iter().enumerate() {
        for shift in 0..lab.sized(1, weights.len()) {
            let scheme = weights[(turn + shift) % weights.len()];
            let tokens = if layer.dtypes[0] == DType::F16 { 128 } else { 64 };
            let cut = cut(lab, tokens, if layer.gate.is_none() && turn % 2 == 0 { 64 } else { 128 }, 1);
            // A strip of packed weights cannot hold both a gate's rows and the others.
            let splits_strip = layer.gate.is_some() && layer.sizes[1] % 16 != 0;
            check(lab, layer, scheme.filter(|_| !splits_strip), true, cut)?;
        }
    }
    Ok(())
}

/// With more tiles than blocks, and a last one that only half a cluster has tokens of, a row has the same bits
/// wherever it lies, and however many others there are.
fn rows(lab: &mut Lab) -> Result<()> {
    let (dtype, sizes @ [rows, outputs, inputs]) = (DType::BF16, lab.sized([131, 136, 192], [700, 1672, 448]));
    for (scheme, weight_rows, cluster) in [(Scheme::FP8_BLOCKS, 64, 2), (INT4, 128, 2), (Scheme::FP8_ROWS, 64, 1)] {
        let cut = cut(lab, 64, weight_rows, cluster);
        check(lab, Layer::plain(dtype, sizes), Some(scheme), true, cut)?;
        let gemm =
            GemmSpec::new(dtype, rows, outputs, inputs).weight_format(scheme.format).cut(cut).plan(&lab.device)?;
        let (w, x) = (scheme.matrix(lab, dtype, &[outputs], inputs)?, lab.normal(dtype, &[rows, inputs], 1.0)?);
        let (mut all, mut last) = (lab.output(dtype, &[rows, outputs])?, lab.output(dtype, &[7, outputs])?);
        lab.run(|s| {
            gemm.run(s, x.view(), Weights::packed(&w.packed), all.view_mut())?;
            gemm.run(s, x.view().narrow(0, rows - 7..rows)?, Weights::packed(&w.packed), last.view_mut())
        })?;
        lab.check_equal("the last rows alone", &last.values()?, &all.values()?[(rows - 7) * outputs..])?;
    }
    Ok(())
}

/// Rows that are long, zero, tiny, huge or not finite, and the caller's veto.
fn quantization(lab: &mut Lab) -> Result<()> {
    for (dtype, inputs) in [(DType::BF16, 12_352), (DType::F16, 4160)] {
        let layer = Layer { norm: true, ..Layer::plain(dtype, [2, 16, inputs]) };
        check(lab, layer, Some(Scheme::FP8_ROWS), true, cut(lab, 64, 64, 1))?;
    }
    let (dtype, scheme, outputs, inputs) = (DType::BF16, Scheme::FP8_BLOCKS, 16, 128);
    let spec = GemmSpec::new(dtype, 256, outputs, inputs).weight_format(scheme.format);
    let (gemm, forbidden) = (spec.plan(&lab.device)?, spec.quantize_activations(false).plan(&lab.device)?);
    ensure!(
        gemm.quantizes_activations() && !forbidden.quantizes_activations(),
        "{gemm}, and if forbidden, {forbidden}"
    );

    let (w, row) = (scheme.matrix(lab, dtype, &[outputs], inputs)?, lab.normal(dtype, &[inputs], 1.0)?.values);
    let factors = [1.0, 0.0, 2f32.powi(-90), 2f32.powi(100), 1.0, 1.0];
    let mut x: Vec<f32> = factors.iter().flat_map(|factor| row.iter().map(move |value| value * factor)).collect();
    (x[4 * inputs + 77], x[5 * inputs + 3]) = (f32::INFINITY, f32::NAN);
    let (x, mut y) = (lab.input(dtype, &[6, inputs], x)?, lab.output(dtype, &[6, outputs])?);
    lab.run(|s| {
        s.fill_bytes(y.view_mut(), 0x3f)?;
        gemm.run(s, x.view(), Weights::packed(&w.packed), y.view_mut())
    })?;
    let y = y.values()?;
    let scaled = factors[..4].iter().flat_map(|factor| y[..outputs].iter().map(move |value| value * factor));
    lab.check_equal("y", &y, &scaled.chain([f32::NAN; 32]).collect::<Vec<_>>())
}
