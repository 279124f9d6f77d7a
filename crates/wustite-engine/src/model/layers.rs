//! The transformer blocks, fused and unfused.

use wustite::gemm::Weights;
use wustite::{KvCache, Result, Rotation, Scope, Tensor, View};

use super::{Model, class_for, first};

impl Model {
    /// Runs every layer on the residual stream. Unfused, it also applies the final norm.
    pub(super) fn run_layers(&mut self, s: &mut Scope<'_>, positions: View<'_>) -> Result<()> {
        let Self { config, weights, shared, classes, buffers, pool } = self;
        let tokens = positions.len();
        let class = class_for(classes, tokens);
        let residual = first(&mut buffers.residual, tokens)?;
        let qkv = first(&mut buffers.qkv, tokens)?;
        let attended = first(&mut buffers.attended, tokens)?;
        let gated = first(&mut buffers.gated, tokens)?;

        let (heads, kv_heads) = (config.heads, config.kv_heads);
        let all_heads = qkv.reshape(&[tokens, heads + 2 * kv_heads, config.head_dim])?;
        let q = all_heads.narrow(1, 0..heads)?;
        let k = all_heads.narrow(1, heads..heads + kv_heads)?;
        let v = all_heads.narrow(1, heads + kv_heads..heads + 2 * kv_heads)?;
        let attended_heads = attended.reshape(q.shape())?;
        let pool = pool.view_mut();
        let cache_of = |layer: usize| KvCache::paged(pool.select(0, 2 * layer)?, pool.select(0, 2 * layer + 1)?);

        let Some((unfused, [normed, delta, gate_up])) = shared.unfused.as_ref().zip(buffers.unfused.as_mut()) else {
            for (index, layer) in weights.layers.iter().enumerate() {
                let cache = cache_of(index)?;
                let mut rotation = Rotation::new(&shared.rope, positions);
                if let Some([q_norm, k_norm]) = &layer.head_norms {
                    rotation = rotation.norms(q_norm.view(), k_norm.view(), config.epsilon);
                }
                class.qkv.run(
                    s,
                    residual,
                    biased(&layer.qkv, &layer.qkv_bias).norm(layer.attention_norm.view()),
                    qkv,
                )?;
                class.append.run_with_rope(s, rotation, q, k, v, &cache)?;
                class.attention.run(s, q, &cache, attended_heads)?;
                class.output.run(s, attended, biased(&layer.output, &layer.output_bias), residual)?;
                class.gate_up.run(s, residual, plain(&layer.gate_up).norm(layer.feed_forward_norm.view()), gated)?;
                class.down.run(s, gated, plain(&layer.down), residual)?;
            }
            return Ok(());
        };

        let (normed, delta, gate_up) = (first(normed, tokens)?, first(delta, tokens)?, first(gate_up, tokens)?);
        let gate = gate_up.narrow(1, 0..config.intermediate)?;
        let up = gate_up.narrow(1, config.intermediate..2 * config.intermediate)?;
        unfused.norm.run(s, residual, weights.layers[0].attention_norm.view(), normed)?;
        for (index, layer) in weights.layers.iter().enumerate() {
            let cache = cache_of(index)?;
            class.qkv.run(s, normed, biased(&layer.qkv, &layer.qkv_bias), qkv)?;
            if let Some([q_norm, k_norm]) = &layer.head_norms {
                unfused.head_norm.run(s, q, q_norm.view(), q)?;
                unfused.head_norm.run(s, k, k_norm.view(), k)?;
            }
            shared.rope.run(s, positions, q, k)?;
            class.append.run(s, k, v, &cache)?;
            class.attention.run(s, q, &cache, attended_heads)?;
            class.output.run(s, attended, biased(&layer.output, &layer.output_bias), delta)?;
            unfused.norm.run_with_residual(s, delta, residual, layer.feed_forward_norm.view(), normed)?;
            class.gate_up.run(s, normed, plain(&layer.gate_up), gate_up)?;
            unfused.activation.run(s, gate, up, gated)?;
            class.down.run(s, gated, plain(&layer.down), delta)?;
            let next_norm = weights.layers.get(index + 1).map_or(&weights.norm, |next| &next.attention_norm);
            unfused.norm.run_with_residual(s, delta, residual, next_norm.view(), normed)?;
        }
        Ok(())
    }
}

fn plain(matrix: &Tensor) -> Weights<'_> {
    Weights::new(matrix.view())
}

fn biased<'a>(matrix: &'a Tensor, bias: &'a Option<Tensor>) -> Weights<'a> {
    bias.as_ref().map_or(plain(matrix), |bias| plain(matrix).bias(bias.view()))
}
