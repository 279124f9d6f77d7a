"""The gated delta layers of Qwen3.5 and Qwen3-Next."""

import functools
from typing import Any, cast

import torch
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.linear import LinearBase

from wustite_vllm import ledger, rejections
from wustite_vllm.layers import methods
from wustite_vllm.layers.model import Model, attempt, kind, require

PART = "delta"


def adopt(model: Model) -> None:
    clears_padding = any(_may_mind_padding(layer) for _, layer in model.modules())
    for name, layer in model.modules():
        if kind(layer).endswith("GatedDeltaNetAttention"):
            with attempt(PART, name):
                _take(model, name, layer)
                layer.clears_padding = clears_padding


def _may_mind_padding(layer: Any) -> bool:
    """No request writes the rows of padding, and a NaN there would spoil a scale that vLLM takes over all rows."""
    if isinstance(layer, MoERunner):
        return not isinstance(layer.routed_experts.quant_method, methods.Adopted)
    return isinstance(layer, LinearBase) and not methods.is_ours_or_plain(layer)


@functools.cache
def _size_pages_by_layers(model_class: Any) -> None:
    """vLLM asks a model's class, and not its layers, how large a page must be to hold a state."""
    from wustite_vllm.layers.delta_layer import WustiteGatedDeltaNet

    stock = model_class.get_mamba_state_shape_from_config

    def shapes(vllm_config: Any) -> Any:
        layers = vllm_config.compilation_config.static_forward_context.values()
        ours = next((layer for layer in layers if isinstance(layer, WustiteGatedDeltaNet)), None)
        return stock(vllm_config) if ours is None else ours.get_state_shape()

    model_class.get_mamba_state_shape_from_config = staticmethod(shapes)


def _take(model: Model, name: str, layer: Any) -> None:
    require(kind(layer) == "QwenGatedDeltaNetAttention", f"it is a {kind(layer)}")
    # These import vLLM's own kernels for the layer, which only such a model needs.
    from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

    from wustite_vllm.layers.delta_layer import WustiteGatedDeltaNet
    from wustite_vllm.layers.delta_steps import Prompts

    cache, (history, states, *more) = model.vllm_config.cache_config, layer.get_state_dtype()
    require(not model.vllm_config.speculative_config, "speculation needs a state after each drafted token")
    require(not more, "it keeps more than its state and its history")
    require(getattr(cache, "mamba_cache_mode", None) != "all", "every block of the prefix cache needs a state")
    require(states == torch.float32, f"its state is {states} (--mamba-ssm-cache-dtype float32 would do)")
    require(history == model.dtype, f"its convolution's history is {history}")
    require(not is_conv_state_dim_first(), "its convolution's history has the channels first")
    require(layer.conv_kernel_size == 4 and layer.conv1d.bias is None, "its convolution has another form")
    require(layer.head_k_dim == layer.head_v_dim, "its keys and values differ in size")
    require({layer.activation, layer.norm.activation} <= {"silu", "swish"}, "it has an activation other than SiLU")
    require(getattr(layer, "beta_scale", 1.0) == 1.0, "its beta is scaled")
    # Another engine, or a stage with no such layer, would expect vLLM's own pages.
    is_alone = (
        not model.vllm_config.kv_transfer_config and model.vllm_config.parallel_config.pipeline_parallel_size == 1
    )
    prompts = Prompts.shared_by(model, layer, "journaled" if is_alone else "plain")

    _size_pages_by_layers(cast(Any, type(model.root)))
    layer.__class__ = WustiteGatedDeltaNet
    layer.prompts, layer.usage = prompts, ledger.take(PART, name)
    rejections.watch()
