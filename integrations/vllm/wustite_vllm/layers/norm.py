"""The two norms of each block, with their additions to the residual stream.

vLLM's own kernel for those is as fast alone. But ours lets the next product start to load its weights while the last
one still runs, and a kernel of vLLM's between the two would prevent that.
"""

import weakref
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import LinearBase

import wustite
from wustite_vllm import ledger
from wustite_vllm.layers import methods
from wustite_vllm.layers.model import Model, attempt, kind, require

PART = "norm"
# These call each norm on a matrix, and do not use its first argument again if they give a second.
_BLOCKS = (
    "LlamaDecoderLayer",
    "Qwen2DecoderLayer",
    "Qwen3DecoderLayer",
    "Qwen3MoeDecoderLayer",
    "Qwen3NextDecoderLayer",
    "Qwen3_5DecoderLayer",
    "TransformerBlock",
)
_NORMS = ("input_layernorm", "post_attention_layernorm")
_WEIGHT_OFFSETS = {"RMSNorm": 0.0, "GemmaRMSNorm": 1.0, "Qwen3_5RMSNorm": 1.0}

# By the address of the weight.
_usages: "weakref.WeakValueDictionary[int, ledger.Usage]" = weakref.WeakValueDictionary()


class WustiteRMSNorm(torch.nn.Module):
    def __init__(self, norm: Any, usage: ledger.Usage) -> None:
        super().__init__()
        self.weight, self.variance_epsilon, self.offset = (
            norm.weight,
            norm.variance_epsilon,
            _WEIGHT_OFFSETS[kind(norm)],
        )
        self.usage = _usages[self.weight.data_ptr()] = usage

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        out = torch.empty_like(x)
        if residual is None:
            torch.ops.wustite_vllm.norm(x, None, self.weight.data, self.variance_epsilon, self.offset, out)
            return out
        # The sum goes to `x`, which is new. The residual may be an input of the compiled piece, and would be copied.
        torch.ops.wustite_vllm.norm(residual, x, self.weight.data, self.variance_epsilon, self.offset, out)
        return out, x

    def forward_fused(self, x: Tensor, residual: Tensor | None, *_: Any, **__: Any) -> tuple[None, Tensor, Tensor]:
        """Qwen3.5 calls this in 0.35. The first result would be the normed rows in FP8."""
        normed, total = (self(x), x) if residual is None else self(x, residual)
        return None, normed, total


def adopt(model: Model) -> None:
    for block_name, block in model.modules():
        for attribute in _NORMS:
            if (norm := getattr(block, attribute, None)) is None:
                continue
            with attempt(PART, name := f"{block_name}.{attribute}"):
                _check(model, block, norm)
                setattr(block, attribute, WustiteRMSNorm(norm, ledger.take(PART, name)))


def _check(model: Model, block: Any, norm: Any) -> None:
    require(kind(block) in _BLOCKS, f"it is in a {kind(block)}")
    require(kind(norm) in _WEIGHT_OFFSETS, f"it is a {kind(norm)}")
    is_whole = getattr(norm, "variance_size_override", None) is None
    require(is_whole and getattr(norm, "has_weight", True), "it has no weight, or covers only a part of each row")
    require(norm.weight.dtype == model.dtype, f"its weight is {norm.weight.dtype}")
    require(model.vllm_config.parallel_config.tensor_parallel_size == 1, "vLLM may fuse it with an all-reduce")
    products = [layer for layer in block.modules() if isinstance(layer, LinearBase)]
    require(
        all(map(methods.is_ours_or_plain, products))
        and any(isinstance(layer.quant_method, methods.Adopted) for layer in products),
        "the products beside it are vLLM's",
    )


def _norm(x: Tensor, total: Tensor | None, weight: Tensor, epsilon: float, offset: float, out: Tensor) -> None:
    usage = _usages[weight.data_ptr()]
    usage.calls += 1
    usage.addresses["weight"] = weight.data_ptr()
    wustite.rms_norm(x, weight, epsilon=epsilon, weight_offset=offset, residual=total, out=out)


_library = torch.library.Library("wustite_vllm", "FRAGMENT")
_library.define("norm(Tensor x, Tensor(a!)? total, Tensor weight, float epsilon, float offset, Tensor(b!) out) -> ()")
_library.impl("norm", _norm, "CompositeExplicitAutograd")
torch.library.register_fake("wustite_vllm::norm", lambda *_: None, lib=_library)
