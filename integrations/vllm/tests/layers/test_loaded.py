"""Models from vLLM's own loader, layer by layer against transformers, and the layers that must stay vLLM's."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch
from qualify import checkpoints, ranks
from vllm.config import KVTransferConfig

import wustite_vllm
from wustite_vllm.layers import classes, delta_steps

Written = Callable[[str], tuple[Path, Path]]
# Of a row of one layer's result, which has been rounded to BF16 up to three times.
LIMIT = 0.02
EXPERT_PARALLEL = {"enable_expert_parallel": True}


def slow(*values: Any) -> Any:
    return pytest.param(*values, marks=pytest.mark.slow)


def layers(which: str, *parts: str) -> dict[str, Any]:
    report = wustite_vllm.report()
    return {name: entry for part in parts for name, entry in report.get(part, {}).get(which, {}).items()}


def check(written: Written, name: str, count: int = 1, **settings: Any) -> None:
    checkpoint, exact = written(name)
    errors = ranks.errors(checkpoint, checkpoints.reference(exact), count, **settings)
    assert not {name: error for name, error in errors.items() if not error < LIMIT}
    left = layers("left", "linear", "experts", "delta")
    # A shared expert may run apart on our products, and in 0.35 GLM's router is a linear layer with a result in F32.
    expected = ("shared_expert", "gate") if name == "grouped-moe" else ("shared_expert",)
    assert not {layer: why for layer, why in left.items() if not layer.endswith(expected)}
    taken = layers("taken", "linear", "experts", "delta")
    assert taken and all(usage["calls"] for name, usage in taken.items() if ".layers." in name)


@pytest.mark.parametrize(
    "name",
    [
        *("grouped-moe", "int4"),
        *map(slow, ("gpt-oss-mxfp4", "next", "fp8-tensor", "int4-32-asymmetric")),
        *map(slow, ("dense", "tied-bias-f16", "moe", "gpt-oss", "hybrid", "hybrid-fp8", "fp8")),
        *map(slow, ("moe-fp8-row", "moe-fp8-tensor", "int4-channel", "nvfp4", "gptq", "gptq-channel", "awq")),
    ],
)
def test_layers_agree_with_transformers(written: Written, name: str) -> None:
    check(written, name)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("hybrid-fp8", EXPERT_PARALLEL),
        *(slow(name, {}) for name in ("hybrid", "hybrid-fp8", "next", "tied-bias-f16", "grouped-moe", "gpt-oss")),
        *(slow(name, EXPERT_PARALLEL) for name in ("hybrid", "grouped-moe", "gpt-oss-mxfp4")),
    ],
)
def test_the_shares_of_two_ranks_add_up(written: Written, name: str, settings: dict[str, Any]) -> None:
    check(written, name, 2, **settings)


@pytest.mark.slow
def test_a_step_beyond_the_plans_goes_in_pieces(written: Written, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(classes, "_SIZES", (1, 32))
    monkeypatch.setattr(delta_steps, "_REQUESTS_IN_A_TURN", 1)
    # No other test has this budget, so none has left plans for it.
    check(written, "hybrid-fp8", max_num_batched_tokens=130)


@pytest.mark.slow
def test_the_choices_of_vllms_own_router_are_followed(written: Written, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr("wustite_vllm.layers.routing.rule_of", lambda *_: None)
    with torch.compiler.set_stance("force_eager"):
        check(written, "grouped-moe")
    assert set(layers("left", "experts").values()) == {"vLLM's own router chooses the others"}


@pytest.mark.slow
def test_inductor_keeps_the_results(written: Written) -> None:
    with ranks.loaded(written("fp8")[0]) as (model, _):
        block = model.model.layers[0]

        def feed_forward(x: torch.Tensor, residual: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            normed, total = block.post_attention_layernorm(block.mlp(block.input_layernorm(x)), residual)
            return block.mlp(normed), total

        compiled = torch.compile(feed_forward, fullgraph=True, dynamic=True)
        for rows in (5, 3):
            x, residual = torch.randn(2, rows, 256, dtype=torch.bfloat16)
            torch.testing.assert_close(compiled(x, residual), feed_forward(x, residual), rtol=0, atol=0)


def test_no_quantised_matrix_is_kept_twice(written: Written) -> None:
    # With dummy weights, as the benchmarks have.
    with ranks.loaded(written("hybrid-fp8")[0], load_format="dummy") as (model, _):
        assert not layers("left", "linear", "experts", "delta", "norm")
        assert not [name for name, tensor in model.state_dict().items() if tensor.dtype == torch.float8_e4m3fn]
        with pytest.raises(RuntimeError, match="cannot reload"):
            model.language_model.lm_head.quant_method.process_weights_after_loading(None)


@pytest.mark.parametrize(
    ("settings", "part", "reason"),
    [
        slow({"dtype": "float32"}, "linear", "its type is torch.float32"),
        slow({"mamba_ssm_cache_dtype": "float16"}, "delta", "its state is torch.float16"),
        ({"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}, "delta", "speculation"),
        slow({"enable_lora": True}, "experts", "LoRA is on"),
    ],
)
def test_a_layer_is_left_with_its_reason(written: Written, settings: dict[str, Any], part: str, reason: str) -> None:
    with ranks.loaded(written("hybrid")[0], **settings) as (model, _):
        assert not layers("taken", part)
        reasons = layers("left", part).values()
        assert reasons and all(reason in each for each in reasons)
        assert not any(type(layer).__name__ == "WustiteGatedDeltaNet" for layer in model.modules())


def test_experts_that_the_library_refuses_are_untouched(written: Written, tmp_path: Path) -> None:
    config = json.loads(Path(shutil.copy(written("grouped-moe")[0] / "config.json", tmp_path)).read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"moe_intermediate_size": 72}))
    with ranks.loaded(tmp_path, load_format="dummy") as (model, _):
        assert "the library refuses it" in layers("left", "experts")["model.layers.1.mlp.experts"]
        runner = model.model.layers[1].mlp.experts
        assert type(runner.routed_experts.quant_method).__name__ == "UnquantizedFusedMoEMethod"
        assert runner.shared_experts is not None


@pytest.mark.slow
def test_delta_layers_suit_what_is_not_ours(written: Written, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr("wustite_vllm.layers.experts.adopt", lambda _: None)
    connector = {"kv_transfer_config": KVTransferConfig(kv_connector="ExampleConnector", kv_role="kv_both")}
    with ranks.loaded(written("hybrid")[0], **connector) as (model, config):
        layer = next(each for each in model.modules() if type(each).__name__ == "WustiteGatedDeltaNet")
        assert layer.clears_padding
        assert model.get_mamba_state_shape_from_config(config)[1] == (4, layer.head_v_dim, layer.head_k_dim)
