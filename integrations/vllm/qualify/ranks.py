"""Loads each rank's share of a model in turn, in one process and on one device, and adds up what the ranks compute.

Each layer gets the same rows as transformers' does in FP32, so an error does not pass from one to the next.
"""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

# Two prompts, and then a token for each beside a row of padding.
_DELTA_STEPS = ([0, 70, 73], [0, 1, 2, 2])
_TOKENS = 73
_SETTINGS = {
    "skip_tokenizer_init": True,
    "language_model_only": True,
    "enforce_eager": True,
    "max_model_len": 128,
    "max_num_batched_tokens": 128,
    "max_num_seqs": 4,
    "enable_prefix_caching": False,
    "mamba_ssm_cache_dtype": "float32",
}
# A router's logits are rounded to 16 bits, so a row is used only if its last choice leads the next by this much.
_CLEAR_CHOICE = 0.05


def _group(rank: int = 0, ranks: int = 1) -> Any:
    """A process group that leaves its sums to the caller."""
    return SimpleNamespace(
        world_size=ranks,
        rank=rank,
        rank_in_group=rank,
        is_first_rank=rank == 0,
        is_last_rank=rank == ranks - 1,
        device_group=SimpleNamespace(size=lambda: ranks, rank=lambda: rank),
        all_reduce=lambda part: part,
    )


@contextlib.contextmanager
def loaded(checkpoint: Path, rank: int = 0, ranks: int = 1, **settings: Any) -> Iterator[tuple[Any, Any]]:
    """Gives the model that vLLM's own loader makes for a rank, and vLLM's config."""
    from vllm import EngineArgs
    from vllm.config import set_current_vllm_config
    from vllm.distributed import parallel_state
    from vllm.forward_context import set_forward_context
    from vllm.model_executor.model_loader import get_model

    config = EngineArgs(str(checkpoint), **_SETTINGS | settings).create_engine_config()
    config.parallel_config.tensor_parallel_size = ranks
    groups = {name: _group() for name in ("_WORLD", "_PP", "_DP", "_PCP", "_DCP")}
    with (
        mock.patch.multiple(parallel_state, _TP=_group(rank, ranks), _EP=_group(rank, ranks), **groups),
        set_current_vllm_config(config),
        config.kernel_config.ir_op_priority.set_priority(),
    ):
        model = get_model(vllm_config=config)
        with torch.inference_mode(), set_forward_context(None, config):
            yield model, config


@dataclass
class Inputs:
    """Rows for each layer of a block."""

    hidden: Tensor
    attended: Tensor | None


def expected(reference: Any) -> tuple[list[Inputs], dict[str, Tensor]]:
    """Each block's inputs, and what transformers' layers make of them."""
    config, generator = reference.config.get_text_config(), torch.Generator().manual_seed(0)
    blocks = next(module for name, module in reference.named_modules() if name.endswith("model.layers"))

    def rows_of(*shape: int) -> Tensor:
        """FP8 holds them exactly. A delta layer would magnify their rounding enough to hide a fault."""
        return torch.randn(shape, generator=generator).to(torch.float8_e4m3fn).float()

    inputs, found = [], {}
    for index, block in enumerate(blocks):
        x, attended = rows_of(4 * _TOKENS, config.hidden_size), None
        if router := getattr(block.mlp, "gate", None) or getattr(block.mlp, "router", None):
            scores = torch.nn.functional.linear(x, router.weight, getattr(router, "bias", None))
            best = scores.topk(config.num_experts_per_tok + 1).values
            x = x[best[:, -2] - best[:, -1] > _CLEAR_CHOICE]
        x = x[:_TOKENS]
        found[f"{index}.mlp"] = _first(block.mlp(torch.cat([x, x[:1]])[None]))[0]
        if hasattr(block, "linear_attn"):
            # A request's token in the second step is the row with its number.
            prompts = [x[start:stop] for start, stop in pairwise(_DELTA_STEPS[0])]
            whole = [block.linear_attn(torch.cat([rows, x[at, None]])[None])[0] for at, rows in enumerate(prompts)]
            found[f"{index}.delta"] = torch.cat([rows[:-1] for rows in whole] + [rows[-1:] for rows in whole])
        else:
            attention = block.self_attn
            attended = rows_of(_TOKENS, attention.o_proj.in_features)
            found |= {f"{index}.{part}": getattr(attention, f"{part}_proj")(x) for part in "qkv"}
            found[f"{index}.o"] = attention.o_proj(attended)
        inputs.append(Inputs(x, attended))
    return inputs, found


def results(model: Any, config: Any, inputs: list[Inputs], rank: int, ranks: int) -> dict[str, Tensor]:
    """One rank's terms of the same sums. Attention's own operator is left out."""
    place, found = (config.device_config.device, config.model_config.dtype), {}
    for name, layer in model.named_modules():
        if not (match := re.search(r"layers\.(\d+)\.(mlp|linear_attn|self_attn|attn)$", name)):
            continue
        index, own = match[1], inputs[int(match[1])]
        x = own.hidden.to(*place)
        if match[2] == "mlp":
            found[f"{index}.mlp"] = torch.cat([layer(x.clone()), layer(x[:1].clone())])
        elif own.attended is None:
            found[f"{index}.delta"] = _delta(layer, config, x)
        else:
            parts = _first(layer.qkv_proj(x)).split(layer.qkv_proj.output_partition_sizes, 1)
            for part, columns in zip("qkv", parts, strict=True):
                others = (rank * columns.shape[1], (ranks - 1 - rank) * columns.shape[1])
                found[f"{index}.{part}"] = torch.nn.functional.pad(columns, others)
            found[f"{index}.o"] = _first(layer.o_proj(own.attended.to(*place).chunk(ranks, 1)[rank]))
    return {name: rows.float().cpu() for name, rows in found.items()}


def _first(result: Tensor | tuple[Tensor, ...]) -> Tensor:
    """Some layers also return a bias or their scores."""
    return result[0] if isinstance(result, tuple) else result


def _delta(layer: Any, config: Any, x: Tensor) -> Tensor:
    from vllm.forward_context import set_forward_context

    pools = zip(layer.get_state_shape(), layer.get_state_dtype(), strict=True)
    layer.kv_cache = [torch.full((4, *shape), torch.nan, dtype=dtype, device=x.device) for shape, dtype in pools]
    builder = layer.get_attn_backend().get_builder_cls()(None, [layer.prefix], config, x.device)
    lengths, rows = torch.zeros(3, dtype=torch.int32), []
    for step in _DELTA_STEPS:
        offsets, requests = torch.tensor(step, dtype=torch.int32), len(step) - 1
        lengths[:requests] += offsets.diff()
        common = SimpleNamespace(
            num_reqs=requests,
            max_query_len=int(offsets.diff().max()),
            query_start_loc=offsets.to(x.device),
            query_start_loc_cpu=offsets,
            seq_lens=lengths.to(x.device),
            block_table_tensor=torch.tensor([[3], [1], [0]], dtype=torch.int32, device=x.device),
        )
        with set_forward_context({layer.prefix: builder.build(0, common)}, config):
            rows.append(layer(x[: max(step[-1], requests)])[: step[-1]])
    return torch.cat(rows)


@torch.no_grad()
def errors(checkpoint: Path, reference: Any, ranks: int = 1, **settings: Any) -> dict[str, float]:
    """For each layer, the largest relative L2 distance of a row that the ranks add up to from the reference's."""
    shares = []
    for rank in range(ranks):
        with loaded(checkpoint, rank, ranks, **settings) as (model, config):
            inputs, exact = expected(reference)
            shares.append(results(model, config, inputs, rank, ranks))
    return {
        name: float(((sum(share[name] for share in shares) - rows).norm(dim=1) / rows.norm(dim=1)).max())
        for name, rows in exact.items()
    }
