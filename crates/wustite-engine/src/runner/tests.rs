//! What a step launches, on the emulator.

use serde_json::{Value, json};
use wustite::KernelSet;

use super::*;

fn checkpoint(family: &str, blocks: usize, more: Value) -> Checkpoint {
    let mut config = json!({
        "model_type": family, "num_hidden_layers": blocks, "hidden_size": 64, "intermediate_size": 64,
        "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 64, "vocab_size": 64,
    });
    more.as_object().into_iter().flatten().for_each(|(key, value)| config[key] = value.clone());
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    Checkpoint::random(folder.path().to_str().unwrap(), 0).unwrap()
}

fn emulator() -> Device {
    Device::emulated(KernelSet::Hopper)
}

/// The kernels in the graph of a decode step.
fn launches(family: &str, blocks: usize) -> usize {
    let factors = json!({ "embedding_multiplier": 12, "residual_multiplier": 0.22, "logits_scaling": 8 });
    let options = Options::new().max_sequences(1).max_batched_tokens(1).kv_cache_tokens(16);
    let runner = Runner::new(&checkpoint(family, blocks, factors), &emulator(), &options).unwrap();
    runner.work.buckets[0].graph.nodes().kernels
}

/// Each of Gemma's layers ends in a norm, which takes over the residual add.
#[test]
fn a_fused_block_is_six_launches_or_eight_in_gemma() {
    for family in ["llama", "mistral", "qwen2", "qwen3", "granite", "gemma3_text"] {
        let expected = if family == "gemma3_text" { 8 } else { 6 };
        assert_eq!(launches(family, 2) - launches(family, 1), expected, "{family}");
    }
}

#[test]
fn the_35_buckets_share_8_executables_with_two_cache_groups_too() {
    let windows = json!({ "use_sliding_window": true, "max_window_layers": 1 });
    let options = Options::new().max_batched_tokens(256).kv_cache_tokens(16);
    let runner = Runner::new(&checkpoint("qwen3", 2, windows), &emulator(), &options).unwrap();
    let statistics = runner.graph_statistics().unwrap();
    assert_eq!((statistics.captures, statistics.executables, statistics.updates), (35, 8, 0));
}

/// Every other block has a delta layer.
fn hybrid(blocks: usize) -> Checkpoint {
    let delta = json!({ "full_attention_interval": 2, "linear_num_key_heads": 1, "linear_num_value_heads": 1 });
    checkpoint("qwen3_5_text", blocks, delta)
}

#[test]
fn a_block_is_five_launches_with_a_delta_layer_and_seven_with_gated_attention() {
    let options = Options::new().max_sequences(1).max_batched_tokens(1).kv_cache_tokens(16);
    let runner = |blocks| Runner::new(&hybrid(blocks), &emulator(), &options).unwrap();
    let [two, three, four] = [2, 3, 4].map(|blocks| runner(blocks).work.buckets[0].graph.nodes().kernels);
    assert_eq!((three - two, four - three), (5, 7));
}

/// Qwen3.5-35B-A3B in FP8, with its kinds of layers and formats, but narrow.
#[test]
fn a_step_of_the_fp8_mixture_is_six_launches_for_a_delta_block_and_seven_for_attention() {
    let more = json!({
        "full_attention_interval": 2, "linear_num_key_heads": 1, "linear_num_value_heads": 1, "head_dim": 256,
        "num_experts": 16, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64,
        "quantization_config": {
            "quant_method": "fp8", "weight_block_size": [128, 128],
            "modules_to_not_convert": ["in_proj_a", "in_proj_b"],
        },
    });
    let options = Options::new().max_sequences(1).max_batched_tokens(1).kv_cache_tokens(16);
    let runner = |blocks| Runner::new(&checkpoint("qwen3_5_moe_text", blocks, more.clone()), &emulator(), &options);
    let [two, three, four] = [2, 3, 4].map(|blocks| runner(blocks).unwrap().work.buckets[0].graph.nodes().kernels);
    assert_eq!((three - two, four - three, two - (four - two)), (6, 7, 8));
}

#[test]
fn bf16_gates_take_a_launch_only_where_the_fp8_product_rounds_its_input() {
    let launches = |left_out: &[&str]| {
        let more = json!({
            "full_attention_interval": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 16,
            "quantization_config": { "quant_method": "fp8", "modules_to_not_convert": left_out },
        });
        let options = Options::new().max_sequences(24).max_batched_tokens(24).kv_cache_tokens(16).saved_states(0);
        let runner = Runner::new(&checkpoint("qwen3_5_text", 2, more), &emulator(), &options).unwrap();
        Vec::from_iter(runner.work.buckets.iter().map(|bucket| bucket.graph.nodes().kernels))
    };
    let (plain, fp8) = (launches(&["in_proj_a", "in_proj_b"]), launches(&[]));
    assert_eq!(Vec::from_iter(plain.iter().zip(fp8).map(|(plain, fp8)| plain - fp8)), [0, 0, 0, 0, 0, 1]);
}

#[test]
fn the_35_buckets_share_8_executables_with_recurrent_states_too() {
    let options = Options::new().max_batched_tokens(256).kv_cache_tokens(16);
    let statistics = Runner::new(&hybrid(2), &emulator(), &options).unwrap().graph_statistics().unwrap();
    assert_eq!((statistics.captures, statistics.executables, statistics.updates), (35, 8, 0));
}

/// Both steps have 64 tokens, and the engine allows 64 sequences in either.
#[test]
fn a_prompt_takes_the_warpgroup_kernel_and_as_many_decodes_do_not() {
    let (device, heads) = (emulator(), json!({ "num_attention_heads": 4 }));
    let options = Options::new().max_sequences(64).max_batched_tokens(64).graphs(false);
    let mut engine = crate::Engine::new(&checkpoint("qwen3", 1, heads), &device, &options.max_context(80)).unwrap();
    for (requests, length, kernel) in [(1, 64, "attend_warpgroups_bf16_64"), (64, 1, "attend_warps_bf16_64")] {
        device.take_launched();
        (0..requests).for_each(|_| _ = engine.add(&crate::Request::new(vec![1; length]).max_tokens(1)).unwrap());
        assert_eq!(engine.step().unwrap().len(), requests);
        let attention: Vec<_> = device.take_launched().into_iter().filter(|name| name.starts_with("attend")).collect();
        assert_eq!(attention, [kernel]);
    }
}
