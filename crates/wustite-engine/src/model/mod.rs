//! The transformer: one step from token ids to sampled tokens.

mod layers;
mod noise;
mod plans;
mod weights;

pub(crate) use noise::Noise;
use plans::{Class, Shared};
use weights::Weights;
pub(crate) use weights::{Precision, Source};
use wustite::pager::PageCopy;
use wustite::{Batch, DType, Result, Sampling, Scope, Stream, Tensor, View};

use crate::ModelConfig;

pub(crate) const PAGE_SIZE: usize = 16;

/// The most that a step can hold.
#[derive(Clone, Copy)]
pub(crate) struct Capacity {
    pub tokens: usize,
    pub rows: usize,
    pub pages_per_row: usize,
    pub pool_pages: usize,
}

/// The sizes that operators are planned for. Decode graphs within one class launch the same kernels.
pub(crate) fn class_of(size: usize) -> usize {
    match size {
        0..=1 => 1,
        2..=8 => 8,
        129..=192 => 192,
        _ => size.next_power_of_two(),
    }
}

/// A step's device-side arguments. A row is a sequence, and padding rows have no tokens and no pages.
pub(crate) struct Arguments<'a> {
    /// Token `i` is `token_table[token_sources[i]]`, which lets it be one that the host has not seen yet.
    pub token_table: View<'a>,
    pub token_sources: View<'a>,
    pub positions: View<'a>,
    pub slots: View<'a>,
    pub ref_counts: View<'a>,
    pub batch: Batch<'a>,
    pub rows: usize,
    /// Each row's last token. Absent in a decode step, where row `i` is token `i`.
    pub last_tokens: Option<View<'a>>,
    pub seeds: View<'a>,
    pub sample_positions: View<'a>,
    pub temperature: View<'a>,
    pub top_k: View<'a>,
    pub top_p: View<'a>,
    pub min_p: View<'a>,
    pub sampled: View<'a>,
    pub logprobs: View<'a>,
    pub faults: View<'a>,
}

pub(crate) struct Model {
    config: ModelConfig,
    weights: Weights,
    shared: Shared,
    classes: Vec<Class>,
    buffers: Buffers,
    /// `[2 * layers, pages, page size, KV heads, head size]`: each layer's keys, then its values.
    pool: Tensor,
}

struct Buffers {
    token_ids: Tensor,
    residual: Tensor,
    qkv: Tensor,
    attended: Tensor,
    gated: Tensor,
    last: Tensor,
    logits: Tensor,
    /// Without fusion: a norm's output, a projection before it joins the residual, and gate and up.
    unfused: Option<[Tensor; 3]>,
}

impl Model {
    pub fn load(
        source: &Source,
        config: &ModelConfig,
        precision: Precision,
        capacity: Capacity,
        fused: bool,
        stream: &mut Stream,
    ) -> crate::Result<Self> {
        let device = stream.device().clone();
        // Planning comes first, so that a shape that the device cannot run is refused before the weights are read.
        let mut sizes: Vec<usize> = (1..=capacity.tokens).map(|size| class_of(size).min(capacity.tokens)).collect();
        sizes.dedup();
        let plan = |size| Class::plan(config, precision, capacity, size, fused, &device);
        let classes = sizes.into_iter().map(plan).collect::<Result<_>>()?;
        let shared = Shared::plan(config, precision, fused, &device)?;
        let weights = Weights::load(source, config, precision.weights, stream)?;

        let each_token = |width| Tensor::zeros(&device, precision.activations, &[capacity.tokens, width]);
        let buffers = Buffers {
            token_ids: Tensor::zeros(&device, DType::F32, &[capacity.tokens, 1])?,
            residual: each_token(config.hidden)?,
            qkv: each_token(config.qkv_width())?,
            attended: each_token(config.heads * config.head_dim)?,
            gated: each_token(config.intermediate)?,
            last: Tensor::zeros(&device, precision.activations, &[capacity.rows, config.hidden])?,
            logits: Tensor::zeros(&device, DType::F32, &[capacity.rows, config.vocabulary])?,
            unfused: match fused {
                true => None,
                false => {
                    Some([each_token(config.hidden)?, each_token(config.hidden)?, each_token(2 * config.intermediate)?])
                }
            },
        };
        let pool_shape = [2 * config.layers, capacity.pool_pages, PAGE_SIZE, config.kv_heads, config.head_dim];
        let pool = Tensor::zeros(&device, precision.activations, &pool_shape)?;
        Ok(Self { config: config.clone(), weights, shared, classes, buffers, pool })
    }

    pub fn class_sizes(&self) -> Vec<usize> {
        self.classes.iter().map(|class| class.size).collect()
    }

    /// Issues a step. It allocates nothing and reads nothing on the host, so it can be captured.
    pub fn forward(&mut self, s: &mut Scope<'_>, arguments: &Arguments<'_>) -> Result<()> {
        let (tokens, rows) = (arguments.positions.len(), arguments.rows);
        let token_ids = first(&mut self.buffers.token_ids, tokens)?;
        self.shared.gather_ids.run(s, arguments.token_sources, arguments.token_table, token_ids)?;
        let residual = first(&mut self.buffers.residual, tokens)?;
        self.shared.gather_rows.run(s, token_ids.reinterpret(DType::I32)?, self.weights.embedding.view(), residual)?;

        let class = class_for(&mut self.classes, tokens);
        class.append.update(s, arguments.slots, arguments.ref_counts)?;
        class.attention.update(s, arguments.batch)?;
        self.run_layers(s, arguments.positions)?;

        let mut hidden = match &mut self.buffers.unfused {
            Some([normed, ..]) => first(normed, tokens)?,
            None => first(&mut self.buffers.residual, tokens)?,
        };
        if let Some(last_tokens) = arguments.last_tokens {
            let last = first(&mut self.buffers.last, rows)?;
            self.shared.gather_rows.run(s, last_tokens, hidden, last)?;
            hidden = last;
        }
        let mut head =
            wustite::gemm::Weights::new(self.weights.head.as_ref().unwrap_or(&self.weights.embedding).view());
        if self.shared.unfused.is_none() {
            head = head.norm(self.weights.norm.view());
        }
        let (class, logits) = (class_for(&mut self.classes, rows), first(&mut self.buffers.logits, rows)?);
        class.head.run(s, hidden, head, logits)?;
        let sampling = Sampling::new(logits, arguments.seeds, arguments.sample_positions, arguments.sampled)
            .temperature(arguments.temperature)
            .top_k(arguments.top_k)
            .top_p(arguments.top_p)
            .min_p(arguments.min_p)
            .logprobs(arguments.logprobs)
            .faults(arguments.faults);
        class.sampler.run(s, sampling)
    }

    pub fn copy_page(&mut self, s: &mut Scope<'_>, copy: &PageCopy) -> Result<()> {
        let pool = self.pool.view_mut().narrow(2, 0..copy.tokens)?;
        s.copy(pool.select(1, copy.source as usize)?, pool.select(1, copy.target as usize)?)
    }

    pub fn pool(&mut self) -> View<'_> {
        self.pool.view_mut()
    }

    /// One row of the latest step's logits.
    pub fn logits(&self, row: usize) -> Result<Vec<f32>> {
        let mut logits = vec![0.0; self.config.vocabulary];
        self.buffers.logits.read(row * logits.len(), &mut logits)?;
        Ok(logits)
    }
}

fn first(tensor: &mut Tensor, rows: usize) -> Result<View<'_>> {
    tensor.view_mut().narrow(0, 0..rows)
}

fn class_for(classes: &mut [Class], size: usize) -> &mut Class {
    let index = classes.partition_point(|class| class.size < size);
    &mut classes[index]
}
