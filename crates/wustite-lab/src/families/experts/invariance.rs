//! A token's bits in plans of every size and algorithm, which must differ without `batch_invariant`.

use wustite::DType;
use wustite::experts::{Algorithm, Choices, Logits};

use super::layer::{Fixture, Layer};
use super::products::{SCHEMES, families, formats, real_layers};
use crate::harness::{Gate, Input, Lab, Result, ensure};

const DIRECT: Option<Algorithm> = Some(Algorithm::Direct);
const GROUPED: Option<Algorithm> = Some(Algorithm::Grouped(32));

pub fn gates() -> Vec<Gate> {
    let layers = Gate::device("experts/invariant-layers", layers);
    vec![
        Gate::device("experts/invariant-sums", sums).kernels_only().both_sets(),
        Gate::device("experts/invariant-rounded", rounded).hopper_only(),
        layers.in_graph().large_only(),
        layers,
        Gate::device("experts/invariant-models", models).large_only(),
        Gate::device("experts/repeatable", repeatable).large_only(),
    ]
}

/// The fixture's result from a plan for `tokens`, which takes that many at a time.
fn in_steps(
    lab: &mut Lab,
    fixture: &Fixture,
    logits: &Input,
    invariant: bool,
    (tokens, algorithm): (usize, Option<Algorithm>),
) -> Result<Vec<f32>> {
    let layer @ Layer { dtype, sizes: [all, hidden, width], residual, .. } = fixture.layer;
    let plan = Layer { sizes: [tokens, hidden, width], invariant, algorithm, ..layer }.spec().plan(&lab.device)?;
    let mut y = if residual { lab.in_place(&fixture.x)? } else { lab.output(dtype, &[all, hidden])? };
    lab.run(|s| {
        let y = y.fresh(s)?;
        (0..all).step_by(tokens).map(|first| first..all.min(first + tokens)).try_for_each(|rows| {
            let (x, y) = (fixture.x.view().narrow(0, rows.clone())?, y.narrow(0, rows.clone())?);
            let choices = Choices::logits(Logits::new(logits.view().narrow(0, rows)?));
            plan.run(s, if residual { y } else { x }, choices, fixture.weights(), y)
        })
    })?;
    y.values()
}

/// Rounding to 16 bits hides nearly every change in the order of a sum. So one token meets one expert whose biases
/// cancel the upper bits of both products, and leave the lower ones to be seen.
fn compare_sums(lab: &mut Lab, layer: Layer, shows_default: bool) -> Result<()> {
    let layer @ Layer { dtype, sizes: [_, hidden, width], .. } = Layer { bias: true, invariant: true, ..layer };
    lab.case(layer, |lab| {
        let (mut fixture, (logits, _)) = (layer.fixture(lab)?, layer.logits(lab, 0.0)?);
        // What is left must stay within F16's range.
        fixture.x = lab.normal(dtype, &[1, hidden], 32.0)?;
        let mut first: Vec<_> = fixture.first_projection().iter().map(|&sum| -sum as f32).collect();
        first[..width].fill(0.0);
        let biases = |lab: &mut Lab, second| -> Result<_> {
            Ok(Some([lab.input(dtype, &[1, 2 * width], first.clone())?, lab.input(dtype, &[1, hidden], second)?]))
        };
        fixture.biases = biases(lab, vec![0.0; hidden])?;
        let upper = in_steps(lab, &fixture, &logits, true, (1, GROUPED))?;
        fixture.biases = biases(lab, upper.iter().map(|y| -y).collect())?;

        let mut run = |invariant, algorithm| in_steps(lab, &fixture, &logits, invariant, (1, algorithm));
        let (direct, grouped) = (run(true, DIRECT)?, run(true, GROUPED)?);
        ensure!(!shows_default || run(false, DIRECT)? != grouped, "the default order has the same bits");
        let seen = grouped.iter().filter(|y| y.is_finite() && **y != 0.0).count();
        ensure!(2 * seen > hidden, "only {seen} outputs have lower bits");
        if layer.norm.is_some() {
            // By default, a plan for so many shares a token's squares among fewer threads.
            let roomy = in_steps(lab, &fixture, &logits, true, (1000, GROUPED))?;
            lab.check_equal("lower bits in a large plan", &roomy, &grouped)?;
        }
        lab.check_equal("lower bits", &direct, &grouped)
    })
}

/// Every format with an odd number of panels, and then rings that go round, behind a norm of two rounds.
fn sums(lab: &mut Lab) -> Result<()> {
    let layer = |dtype, [hidden, width]: [usize; 2]| Layer::plain(dtype, [1, hidden, width], 1, 1);
    for (index, (scheme, dtype)) in formats(lab).into_iter().enumerate() {
        if scheme.is_none_or(|scheme| scheme.takes(dtype)) {
            let layer = Layer { scheme, ..layer(dtype, lab.sized([192, 192], [2368, 1216])) };
            compare_sums(lab, layer, lab.large || index < 3)?;
        }
    }
    compare_sums(lab, Layer { norm: Some(1.0), ..layer(DType::BF16, [1856, 64]) }, false)
}

/// FP8 by FP8: every kernel, a last brick of one panel, more bricks than a product has columns, a gated row that its
/// threads read twice, and more slots than a block rounds at once.
fn rounded(lab: &mut Lab) -> Result<()> {
    let layer = |dtype, [hidden, width]: [usize; 2], top_k| Layer {
        scheme: SCHEMES[1],
        quantize: true,
        ..Layer::plain(dtype, [1, hidden, width], top_k, top_k)
    };
    for (dtype, norm) in [DType::BF16, DType::F16].into_iter().flat_map(|dtype| [(dtype, None), (dtype, Some(1.0))]) {
        compare_sums(lab, Layer { norm, ..layer(dtype, lab.sized([192, 192], [2368, 1216]), 1) }, true)?;
    }
    let deep =
        Layer { norm: Some(0.0), scheme: SCHEMES[5], ..layer(DType::BF16, lab.sized([4160, 64], [16384, 1088]), 1) };
    compare_sums(lab, deep, false)?;
    // Rounding the gated values to FP8 hides most of the first product's lower bits, and another order of a token's
    // squares often gives the same norm. So this takes wide experts, and several tokens.
    for hidden in (1088..1472).step_by(64) {
        compare_sums(lab, Layer { norm: Some(0.0), ..layer(DType::BF16, [hidden, 512], 1) }, false)?;
    }
    let many = Layer { shared: 1, mapped: true, ..layer(DType::BF16, [64, 192], 16) };
    let plans = [(1, GROUPED), (1, DIRECT)];
    [many, Layer { mapped: false, ..many }].into_iter().try_for_each(|layer| compare_plans(lab, layer, &plans, false))
}

/// Each of `plans` gives the bits of the first, which are right. Without the option, the last does not.
fn compare_plans(lab: &mut Lab, layer: Layer, plans: &[(usize, Option<Algorithm>)], shows_default: bool) -> Result<()> {
    let layer = Layer { invariant: true, ..layer };
    lab.case(layer, |lab| {
        let (fixture, (logits, chosen)) = (layer.fixture(lab)?, layer.logits(lab, 2.0)?);
        let expected = in_steps(lab, &fixture, &logits, true, plans[0])?;
        fixture.check(lab, &expected, &chosen)?;
        for &plan in &plans[1..] {
            let actual = in_steps(lab, &fixture, &logits, true, plan)?;
            lab.check_equal(&format!("{plan:?}"), &actual, &expected)?;
        }
        // The CPU has one algorithm.
        if shows_default && !lab.device.is_cpu() {
            let [first, last] = [0, plans.len() - 1].map(|at| in_steps(lab, &fixture, &logits, false, plans[at]));
            ensure!(first? != last?, "the default plans have the same bits");
        }
        Ok(())
    })
}

/// Every option, the norm in F16, and more slots than a block has warps.
///
/// The CPU's product changes its method at 48 rows.
fn layers(lab: &mut Lab) -> Result<()> {
    let is_emulated = !lab.device.is_cpu() && !lab.large;
    let (tokens, [hidden, width]) = (if is_emulated { 2 } else { 150 }, lab.sized([64, 64], [576, 320]));
    let plans = [(tokens, GROUPED), (1, DIRECT), (7, DIRECT), (tokens, Some(Algorithm::Grouped(256))), (1, None)];
    let plans = if is_emulated { &plans[..2] } else { &plans };
    for (index, layer) in families(DType::BF16, [tokens, hidden, width], 4, 2).into_iter().enumerate() {
        compare_plans(lab, layer, plans, !is_emulated || index == 0)?;
    }
    let many = Layer { shared: 1, ..Layer::plain(DType::BF16, [1, 64, 192], 16, 16) };
    let plans = [(1, GROUPED), (1, DIRECT)];
    compare_plans(lab, Layer { norm: Some(0.0), ..Layer::plain(DType::F16, [2, 192, 64], 4, 2) }, &plans, false)?;
    SCHEMES[..2].iter().try_for_each(|&scheme| compare_plans(lab, Layer { scheme, ..many }, &plans, false))
}

/// What the planner chooses for each class of batch, over enough tokens to show a rare difference.
fn models(lab: &mut Lab) -> Result<()> {
    let plans = [400, 8192, 128, 32, 8, 1].map(|tokens| (tokens, None));
    real_layers(400).try_for_each(|layer| compare_plans(lab, layer, &plans, true))
}

/// Thin FP8 bands refill their rings soonest after reading them. A copy that overtook a load would spoil about one run
/// in ten on an H200.
fn repeatable(lab: &mut Lab) -> Result<()> {
    let layer = families(DType::BF16, [400, 2048, 512], 32, 8)[0];
    lab.case(layer, |lab| {
        let (fixture, (logits, _)) = (layer.fixture(lab)?, layer.logits(lab, 2.0)?);
        let expected = in_steps(lab, &fixture, &logits, false, (32, GROUPED))?;
        let mut differing = 0;
        for _ in 0..150 {
            differing += u32::from(in_steps(lab, &fixture, &logits, false, (32, GROUPED))? != expected);
        }
        lab.check("the count of runs that differ", differing.into(), 0.0)
    })
}
