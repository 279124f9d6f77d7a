//! Self-attention over the KV cache, with its projections and RoPE.

use std::sync::Arc;

use wustite::{
    Activation, Append, AppendSpec, AttentionOptions, Batch, DType, Device, GatedActivation, GatedActivationSpec,
    Result, Rope, RopeScaling, Rotation, Scope, Tensor, View,
};

use super::classes::{PerClass, classes_to};
use super::norm::Norm;
use super::{Buffer, Linear, LinearSpec, Loader, NormSpec, Pass, Setup, cache_scales};
use crate::cache::{Layout, Need, Place};

/// All that the library's attention is planned from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Heads {
    pub queries: usize,
    pub kv: usize,
    pub dim: usize,
    /// The keys that a query sees, its own among them. None for all.
    pub window: Option<usize>,
    /// From a dot product to a logit.
    pub scale: f32,
    /// Whether each head of Q is followed by as many gates for that head's output.
    pub gated: bool,
}

impl Heads {
    /// The heads' worth of numbers that the projection of Q gives.
    pub fn projected_queries(&self) -> usize {
        if self.gated { 2 * self.queries } else { self.queries }
    }

    /// Q, K and V side by side, and what attention makes of them.
    pub(super) fn buffers(&self) -> [Buffer; 2] {
        let qkv = Buffer { role: "qkv", width: (self.projected_queries() + 2 * self.kv) * self.dim };
        [qkv, Buffer { role: "attended", width: self.queries * self.dim }]
    }

    /// Whether attention applies its gate itself. A GPU would run smaller heads at this size.
    fn gates_in_attention(&self, setup: Setup, device: &Device) -> bool {
        self.gated && setup.fused && (self.dim == 256 || device.is_cpu())
    }

    pub(super) fn cache_need(&self) -> Need {
        Need { window: self.window, width: self.kv * self.dim }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct RopeSpec {
    pub theta: f64,
    pub scaling: Option<RopeScaling>,
    /// Of a head: the part at its start that is rotated.
    pub fraction: f64,
}

impl RopeSpec {
    pub fn rotated(&self, head_dim: usize) -> usize {
        (head_dim as f64 * self.fraction) as usize
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct AttentionSpec {
    pub heads: Heads,
    pub qkv: LinearSpec,
    /// For each head of Q, and of K. They differ only in their weights.
    pub head_norms: Option<[NormSpec; 2]>,
    /// For each head of V. Where `qkv` has no third module, it makes V from K as that is projected.
    pub value_norm: Option<NormSpec>,
    pub rope: RopeSpec,
    /// The module that holds `sinks`: for each head, the logit of a key whose value is zero.
    pub sinks: Option<String>,
    /// The module that may hold the scales of an FP8 cache.
    pub cache_scales: Option<String>,
    pub output: LinearSpec,
}

pub(crate) struct Attention {
    heads: Heads,
    qkv: Linear,
    head_norms: Option<([Norm; 2], NormSpec)>,
    value_norm: Option<Norm>,
    values_from_keys: bool,
    rope: Arc<Rope>,
    sinks: Option<Tensor>,
    /// Of the keys and of the values, in an FP8 cache.
    cache_scales: Option<[Tensor; 2]>,
    place: Place,
    /// Its index in [`AttentionPlans`].
    plans: usize,
    /// For a gate that attention does not apply itself.
    gate: Option<Arc<GatedActivation>>,
    output: Linear,
    fused: bool,
}

impl AttentionSpec {
    pub(super) fn load(&self, loader: &mut Loader<'_>, all: &mut AttentionPlans) -> crate::Result<Attention> {
        let (place, plans) = all.next_layer(self.heads)?;
        let Setup { precision, fused, .. } = loader.setup;
        let RopeSpec { theta, scaling, .. } = self.rope;
        let rope = wustite::RopeSpec::new(precision.activations, self.heads.dim).theta(theta).scaling(scaling);
        let head_norms = match &self.head_norms {
            Some([q, k]) => Some(([q.load(loader)?, k.load(loader)?], q.clone())),
            None => None,
        };
        let rope = loader.plan(rope.rotary_dim(self.rope.rotated(self.heads.dim)), wustite::RopeSpec::plan)?;
        let gates_apart = self.heads.gated && !self.heads.gates_in_attention(loader.setup, &all.device);
        let gate = gates_apart.then(|| GatedActivationSpec::new(precision.activations, Activation::Sigmoid));
        let gate = gate.map(|spec| loader.plan(spec, GatedActivationSpec::plan)).transpose()?;
        let (qkv, output) = (self.qkv.load(loader)?, self.output.load(loader)?);
        let sinks =
            self.sinks.as_ref().map(|module| loader.floats(module, "sinks", self.heads.queries, 0.0)).transpose()?;
        let value_norm = self.value_norm.as_ref().map(|norm| norm.load(loader)).transpose()?;
        let values_from_keys = self.qkv.modules.len() == 2;
        let cache_scales = (precision.cache == DType::F8E4M3)
            .then(|| cache_scales::load(self.cache_scales.as_deref(), self.heads.kv, loader));
        Ok(Attention {
            heads: self.heads,
            qkv,
            head_norms,
            value_norm,
            values_from_keys,
            rope,
            sinks,
            cache_scales: cache_scales.transpose()?,
            place,
            plans,
            gate,
            output,
            fused,
        })
    }
}

impl Attention {
    pub(super) fn run(&self, s: &mut Scope<'_>, pass: &Pass<'_>, all: &mut AttentionPlans) -> Result<()> {
        let (Heads { queries, kv, dim, .. }, tokens) = (self.heads, pass.positions.len());
        let [qkv, attended] = self.heads.buffers().map(|buffer| pass.buffer(buffer));
        let projected = self.heads.projected_queries();
        let heads = qkv.reshape(&[tokens, projected + 2 * kv, dim])?;
        let q_and_gates = heads.narrow(1, 0..projected)?.reshape(&[tokens, queries, projected / queries * dim])?;
        let q = q_and_gates.narrow(2, 0..dim)?;
        let k = heads.narrow(1, projected..projected + kv)?;
        let v = heads.narrow(1, projected + kv..projected + 2 * kv)?;
        let mut cache = pass.pool.layer(self.place, kv, dim)?;
        if let Some([keys, values]) = &self.cache_scales {
            cache = cache.scales(keys.view(), values.view())?;
        }
        let Operators { append, attention } = all.kinds[self.plans].operators(tokens, all.decode);

        self.qkv.read(s, pass, qkv)?;
        if let Some(norm) = &self.value_norm {
            norm.plan.run(s, if self.values_from_keys { k } else { v }, norm.weight.view(), v)?;
        }
        let mut rotation = Rotation::new(&self.rope, pass.positions);
        if self.fused {
            if let Some(([q_norm, k_norm], spec)) = &self.head_norms {
                rotation = rotation
                    .norms(q_norm.weight.view(), k_norm.weight.view(), spec.epsilon)
                    .norm_weight_offset(spec.offset);
            }
            append.run_with_rope(s, rotation, q, k, v, &cache)?;
        } else {
            for (norm, x) in self.head_norms.iter().flat_map(|(norms, _)| norms).zip([q, k]) {
                norm.plan.run(s, x, norm.weight.view(), x)?;
            }
            rotation.run(s, q, k)?;
            append.run(s, k, v, &cache)?;
        }
        let options = self.sinks.iter().fold(AttentionOptions::new(), |options, sinks| options.sinks(sinks.view()));
        let out = attended.reshape(q.shape())?;
        let gates = self.heads.gated.then(|| q_and_gates.narrow(2, dim..2 * dim)).transpose()?;
        if let Some((gate, gates)) = self.gate.as_ref().zip(gates) {
            attention.run_with(s, q, &cache, out, options)?;
            gate.run(s, gates, out, out)?;
        } else {
            attention.run_with(s, q, &cache, out, gates.into_iter().fold(options, AttentionOptions::gate))?;
        }
        self.output.add(s, pass, attended)
    }
}

/// A step's arguments for one cache group.
pub(crate) struct GroupStep<'a> {
    pub slots: View<'a>,
    pub batch: Batch<'a>,
}

/// The plans that are updated once for each step, and then serve every layer with the same heads.
pub(crate) struct AttentionPlans {
    kinds: Vec<Kind>,
    /// Whether every sequence of the latest step has one token.
    decode: bool,
    layout: Layout,
    layers: usize,
    setup: Setup,
    device: Device,
}

struct Kind {
    heads: Heads,
    group: usize,
    /// Decode and prompts take different kernels for the same number of tokens.
    decode: PerClass<Operators>,
    prompts: PerClass<Operators>,
}

struct Operators {
    append: Append,
    attention: wustite::Attention,
}

impl Kind {
    fn operators(&mut self, tokens: usize, decode: bool) -> &mut Operators {
        if decode { self.decode.get_mut(tokens) } else { self.prompts.get_mut(tokens) }
    }
}

impl AttentionPlans {
    pub fn new(layout: &Layout, setup: Setup, device: &Device) -> Self {
        Self { kinds: Vec::new(), decode: false, layout: layout.clone(), layers: 0, setup, device: device.clone() }
    }

    /// The next layer's place in the cache, and the index of its plans.
    fn next_layer(&mut self, heads: Heads) -> Result<(Place, usize)> {
        let place = self.layout.places[self.layers];
        self.layers += 1;
        if let Some(index) = self.kinds.iter().position(|kind| kind.heads == heads) {
            return Ok((place, index));
        }
        let capacity = self.setup.capacity;
        let decode = PerClass::plan(capacity.rows, |tokens| self.plan(heads, place.group, tokens, 1))?;
        let prompts = PerClass::plan(capacity.tokens, |tokens| self.plan(heads, place.group, tokens, tokens))?;
        self.kinds.push(Kind { heads, group: place.group, decode, prompts });
        Ok((place, self.kinds.len() - 1))
    }

    /// Of the plans that layers with these heads would take. One that cannot be planned is refused as its layer loads.
    pub fn workspace_bytes(&self, layers: impl Iterator<Item = Heads>) -> usize {
        let (capacity, mut counted, mut bytes) = (self.setup.capacity, Vec::new(), 0);
        for (heads, place) in layers.zip(&self.layout.places) {
            if !counted.contains(&heads) {
                let decode = classes_to(capacity.rows).map(|tokens| self.specs(heads, place.group, tokens, 1));
                let prompts = classes_to(capacity.tokens).map(|tokens| self.specs(heads, place.group, tokens, tokens));
                bytes += decode.chain(prompts).flat_map(|(_, spec)| spec.workspace_bytes(&self.device)).sum::<usize>();
                counted.push(heads);
            }
        }
        bytes
    }

    fn plan(&self, heads: Heads, group: usize, tokens: usize, longest_query: usize) -> Result<Operators> {
        let (append, attention) = self.specs(heads, group, tokens, longest_query);
        Ok(Operators { append: append.plan(&self.device)?, attention: attention.plan(&self.device)? })
    }

    fn specs(
        &self,
        heads: Heads,
        group: usize,
        tokens: usize,
        longest_query: usize,
    ) -> (AppendSpec, wustite::AttentionSpec) {
        let (Setup { precision, capacity, batch_invariant, .. }, group) = (self.setup, self.layout.groups[group]);
        let rows = tokens.min(capacity.rows);
        let append = AppendSpec::new(precision.activations, heads.kv, heads.dim).page_size(group.page_tokens);
        let attention = wustite::AttentionSpec::new(precision.activations, heads.queries, heads.kv, heads.dim)
            .page_size(group.page_tokens)
            .cache_dtype(precision.cache)
            .scale(heads.scale)
            .longest_query(longest_query)
            .output_gate(heads.gates_in_attention(self.setup, &self.device))
            .batch_invariant(batch_invariant)
            .capacity(rows, tokens, rows * group.table_length(capacity.context));
        let attention = heads.window.map_or(attention, |keys| attention.window(keys));
        (append.cache_dtype(precision.cache).capacity(tokens), attention)
    }

    /// Starts a step. `decode` says that every sequence has one token.
    pub fn update(
        &mut self,
        s: &mut Scope<'_>,
        groups: &[GroupStep<'_>],
        ref_counts: View<'_>,
        decode: bool,
    ) -> Result<()> {
        self.decode = decode;
        for kind in &mut self.kinds {
            let GroupStep { slots, batch } = groups[kind.group];
            let Operators { append, attention } = kind.operators(slots.len(), decode);
            append.update(s, slots, ref_counts)?;
            attention.update(s, batch)?;
        }
        Ok(())
    }
}
