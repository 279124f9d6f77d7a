//! The layer's results: every kernel, every option, and a sweep of shapes.

use wustite::experts::{Algorithm, Scores};
use wustite::gemm::WeightLayout;
use wustite::{Activation, DType};

use super::layer::Layer;
use super::oracle::{Gating, Rule};
use crate::families::gemm::checkpoint::Scheme;
use crate::harness::{Gate, Lab, Result};

/// One for each decoder, and then the other headers.
pub const SCHEMES: [Option<Scheme>; 7] = [
    None,
    Some(Scheme::FP8_BLOCKS),
    Some(Scheme::int4(WeightLayout::CompressedInt4, 32, true)),
    Some(Scheme::MXFP4),
    Some(Scheme::NVFP4),
    Some(Scheme::FP8_ROWS),
    Some(Scheme::int4(WeightLayout::Gptq, 64, false)),
];

pub fn gates() -> Vec<Gate> {
    vec![
        Gate::device("experts/direct", direct).kernels_only(),
        Gate::device("experts/grouped", grouped).kernels_only().both_sets(),
        Gate::device("experts/options", options).both_sets(),
        Gate::device("experts/sweep", sweep),
        Gate::device("experts/models", models).large_only(),
    ]
}

/// A GPU's two algorithms, or the CPU's one.
pub fn algorithms(lab: &Lab) -> Vec<Option<Algorithm>> {
    if lab.device.is_cpu() { vec![None] } else { vec![Some(Algorithm::Direct), Some(Algorithm::Grouped(32))] }
}

pub fn formats(lab: &Lab) -> Vec<(Option<Scheme>, DType)> {
    let schemes = &SCHEMES[..lab.sized(5, SCHEMES.len())];
    schemes.iter().flat_map(|&scheme| [(scheme, DType::BF16), (scheme, DType::F16)]).collect()
}

/// Every kernel with an odd number of panels, and then rings that go round.
fn direct(lab: &mut Lab) -> Result<()> {
    let layer =
        |dtype, sizes, top_k| Layer { algorithm: Some(Algorithm::Direct), ..Layer::plain(dtype, sizes, 12, top_k) };
    for (scheme, dtype) in formats(lab) {
        Layer { scheme, ..layer(dtype, lab.sized([1, 192, 64], [5, 2368, 1216]), lab.sized(2, 5)) }.check(lab, 0.0)?;
    }
    Layer { norm: Some(0.0), ..layer(DType::BF16, [1, 1856, 64], 1) }.check(lab, 0.0)?;
    Layer { scheme: SCHEMES[1], ..layer(DType::BF16, [1, 64, 320], 11) }.check(lab, 0.0)
}

/// Every main loop of every kernel: the favoured experts get bands of each width, and a remainder.
fn grouped(lab: &mut Lab) -> Result<()> {
    let algorithm = Some(Algorithm::Grouped(256));
    for (scheme, dtype) in formats(lab) {
        let is_fp8 = scheme.is_some_and(|scheme| scheme.layout == WeightLayout::Fp8);
        for &quantize in if is_fp8 { &[false, true][..] } else { &[false] } {
            // Only these have four widths, and an emulated product is slow.
            let is_tall = dtype == DType::BF16 && (scheme.is_none() || quantize);
            let sizes = lab.sized(if is_tall { [400, 64, 64] } else { [50, 192, 64] }, [1500, 1216, 704]);
            let layer = Layer::plain(dtype, sizes, lab.sized(3, 12), lab.sized(1, 2));
            Layer { scheme, quantize, algorithm, ..layer }.check(lab, lab.sized(2.0, 4.0))?;
        }
    }
    // The kernels that have two blocks on an SM.
    let narrow = Some(Algorithm::Grouped(32));
    for (scheme, quantize) in [(SCHEMES[1], false), (SCHEMES[1], true), (Some(Scheme::MXFP4), false)] {
        let layer = Layer::plain(DType::BF16, lab.sized([41, 192, 64], [700, 1216, 704]), lab.sized(3, 12), 2);
        Layer { scheme, quantize, algorithm: narrow, ..layer }.check(lab, 2.0)?;
    }
    // So few tokens that they are rounded in the routing's launch.
    for (dtype, norm) in [DType::BF16, DType::F16].into_iter().flat_map(|dtype| [(dtype, None), (dtype, Some(1.0))]) {
        let layer = Layer::plain(dtype, lab.sized([9, 64, 64], [130, 1216, 64]), 12, 2);
        Layer { scheme: SCHEMES[1], quantize: true, norm, algorithm: narrow, ..layer }.check(lab, 0.0)?;
    }
    // More tiles for a block than its lanes fetch at once.
    let many = Layer::plain(DType::BF16, lab.sized([16, 1024, 64], [600, 4096, 64]), 48, lab.sized(4, 8));
    Layer { algorithm: narrow, ..many }.check(lab, 0.0)?;
    // More steps than slots, and more choices than one block of the sort places.
    let layer = |sizes, top_k| Layer { algorithm, ..Layer::plain(DType::BF16, sizes, 2, top_k) };
    layer([3, 448, 64], 1).check(lab, 0.0)?;
    Layer { shared: 7, ..layer([115, 64, 64], 2) }.check(lab, 0.0)
}

/// The options of Qwen3.5, gpt-oss, Gemma 4 and Granite, and then a rank's share of a layer.
pub fn families(dtype: DType, sizes: [usize; 3], experts: usize, top_k: usize) -> [Layer; 5] {
    let plain = Layer::plain(dtype, sizes, experts, top_k);
    let of_chosen = Rule { scores: Scores::SoftmaxOfChosen, renormalize: false, ..plain.rule };
    let residual = Layer { norm: Some(0.0), residual: true, ..plain };
    [
        Layer { scheme: SCHEMES[1], quantize: true, shared: 1, shared_gate: true, norm: Some(1.0), ..residual },
        Layer {
            scheme: SCHEMES[3],
            rule: of_chosen,
            gating: Gating::Clamped(1.5),
            interleaved: true,
            bias: true,
            ..residual
        },
        Layer { gating: Gating::Plain(Activation::GeluTanh), ..plain },
        Layer { rule: of_chosen, scale: 0.22, ..residual },
        Layer { mapped: true, shared: 2, bias: true, interleaved: true, ..plain },
    ]
}

fn options(lab: &mut Lab) -> Result<()> {
    let dtypes = if lab.device.is_cpu() || lab.large { lab.dtypes() } else { &[DType::BF16] };
    for &dtype in dtypes {
        for algorithm in algorithms(lab) {
            for layer in families(dtype, lab.sized([2, 64, 128], [37, 576, 320]), lab.sized(4, 20), 2) {
                Layer { algorithm, ..layer }.check(lab, 0.0)?;
            }
        }
    }
    Ok(())
}

/// What the planner chooses, for random counts, widths and skews.
fn sweep(lab: &mut Lab) -> Result<()> {
    let is_emulated = !lab.device.is_cpu() && !lab.large;
    for _ in 0..if is_emulated { 5 } else { lab.sized(24, 100) } {
        let (most_tokens, most_panels) = if is_emulated { (3, 2) } else { (lab.sized(7, 10), lab.sized(3, 9)) };
        let mut up_to = |most: usize| lab.rng.in_range(1..most + 1);
        let (experts_log2, tokens_log2) = (up_to(9), up_to(most_tokens));
        let (experts, tokens) = (up_to(1 << experts_log2), up_to(1 << tokens_log2));
        let panels = if experts > 64 { most_panels / 2 } else { most_panels };
        let (sizes, top_k) =
            ([tokens, 64 * up_to(panels), 64 * up_to(panels)], up_to(experts.min(2 * most_panels).min(16)));
        let (dtype, scheme) = ([DType::BF16, DType::F16][up_to(2) - 1], SCHEMES[up_to(SCHEMES.len()) - 1]);
        let (quantize, favour) = (up_to(2) == 1, [0.0, 3.0, 30.0][up_to(3) - 1]);
        Layer { scheme, quantize, ..Layer::plain(dtype, sizes, experts, top_k) }.check(lab, favour)?;
    }
    Ok(())
}

/// Real widths and choices, with fewer experts.
pub fn real_layers(tokens: usize) -> impl Iterator<Item = Layer> {
    let shapes = [([2048, 512], 32, 8), ([2880, 2880], 8, 4), ([2816, 704], 16, 8), ([1024, 512], 32, 8)];
    shapes.into_iter().enumerate().map(move |(family, ([hidden, width], experts, top_k))| {
        families(DType::BF16, [tokens, hidden, width], experts, top_k)[family]
    })
}

fn models(lab: &mut Lab) -> Result<()> {
    [1, 24, 400].into_iter().flat_map(real_layers).try_for_each(|layer| layer.check(lab, 1.0))?;
    // The most experts and choices, and enough tokens for every block of the sort.
    Layer { shared: 1, ..Layer::plain(DType::BF16, [8192, 128, 64], 512, 16) }.check(lab, 3.0)
}
