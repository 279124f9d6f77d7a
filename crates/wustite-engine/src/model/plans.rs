//! Every operator is planned once, and all layers share the plans.

use wustite::gemm::{Gemm, GemmSpec};
use wustite::{
    Activation, Append, AppendSpec, Attention, AttentionSpec, DType, Device, Embedding, EmbeddingSpec, GatedActivation,
    GatedActivationSpec, Result, RmsNorm, RmsNormSpec, Rope, RopeSpec, Sampler, SamplerSpec,
};

use super::{Capacity, PAGE_SIZE, Precision};
use crate::ModelConfig;

/// Plans that serve any number of tokens.
pub(super) struct Shared {
    pub gather_ids: Embedding,
    pub gather_rows: Embedding,
    pub rope: Rope,
    pub unfused: Option<Unfused>,
}

pub(super) struct Unfused {
    pub norm: RmsNorm,
    pub head_norm: RmsNorm,
    pub activation: GatedActivation,
}

impl Shared {
    pub fn plan(config: &ModelConfig, precision: Precision, fused: bool, device: &Device) -> Result<Self> {
        let dtype = precision.activations;
        let norm = |width| RmsNormSpec::new(dtype, width).epsilon(config.epsilon).plan(device);
        let unfused = || -> Result<Unfused> {
            let activation = GatedActivationSpec::new(dtype, Activation::Silu).plan(device)?;
            Ok(Unfused { norm: norm(config.hidden)?, head_norm: norm(config.head_dim)?, activation })
        };
        Ok(Self {
            // A gather only moves bits, so ids can pass as F32.
            gather_ids: EmbeddingSpec::new(DType::F32, 1).plan(device)?,
            gather_rows: EmbeddingSpec::new(dtype, config.hidden).plan(device)?,
            rope: RopeSpec::new(dtype, config.head_dim)
                .theta(config.rope.theta)
                .scaling(config.rope.scaling)
                .plan(device)?,
            unfused: (!fused).then(unfused).transpose()?,
        })
    }
}

/// Plans for up to `size` tokens. The head and the sampler are for up to `size` rows.
pub(super) struct Class {
    pub size: usize,
    pub qkv: Gemm,
    pub append: Append,
    pub attention: Attention,
    pub output: Gemm,
    pub gate_up: Gemm,
    pub down: Gemm,
    pub head: Gemm,
    pub sampler: Sampler,
}

impl Class {
    pub fn plan(
        config: &ModelConfig,
        precision: Precision,
        capacity: Capacity,
        size: usize,
        fused: bool,
        device: &Device,
    ) -> Result<Self> {
        let &ModelConfig { hidden, intermediate, heads, kv_heads, head_dim, vocabulary, .. } = config;
        let (dtype, rows) = (precision.activations, size.min(capacity.rows));
        let gemm = |rows, outputs, inputs| {
            GemmSpec::new(dtype, rows, outputs, inputs).weight_dtype(precision.weights).constant_weights(true)
        };
        let from_residual = |rows, outputs| match fused {
            true => gemm(rows, outputs, hidden).rms_norm(config.epsilon),
            false => gemm(rows, outputs, hidden),
        };
        let into_residual = |inputs| gemm(size, hidden, inputs).accumulate(fused);
        let gate_up = match fused {
            true => from_residual(size, intermediate).gated(Activation::Silu),
            false => from_residual(size, 2 * intermediate),
        };
        let attention = AttentionSpec::new(dtype, heads, kv_heads, head_dim).page_size(PAGE_SIZE);
        Ok(Self {
            size,
            qkv: from_residual(size, config.qkv_width()).bias(config.qkv_bias).plan(device)?,
            append: AppendSpec::new(dtype, kv_heads, head_dim).page_size(PAGE_SIZE).capacity(size).plan(device)?,
            attention: attention.capacity(rows, size, rows * capacity.pages_per_row).plan(device)?,
            output: into_residual(heads * head_dim).bias(config.output_bias).plan(device)?,
            gate_up: gate_up.plan(device)?,
            down: into_residual(intermediate).plan(device)?,
            head: from_residual(rows, vocabulary).output_dtype(DType::F32).plan(device)?,
            sampler: SamplerSpec::new(DType::F32, vocabulary).capacity(rows).plan(device)?,
        })
    }
}
