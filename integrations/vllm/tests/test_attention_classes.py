"""Our three classes against the ones that they extend, and the choice of the layers that get them."""

import inspect
from collections.abc import Callable
from typing import Any
from unittest import mock

import pytest
import torch
import vllm
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.attention import Attention, MLAAttention, mla_attention
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.registry import AttentionBackendEnum

import wustite_vllm
from wustite_vllm.attention.backend import Backend, Builder, Impl

# What we define for the other release, which this one never asks for.
OTHER_RELEASE = {
    "0.26.0": {"supports_draft_decode_metadata_update", "update_draft_decode_metadata", "supports_dcp"},
    "0.35.0": {"get_kv_cache_shape", "get_kv_cache_stride_order"},
}


@pytest.mark.parametrize("ours", [Backend, Builder, Impl])
def test_each_override_exists_and_takes_the_arguments_of_the_original(ours: type) -> None:
    assert not inspect.isabstract(ours)
    (theirs,) = ours.__bases__
    names = {name for name in vars(ours) if name == "__init__" or not name.startswith(("__", "_abc"))}
    for name in names - {"_heads"}:
        assert hasattr(theirs, name) or name in OTHER_RELEASE[vllm.__version__], name
        if callable(original := getattr(theirs, name, None)):
            expected, signature = inspect.signature(original).parameters, inspect.signature(getattr(ours, name))
            assert list(signature.parameters)[: len(expected)] == list(expected), name
            signature.bind(*(each for each in expected.values() if each.default is each.empty))


def construct(change: Callable[[Any], Any] = lambda config: None, **arguments: Any) -> Any:
    wustite_vllm.register()
    config = VllmConfig()
    change(config)
    arguments = {"num_heads": 4, "head_size": 64, "scale": 0.1, "cache_config": config.cache_config} | arguments
    with set_current_vllm_config(config), set_default_torch_dtype(arguments.pop("dtype", torch.bfloat16)):
        return Attention(prefix="layer", **arguments)


def setting(section: str, **values: Any) -> dict[str, Any]:
    return {"change": lambda config: vars(getattr(config, section)).update(values)}


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"dtype": torch.float16, "head_size": 80, "num_kv_heads": 1},
        setting("cache_config", cache_dtype="fp8"),
        setting("attention_config", backend=AttentionBackendEnum.CUSTOM),
    ],
)
def test_a_layer_is_taken(arguments: dict[str, Any]) -> None:
    assert type(construct(**arguments).impl) is Impl
    assert list(wustite_vllm.report()["attention"]["taken"]) == ["layer"]


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"alibi_slopes": [1.0] * 4}, "it uses ALiBi"),
        ({"attn_type": "encoder_only"}, "it is not a decoder's"),
        ({"head_size": 72}, "its head size is 72"),
        ({"head_size_v": 32}, "its keys and values differ in size"),
        ({"dtype": torch.float32}, "its type is torch.float32"),
        ({"chunk_lookback": 1}, "it takes chunk_lookback"),
        ({"sinks": torch.zeros(4)}, "its sinks are not a parameter"),
        ({"num_heads": 2048}, "planning it failed"),
        (setting("cache_config", cache_dtype="fp8_e5m2"), "its cache is fp8_e5m2"),
        (setting("cache_config", block_size=8, user_specified_block_size=True), "the block size is no multiple of 16"),
        (setting("attention_config", backend=AttentionBackendEnum.TRITON_ATTN), "the attention backend is set to TRI"),
        (setting("attention_config", use_non_causal=True), "the model attends to later tokens"),
        (setting("scheduler_config", max_num_seqs=5000), "max_num_seqs is over 4096"),
    ],
)
def test_a_layer_is_left_with_its_reason(arguments: dict[str, Any], reason: str) -> None:
    assert type(construct(**arguments).impl).__name__ == "TritonAttentionImpl"
    report = wustite_vllm.report()["attention"]
    assert report["left"]["layer"].startswith(reason) and not report["taken"]


def test_asking_for_our_backend_forbids_leaving_a_layer() -> None:
    with pytest.raises(ValueError, match="cannot take layer, as its head size is 72"):
        construct(head_size=72, **setting("attention_config", backend=AttentionBackendEnum.CUSTOM))


def test_latent_attention_is_left_with_its_reason() -> None:
    wustite_vllm.register()
    config = VllmConfig()
    arguments = (4, 0.1, 128, 64, 128, None, 512, torch.nn.Identity())
    # Its backends need a GPU, so its constructor stops where it would choose one.
    with set_current_vllm_config(config), mock.patch.object(mla_attention, "get_attn_backend", side_effect=LookupError):
        with pytest.raises(LookupError):
            MLAAttention(*arguments, prefix="layer")
        assert wustite_vllm.report()["attention"] == {"taken": {}, "left": {"layer": "it is latent attention"}}

        config.attention_config.backend = AttentionBackendEnum.CUSTOM
        with pytest.raises(ValueError, match="cannot take layer, as it is latent attention"):
            MLAAttention(*arguments, prefix="layer")
