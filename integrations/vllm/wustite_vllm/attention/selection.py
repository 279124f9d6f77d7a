"""Choosing, for each of a model's attention layers, between our backend and the one that vLLM would take.

vLLM's selector sees only part of a layer, and cannot fall back from a backend that was named. So the choice is made
where the layer is constructed, and given to the constructor as its ``attn_backend``.
"""

import functools
import inspect
import sys
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

import wustite
from wustite_vllm import ledger, rejections
from wustite_vllm.attention.backend import CACHE_DTYPES, FP8, PAGE_MULTIPLE, Backend
from wustite_vllm.attention.plans import MAX_REQUESTS

PATH = f"{Backend.__module__}.{Backend.__qualname__}"

# The other methods write a drafter's keys from outside its layers, or attend to later tokens.
SPECULATION = {"ngram", "ngram_gpu", "suffix", "eagle", "eagle3", "mtp", "draft_model", "medusa", "mlp_speculator"}


def install() -> None:
    if not AttentionBackendEnum.CUSTOM.is_overridden():
        register_backend(AttentionBackendEnum.CUSTOM, PATH)
    _choose_for_attention()
    _leave_latent_attention()


def _choose_for_attention() -> None:
    construct = Attention.__init__
    signature = inspect.signature(construct)

    @functools.wraps(construct)
    def choose_and_construct(layer: Any, *args: Any, **kwargs: Any) -> None:
        call = signature.bind(layer, *args, **kwargs)
        call.apply_defaults()
        config, name = get_current_vllm_config(), call.arguments["prefix"]
        caller = sys._getframe(1).f_globals["__name__"]
        reason = _engine_obstacle(config) or _layer_obstacle(layer, caller, call.arguments)
        if reason is None:
            call.arguments["attn_backend"] = Backend
            construct(*call.args, **call.kwargs)
            layer.impl.usage = ledger.take("attention", name)
            rejections.watch()
        else:
            _leave(name, reason)
            construct(layer, *args, **kwargs)

    Attention.__init__ = choose_and_construct


def _leave_latent_attention() -> None:
    construct = MLAAttention.__init__
    signature = inspect.signature(construct)

    @functools.wraps(construct)
    def leave_and_construct(*args: Any, **kwargs: Any) -> None:
        _leave(signature.bind(*args, **kwargs).arguments.get("prefix", ""), "it is latent attention")
        construct(*args, **kwargs)

    MLAAttention.__init__ = leave_and_construct


def _leave(name: str, reason: str) -> None:
    if _is_ours(get_current_vllm_config().attention_config.backend):
        raise ValueError(f"The attention backend is set to Wustite's, which cannot take {name}, as {reason}")
    ledger.leave("attention", name, reason)


def _is_ours(named: Any) -> bool:
    return named is AttentionBackendEnum.CUSTOM and named.get_path() == PATH


def _engine_obstacle(config: Any) -> str | None:
    attention, model, parallel = config.attention_config, config.model_config, config.parallel_config
    named, method = attention.backend, getattr(config.speculative_config, "method", None)
    page_size = config.cache_config.block_size if config.cache_config.user_specified_block_size else PAGE_MULTIPLE
    context_ranks = parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size
    return ledger.first_reason(
        {
            "the device is not NVIDIA's": not (current_platform.is_cuda() or current_platform.device_type == "cpu"),
            f"the attention backend is set to {getattr(named, 'name', None)}": named and not _is_ours(named),
            "attention backends are set for kinds of layer": attention.backend_per_kind,
            "the model attends to later tokens": attention.use_non_causal or (model and model.is_diffusion),
            "the model attends to later tokens of an image": model and model.is_mm_prefix_lm,
            "its window keeps the prompt in view": model and model.rswa_window is not None,
            f"speculation is by {method}": method and method not in SPECULATION,
            "context parallelism is on": context_ranks > 1,
            "micro-batches overlap": parallel.use_ubatching,
            "a KV connector is on": config.kv_transfer_config,
            f"the block size is no multiple of {PAGE_MULTIPLE}": page_size % PAGE_MULTIPLE,
            f"max_num_seqs is over {MAX_REQUESTS}": config.scheduler_config.max_num_seqs > MAX_REQUESTS,
        }
    )


def _layer_obstacle(layer: Any, caller: str, arguments: dict[str, Any]) -> str | None:
    dtype, head_size = torch.get_default_dtype(), arguments["head_size"]
    cache_dtype = getattr(arguments["cache_config"], "cache_dtype", "auto")
    options = dict(arguments["extra_impl_args"])
    sinks = options.pop("sinks", None)
    return ledger.first_reason(
        {
            f"it is of the class {type(layer).__name__}": type(layer) is not Attention,
            # The models of that package look inside their backend, and run kernels of their own on its cache.
            "the model is written for vLLM's own backends": caller.startswith("vllm.models."),
            "the model names its backend": arguments["attn_backend"],
            "it is not a decoder's": arguments["attn_type"] != "decoder",
            "it uses ALiBi": arguments["alibi_slopes"] is not None or arguments["use_alibi_sqrt"],
            f"it takes {', '.join(options)}": options,
            "its queries are quantised": arguments.get("query_pre_quantized"),
            "its sinks are not a parameter": sinks is not None and not isinstance(sinks, torch.nn.Parameter),
            f"its type is {dtype}": not Backend.supports_dtype(dtype),
            f"its cache is {cache_dtype}": CACHE_DTYPES.get(cache_dtype, "other") not in (None, dtype, FP8),
            f"its head size is {head_size}": not Backend.supports_head_size(head_size),
            "its keys and values differ in size": arguments["head_size_v"] not in (None, head_size),
        }
    ) or _device_obstacle(
        dtype,
        CACHE_DTYPES[cache_dtype],
        arguments["num_heads"],
        arguments["num_kv_heads"] or arguments["num_heads"],
        head_size,
    )


@functools.cache
def _device_obstacle(dtype: torch.dtype, cache_dtype: torch.dtype | None, *heads: int) -> str | None:
    """Plans once, to learn whether the library has a kernel for these heads on this GPU and driver."""
    query_heads, kv_heads, head_size = heads
    device = current_platform.device_type
    try:
        wustite.Attention(
            dtype, query_heads, kv_heads, head_size, device=device, cache_dtype=cache_dtype, max_page_ids=1
        )
    except (NotImplementedError, ValueError, wustite.DeviceError) as error:
        return f"planning it failed ({error})"
    return None
