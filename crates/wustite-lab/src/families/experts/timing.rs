//! The suites of experts, from the router's logits to the summed output.

use std::collections::BTreeSet;

use wustite::experts::{Algorithm, Choices, ExpertWeights, Logits, Scores};
use wustite::gemm::PackedWeights;
use wustite::{DType, Tensor};

use super::layer::Layer;
use super::oracle::{Gating, Rule};
use crate::families::gemm::checkpoint::Scheme;
use crate::harness::{Bench, Lab, Measurement, Result, Workloads};

const DTYPE: DType = DType::BF16;
/// Calls take these in turn, so that none finds its experts in the cache.
const LAYERS: usize = 2;
const ROUTINGS: usize = 16;

pub fn benches(workloads: &Workloads) -> Vec<Bench> {
    let (rows, oss) = (&workloads.experts, &workloads.experts.mxfp4);
    let mut benches = Vec::new();
    let mut add = |suite: &str, name: &str, layer: Layer, tokens: usize, algorithm: Option<Algorithm>| {
        let layer = Layer { sizes: [tokens, layer.sizes[1], layer.sizes[2]], quantize: true, algorithm, ..layer };
        let name = match algorithm {
            None => format!("{name}-t{tokens}"),
            Some(Algorithm::Direct) => format!("{name}-t{tokens}-direct"),
            Some(Algorithm::Grouped(rows)) => format!("{name}-t{tokens}-bands{rows}"),
        };
        let is_skewed = suite == "moe-skewed";
        benches.push(Bench::new(suite, name, move |lab| time(lab, layer, is_skewed)));
    };
    let mut layers = Vec::new();
    for &[experts, width] in &rows.shapes {
        for (format, scheme) in [("bf16", None), ("fp8", Some(Scheme::FP8_BLOCKS))] {
            let layer = Layer { scheme, ..Layer::plain(DTYPE, [1, rows.hidden, width], experts, rows.top_k) };
            let name = format!("e{experts}w{width}-{format}");
            rows.tokens.iter().for_each(|&tokens| add("moe", &name, layer, tokens, None));
            rows.skewed_tokens.iter().for_each(|&tokens| add("moe-skewed", &name, layer, tokens, None));
            layers.push((name, layer));
        }
    }
    let gpt_oss = Layer {
        rule: Rule { scores: Scores::SoftmaxOfChosen, ..Rule::new(oss.experts, oss.top_k) },
        scheme: Some(Scheme::MXFP4),
        gating: Gating::Clamped(7.0),
        interleaved: true,
        bias: true,
        ..Layer::plain(DTYPE, [1, oss.hidden, oss.width], oss.experts, oss.top_k)
    };
    oss.tokens.iter().for_each(|&tokens| add("moe-mxfp4", &oss.name, gpt_oss, tokens, None));

    // Each row beside the same one with `batch_invariant`.
    for (name, layer) in layers[layers.len() - 2..].iter().chain([&(oss.name.clone(), gpt_oss)]) {
        for tokens in [1, 8, 32, 128, 8192] {
            add("experts-invariant", name, *layer, tokens, None);
            add("experts-invariant", &format!("{name}-invariant"), Layer { invariant: true, ..*layer }, tokens, None);
        }
    }

    // What the planner chooses between, on both sides of where it changes its mind.
    let few =
        [2, 4, 8, 16].into_iter().flat_map(|tokens| [Algorithm::Direct, Algorithm::Grouped(32)].map(|it| (tokens, it)));
    let many = [(2048, 64), (2048, 128), (2048, 256), (8192, 128), (8192, 256)];
    let many = many.map(|(tokens, rows)| (tokens, Algorithm::Grouped(rows)));
    for (name, layer) in layers.into_iter().chain([(oss.name.clone(), gpt_oss)]) {
        few.clone().chain(many).for_each(|(tokens, it)| add("experts-choice", &name, layer, tokens, Some(it)));
    }
    benches
}

enum Stack {
    Plain(Tensor),
    Packed(PackedWeights),
}

impl Stack {
    /// Packed experts repeat one random matrix, so that gigabytes are made in moments.
    fn new(lab: &mut Lab, scheme: Option<Scheme>, [experts, rows, inputs]: [usize; 3]) -> Result<Self> {
        let Some(scheme) = scheme else {
            return lab.noise(DTYPE, &[experts, rows, inputs], (inputs as f32).sqrt().recip()).map(Self::Plain);
        };
        let one = scheme.random(&mut lab.rng, [rows, inputs]).upload(lab)?;
        let mut packed = PackedWeights::zeros(&lab.device, scheme.format, DTYPE, experts * rows, inputs)?;
        lab.stream.scope(|s| (0..experts).try_for_each(|expert| packed.load(s, expert * rows, one.stored())))?;
        Ok(Self::Packed(packed))
    }

    fn bytes(&self) -> usize {
        match self {
            Self::Plain(w) => w.bytes(),
            Self::Packed(w) => w.bytes(),
        }
    }
}

/// Unit-normal logits, and the number of experts that they reach. A skew puts a quarter of the choices on the first.
fn logits(lab: &mut Lab, layer: &Layer, is_skewed: bool) -> Result<(Tensor, usize)> {
    let (Rule { experts, top_k, .. }, tokens) = (layer.rule, layer.sizes[0]);
    let mut values = lab.rng.normals(tokens * experts, 1.0);
    values.chunks_mut(experts).filter(|_| is_skewed).for_each(|row| row[..top_k / 4].fill(6.0));
    let logits = lab.input(DTYPE, &[tokens, experts], values)?;
    // A few hundred tokens reach every expert.
    let chosen = logits.values.chunks(experts).take(512).flat_map(|row| layer.rule.choose(row, None));
    let reached = chosen.map(|choice| choice.0).collect::<BTreeSet<_>>().len();
    Ok((logits.tensor, reached))
}

fn time(lab: &mut Lab, layer: Layer, is_skewed: bool) -> Result<Measurement> {
    let (Rule { experts, top_k, .. }, [tokens, hidden, width]) = (layer.rule, layer.sizes);
    let (plan, mut stacks) = (layer.spec().plan(&lab.device)?, Vec::new());
    for _ in 0..LAYERS {
        let gate_up = Stack::new(lab, layer.scheme, [experts, 2 * width, hidden])?;
        stacks.push([gate_up, Stack::new(lab, layer.scheme, [experts, hidden, width])?]);
    }
    let biases = [lab.noise(DTYPE, &[experts, 2 * width], 0.1)?, lab.noise(DTYPE, &[experts, hidden], 0.1)?];
    let routings = (0..ROUTINGS).map(|_| logits(lab, &layer, is_skewed)).collect::<Result<Vec<_>>>()?;
    let (x, mut y) = (lab.noise(DTYPE, &[tokens, hidden], 1.0)?, Tensor::zeros(&lab.device, DTYPE, &[tokens, hidden])?);
    let measurement = lab.time(ROUTINGS, |s, call| {
        let weights = match &stacks[call % LAYERS] {
            [Stack::Plain(gate_up), Stack::Plain(down)] => ExpertWeights::new(gate_up.view(), down.view()),
            [Stack::Packed(gate_up), Stack::Packed(down)] => ExpertWeights::packed(gate_up, down),
            _ => unreachable!("both have the layer's scheme"),
        };
        let weights = if layer.bias { weights.biases(biases[0].view(), biases[1].view()) } else { weights };
        plan.run(s, x.view(), Choices::logits(Logits::new(routings[call].0.view())), weights, y.view_mut())
    })?;
    let expert_bytes = stacks[0].iter().map(Stack::bytes).sum::<usize>() / experts;
    let bytes = expert_bytes * routings.iter().map(|routing| routing.1).sum::<usize>() / ROUTINGS;
    Ok(measurement.of(plan, bytes, 6 * tokens * top_k * hidden * width))
}
