//! A checkpoint with the layers of Qwen2.5-1.5B and seeded random weights.

use std::collections::HashMap;
use std::path::Path;

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use serde_json::{Map, json};

use crate::VOCABULARY;

/// The last token, which no request is given.
const END: &str = "<end>";
const LAYERS: usize = 28;
const HIDDEN: usize = 1536;
const INNER: usize = 8960;
const HEADS: [usize; 2] = [12, 2];

pub fn write(folder: &Path, device: &Device) -> Result<()> {
    let config = json!({ "architectures": ["Qwen2ForCausalLM"], "vocab_size": VOCABULARY, "hidden_size": HIDDEN,
        "intermediate_size": INNER, "num_hidden_layers": LAYERS, "num_attention_heads": HEADS[0],
        "num_key_value_heads": HEADS[1], "max_position_embeddings": 4096, "rope_theta": 1e6, "rms_norm_eps": 1e-6,
        "hidden_act": "silu", "tie_word_embeddings": true });
    let words = (0..VOCABULARY - 1).map(|id| format!("w{id}")).chain([END.to_owned()]);
    let words: Map<_, _> = words.zip(0..).map(|(word, id)| (word, json!(id))).collect();
    let bytes = json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false });
    let tokenizer = json!({ "version": "1.0", "added_tokens": [], "pre_tokenizer": bytes, "decoder": bytes,
        "model": { "type": "BPE", "vocab": words, "merges": [] } });
    std::fs::create_dir_all(folder)?;
    let files = [("config", config), ("tokenizer", tokenizer), ("tokenizer_config", json!({ "eos_token": END }))];
    for (name, content) in files {
        std::fs::write(folder.join(format!("{name}.json")), content.to_string())?;
    }
    Ok(candle_core::safetensors::save(&weights(device)?, folder.join("model.safetensors"))?)
}

fn weights(device: &Device) -> Result<HashMap<String, Tensor>> {
    let keys = HIDDEN / HEADS[0] * HEADS[1];
    let layer: [(_, &[usize]); 12] = [
        ("input_layernorm.weight", &[HIDDEN]),
        ("self_attn.q_proj.weight", &[HIDDEN, HIDDEN]),
        ("self_attn.q_proj.bias", &[HIDDEN]),
        ("self_attn.k_proj.weight", &[keys, HIDDEN]),
        ("self_attn.k_proj.bias", &[keys]),
        ("self_attn.v_proj.weight", &[keys, HIDDEN]),
        ("self_attn.v_proj.bias", &[keys]),
        ("self_attn.o_proj.weight", &[HIDDEN, HIDDEN]),
        ("post_attention_layernorm.weight", &[HIDDEN]),
        ("mlp.gate_proj.weight", &[INNER, HIDDEN]),
        ("mlp.up_proj.weight", &[INNER, HIDDEN]),
        ("mlp.down_proj.weight", &[HIDDEN, INNER]),
    ];
    let layers = (0..LAYERS).flat_map(|index| layer.map(|(name, shape)| (format!("layers.{index}.{name}"), shape)));
    let ends: [(_, &[usize]); 2] =
        [("embed_tokens.weight".to_owned(), &[VOCABULARY, HIDDEN]), ("norm.weight".to_owned(), &[HIDDEN])];
    device.set_seed(1)?;
    let random = |(name, shape): (String, &[usize])| {
        let mean = if name.ends_with("norm.weight") { 1f32 } else { 0.0 };
        Ok((format!("model.{name}"), Tensor::randn(mean, 0.02, shape, device)?.to_dtype(DType::BF16)?))
    };
    layers.chain(ends).map(random).collect()
}
