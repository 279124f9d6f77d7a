"""Small random checkpoints, each with the same model in FP32 beside it. The engine's reference tools write them."""

import copy
import json
import shutil
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from safetensors.torch import load_file, save_file
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

sys.path.append(str(Path(__file__).parents[3] / "tools/reference"))
import logits
import quantized
import writers

# vLLM's kernels, which the checks on a GPU compare with, want heads and widths of 128.
DENSE = logits.TINY | {"model_type": "qwen3", "head_dim": 128, "vocab_size": 128, "dtype": "bfloat16"}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
HYBRID_TEXT = (logits.TINY | logits.QWEN3_5_MOE) | {
    "vocab_size": 128,
    "head_dim": 256,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "moe_intermediate_size": 256,
    "shared_expert_intermediate_size": 256,
    "mamba_ssm_dtype": "float32",
    "rope_parameters": ROPE | {"mrope_section": [11, 11, 10], "mrope_interleaved": True},
}
VISION = logits.QWEN_VISION | {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_heads": 2,
    "deepstack_visual_indexes": [],
}
HYBRID = {"model_type": "qwen3_5_moe", "text_config": HYBRID_TEXT, "vision_config": VISION, "dtype": "bfloat16"}
# Qwen3-Next interleaves the columns of its delta layers, and this one's shared expert is too wide to join the others.
NEXT = HYBRID_TEXT | {"model_type": "qwen3_next", "shared_expert_intermediate_size": 384, "rope_parameters": ROPE}
GROUPED = logits.TINY | {
    "model_type": "glm4_moe",
    "dtype": "bfloat16",
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
    "moe_intermediate_size": 128,
}
GPT_OSS = logits.tiny("gpt-oss") | {"intermediate_size": 256}
PLAIN = {
    "dense": DENSE,
    "tied-bias-f16": logits.tiny("qwen2-f16"),
    "moe": logits.tiny("qwen3-moe") | {"head_dim": 128, "moe_intermediate_size": 256},
    "grouped-moe": GROUPED,
    "gpt-oss": GPT_OSS,
    # In the one above, a token that rounding gives another expert moves as far as a wrong window would move it.
    "gpt-oss-every-expert": GPT_OSS | {"num_local_experts": 4, "num_experts_per_tok": 4},
    "hybrid": HYBRID,
    "next": NEXT,
}

_UNCONVERTED = ("linear_attn.in_proj_a", "linear_attn.in_proj_b", "linear_attn.conv1d", "mlp.gate")
BLOCK_FP8 = quantized.BLOCK_FP8 | {
    "activation_scheme": "dynamic",
    "modules_to_not_convert": [
        "lm_head",
        *(f"model.visual.blocks.0.{name}" for name in ("attn.qkv", "attn.proj", "mlp.linear_fc1", "mlp.linear_fc2")),
        *(f"model.visual.merger.linear_fc{index}" for index in (1, 2)),
        *(f"model.language_model.layers.{layer}.{name}" for layer in range(3) for name in _UNCONVERTED),
    ],
}
_ROUTERS = [f"model.layers.{layer}.mlp.gate" for layer in range(2)]
ROW_FP8 = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "ignore": ["lm_head", *_ROUTERS],
    "config_groups": {
        "all": {
            "targets": quantized.LINEAR,
            "weights": {"num_bits": 8, "type": "float", "strategy": "channel"},
            "input_activations": {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True},
        }
    },
}
TENSOR_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "ignored_layers": ["lm_head", *_ROUTERS]}


def _fp8(source: Path, folder: Path, config: dict[str, Any]) -> writers.Matrices:
    """A scale for each row or each matrix, also of experts, which compressed-tensors does not see in transformers."""
    stored = {name: tensor for file in source.glob("*.safetensors") for name, tensor in load_file(file).items()}
    exact = {name: tensor.float() for name, tensor in stored.items()}
    for name in [name for name in stored if name.endswith("_proj.weight")]:
        sizes = exact[name].abs()
        scales = (sizes.amax(1, keepdim=True) if "config_groups" in config else sizes.max()) / 448
        stored[name], stored[f"{name}_scale"] = (exact[name] / scales).to(torch.float8_e4m3fn), scales
        exact[name] = stored[name].float() * scales
    folder.mkdir()
    shutil.copy(source / "config.json", folder)
    save_file(exact, folder / "model.safetensors")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    matrices = {name: matrix.clone() for name, matrix in model.named_parameters()}
    save_file(stored, folder / "model.safetensors")
    writers.add_to_config(folder, config)
    return matrices


QUANTIZED = quantized.CASES | {
    "moe-fp8-row": quantized.Case(PLAIN["moe"], _fp8, ROW_FP8),
    "moe-fp8-tensor": quantized.Case(PLAIN["moe"], _fp8, TENSOR_FP8),
    "fp8": quantized.groups(DENSE, FP8_BLOCK=quantized.LINEAR),
    "hybrid-fp8": quantized.Case(HYBRID, writers.block_fp8, BLOCK_FP8),
}


# vLLM registers its own classes for some configs, which transformers' models cannot read.
_without_vllms_configs = mock.patch.dict(CONFIG_MAPPING._extra_content, clear=True)


@_without_vllms_configs
def write(name: str, root: Path) -> tuple[Path, Path]:
    """Returns the checkpoint for vLLM and the one for transformers, which it writes unless they are there."""
    folder = root / name
    done = folder / "written.json"
    if not done.exists():
        folder.mkdir(parents=True)
        with torch.no_grad():
            if name in PLAIN:
                logits.save_random(copy.deepcopy(PLAIN[name]), folder / "plain", "cpu")
            paths = [folder / "plain"] * 2 if name in PLAIN else quantized.write(copy.deepcopy(QUANTIZED[name]), folder)
        done.write_text(json.dumps([path.name for path in paths]))
    checkpoint, exact = json.loads(done.read_text())
    return folder / checkpoint, folder / exact


@_without_vllms_configs
def reference(exact: Path) -> Any:
    return writers.load(exact)[0]
