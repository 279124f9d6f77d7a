//! The weights on the device, with Q, K and V stacked in one matrix, and gate and up in another.

use half::{bf16, f16};
use rayon::prelude::*;
use wustite::{DType, Device, Stream, Tensor};

use super::noise::Noise;
use crate::checkpoint::WeightFiles;
use crate::{Checkpoint, ModelConfig, Result};

const EMBEDDING: &str = "model.embed_tokens.weight";
/// Conversion goes through host memory in pieces of this many numbers.
const PIECE: usize = 1 << 22;
/// The spread that `transformers` gives an untrained model.
const RANDOM_DEVIATION: f32 = 0.02;

pub(super) struct Weights {
    pub embedding: Tensor,
    pub layers: Vec<Layer>,
    pub norm: Tensor,
    /// Absent when the embedding serves.
    pub head: Option<Tensor>,
}

pub(super) struct Layer {
    pub attention_norm: Tensor,
    pub qkv: Tensor,
    pub qkv_bias: Option<Tensor>,
    /// For each head of Q, and of K.
    pub head_norms: Option<[Tensor; 2]>,
    pub output: Tensor,
    pub output_bias: Option<Tensor>,
    pub feed_forward_norm: Tensor,
    pub gate_up: Tensor,
    pub down: Tensor,
}

#[derive(Clone, Copy)]
pub(crate) struct Precision {
    pub weights: DType,
    /// Activations and the KV cache.
    pub activations: DType,
}

pub(crate) enum Source {
    Files(WeightFiles),
    Random(u64),
}

impl Source {
    pub fn open(checkpoint: &Checkpoint) -> Result<Self> {
        checkpoint.random_seed.map_or_else(|| checkpoint.weight_files().map(Self::Files), |seed| Ok(Self::Random(seed)))
    }

    /// The CPU keeps the weights as they are and computes in F32. A GPU uses 16 bits for both.
    pub fn precision(&self, config: &ModelConfig, device: &Device) -> Result<Precision> {
        let stored = match self {
            Self::Files(files) => files.get(EMBEDDING, &[config.vocabulary, config.hidden])?.dtype,
            Self::Random(_) => config.dtype.unwrap_or(DType::BF16),
        };
        Ok(match stored {
            _ if device.is_cpu() => Precision { weights: stored, activations: DType::F32 },
            DType::F16 => Precision { weights: DType::F16, activations: DType::F16 },
            _ => Precision { weights: DType::BF16, activations: DType::BF16 },
        })
    }
}

impl Weights {
    pub fn load(source: &Source, config: &ModelConfig, dtype: DType, stream: &mut Stream) -> Result<Self> {
        let origin = match source {
            Source::Files(files) => Origin::Files(files),
            Source::Random(seed) => Origin::Noise(Noise::new(stream.device(), dtype, RANDOM_DEVIATION, *seed)?),
        };
        let mut loader = Loader { origin, stream, config, dtype };
        let table =
            |loader: &mut Loader<'_>, name: &str| loader.stack(&[(name.into(), config.vocabulary)], &[config.hidden]);
        Ok(Self {
            embedding: table(&mut loader, EMBEDDING)?,
            layers: (0..config.layers).map(|index| loader.layer(index)).collect::<Result<_>>()?,
            norm: loader.norm("model.norm.weight".into(), config.hidden)?,
            head: (!config.tied_embeddings).then(|| table(&mut loader, "lm_head.weight")).transpose()?,
        })
    }
}

enum Origin<'a> {
    Files(&'a WeightFiles),
    Noise(Noise),
}

struct Loader<'a> {
    origin: Origin<'a>,
    stream: &'a mut Stream,
    config: &'a ModelConfig,
    dtype: DType,
}

/// A tensor's name, and its first dimension.
type Part = (String, usize);

impl Loader<'_> {
    fn layer(&mut self, index: usize) -> Result<Layer> {
        let config = self.config;
        let &ModelConfig { hidden, intermediate, head_dim, .. } = config;
        let (queries, keys) = (config.heads * head_dim, config.kv_heads * head_dim);
        let name = |name: &str| format!("model.layers.{index}.{name}");
        let qkv = |kind| {
            [("q", queries), ("k", keys), ("v", keys)].map(|(x, n)| (name(&format!("self_attn.{x}_proj.{kind}")), n))
        };
        let gate_up = ["mlp.gate_proj.weight", "mlp.up_proj.weight"].map(|part| (name(part), intermediate));
        let head_norm = |part| self.norm(name(part), head_dim);
        let head_norms = match config.head_norms {
            true => Some([head_norm("self_attn.q_norm.weight")?, head_norm("self_attn.k_norm.weight")?]),
            false => None,
        };
        Ok(Layer {
            attention_norm: self.norm(name("input_layernorm.weight"), hidden)?,
            qkv: self.stack(&qkv("weight"), &[hidden])?,
            qkv_bias: config.qkv_bias.then(|| self.stack(&qkv("bias"), &[])).transpose()?,
            head_norms,
            output: self.stack(&[(name("self_attn.o_proj.weight"), hidden)], &[queries])?,
            output_bias: config
                .output_bias
                .then(|| self.stack(&[(name("self_attn.o_proj.bias"), hidden)], &[]))
                .transpose()?,
            feed_forward_norm: self.norm(name("post_attention_layernorm.weight"), hidden)?,
            gate_up: self.stack(&gate_up, &[hidden])?,
            down: self.stack(&[(name("mlp.down_proj.weight"), hidden)], &[intermediate])?,
        })
    }

    fn norm(&self, name: String, width: usize) -> Result<Tensor> {
        let dtype = self.dtype;
        if let Origin::Files(files) = self.origin {
            return read_stacked(files, &[(name, width)], &[], dtype, self.stream.device());
        }
        let mut ones = Tensor::zeros(self.stream.device(), dtype, &[width])?;
        ones.write_bytes(0, &narrow(&vec![1.0; width], dtype))?;
        Ok(ones)
    }

    /// Joins tensors along their first dimension. `inner` is the rest of their shape.
    fn stack(&mut self, parts: &[Part], inner: &[usize]) -> Result<Tensor> {
        let dtype = self.dtype;
        match &mut self.origin {
            Origin::Files(files) => read_stacked(files, parts, inner, dtype, self.stream.device()),
            Origin::Noise(noise) => {
                let mut tensor = Tensor::zeros(self.stream.device(), dtype, &stacked_shape(parts, inner))?;
                self.stream.scope(|s| noise.fill(s, tensor.view_mut()))?;
                Ok(tensor)
            }
        }
    }
}

fn stacked_shape(parts: &[Part], inner: &[usize]) -> Vec<usize> {
    [&[parts.iter().map(|part| part.1).sum()], inner].concat()
}

fn read_stacked(files: &WeightFiles, parts: &[Part], inner: &[usize], dtype: DType, device: &Device) -> Result<Tensor> {
    let stored = parts.iter().map(|(name, rows)| files.get(name, &[&[*rows], inner].concat()));
    let stored = stored.collect::<Result<Vec<_>>>()?;
    let mut tensor = Tensor::zeros(device, dtype, &stacked_shape(parts, inner))?;
    let mut offset = 0;
    for part in stored {
        for piece in part.bytes.chunks(PIECE * part.dtype.size()) {
            let converted = (part.dtype != dtype).then(|| narrow(&widen(piece, part.dtype), dtype));
            let bytes = converted.as_deref().unwrap_or(piece);
            tensor.write_bytes(offset, bytes)?;
            offset += bytes.len();
        }
    }
    Ok(tensor)
}

fn widen(bytes: &[u8], dtype: DType) -> Vec<f32> {
    match dtype {
        DType::BF16 => bytes.as_chunks().0.par_iter().map(|&x| bf16::from_le_bytes(x).to_f32()).collect(),
        DType::F16 => bytes.as_chunks().0.par_iter().map(|&x| f16::from_le_bytes(x).to_f32()).collect(),
        _ => bytes.as_chunks().0.par_iter().map(|&x| f32::from_le_bytes(x)).collect(),
    }
}

pub(super) fn narrow(values: &[f32], dtype: DType) -> Vec<u8> {
    let halves = |round: fn(f32) -> [u8; 2]| values.par_iter().map(|&x| round(x)).collect::<Vec<_>>().into_flattened();
    match dtype {
        DType::BF16 => halves(|x| bf16::from_f32(x).to_le_bytes()),
        DType::F16 => halves(|x| f16::from_f32(x).to_le_bytes()),
        _ => bytemuck::cast_slice(values).to_vec(),
    }
}
