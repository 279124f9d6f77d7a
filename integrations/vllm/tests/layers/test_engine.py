"""vLLM's own scheduler, model runners and graphs drive our layers, and its logits are held against transformers'."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch
import vllm
from host import engine
from host.cuda import Graph
from qualify import answers, checkpoints, usage

Written = Callable[[str], tuple[Path, Path]]
DENSE = ("attention", "linear", "norm")
HYBRID = (*DENSE, "experts", "delta")
# Five requests in four places and 32 tokens give chunks, mixed steps, padding, and a slot with a second owner.
PROMPTS, LENGTHS = answers.random_prompts((1, 40, 3, 17, 9), 128), [5, 3, 6, 2, 4]
# In F16, whose rounding gives no token here another expert.
SETTINGS, LIMIT = {"dtype": "float16", "language_model_only": True, "kv_cache_memory_bytes": 1 << 24}, 0.02


def check(written: Written, name: str, parts: tuple[str, ...], graphs: str, **settings: Any) -> None:
    checkpoint, exact = written(name)
    with engine.start(checkpoint, graphs, **SETTINGS | settings) as llm:
        replays = Graph.replays
        errors = answers.errors(answers.answer(llm, PROMPTS, LENGTHS, -1), checkpoints.reference(exact))
        print(errors)
        assert errors.max() < LIMIT
        assert (Graph.replays > replays) == (graphs != "NONE")
        assert not usage.faults(engine.worker(llm), parts)
        for layer in engine.worker(llm).get_model().modules():
            if type(layer).__name__ == "WustiteGatedDeltaNet":
                assert layer.kv_cache[1].shape[2] > layer.head_v_dim, "its pool has no room for a journal"
                assert not layer.clears_padding


# CI has time for this engine under one release.
@(pytest.mark.slow if vllm.__version__ != "0.26.0" else lambda test: test)
def test_a_quantised_hybrid_with_decode_graphs(written: Written) -> None:
    check(written, "hybrid-fp8", HYBRID, "FULL_DECODE_ONLY", compilation_config={"cudagraph_capture_sizes": [4]})


@pytest.mark.slow
@pytest.mark.parametrize(("name", "parts"), [("gpt-oss", (*DENSE, "experts")), ("int4", DENSE)])
def test_sinks_and_four_bits_with_decode_graphs(written: Written, name: str, parts: tuple[str, ...]) -> None:
    check(written, name, parts, "FULL_DECODE_ONLY")


@pytest.mark.slow
@engine.compiles
@pytest.mark.parametrize(("name", "parts"), [("hybrid-fp8", HYBRID), ("tied-bias-f16", DENSE)])
def test_the_default_of_compiled_pieces(written: Written, name: str, parts: tuple[str, ...]) -> None:
    check(written, name, parts, "FULL_AND_PIECEWISE")


@pytest.mark.slow
@pytest.mark.skipif(vllm.__version__ != "0.26.0", reason="later releases have one model runner")
def test_the_second_model_runner(written: Written, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("VLLM_USE_V2_MODEL_RUNNER", "1")
    check(written, "hybrid", HYBRID, "FULL_DECODE_ONLY")


@pytest.mark.slow
def test_a_delta_layer_goes_on_from_a_cached_prefix(written: Written) -> None:
    checkpoint, exact = written("hybrid")
    sizes = {"max_model_len": 512, "max_num_batched_tokens": 320, "enable_prefix_caching": True}
    with engine.start(checkpoint, "FULL_DECODE_ONLY", **SETTINGS | sizes) as llm:
        block = engine.worker(llm).vllm_config.cache_config.block_size
        # The first answer crosses into a new block, and the later prompts start from the state at a block's end.
        for prompt in answers.random_prompts((block - 2, block + 5, block + 9), 128):
            errors = answers.errors(answers.answer(llm, [prompt], [5], -1), checkpoints.reference(exact))
            assert errors.max() < LIMIT
        (again,) = llm.generate({"prompt_token_ids": prompt}, vllm.SamplingParams(temperature=0, max_tokens=1))
        assert again.num_cached_tokens == block


@pytest.mark.slow
def test_an_engine_that_follows_its_own_answers_scores_them_alike(written: Written) -> None:
    checkpoint, exact = written("dense")
    with engine.start(checkpoint, **SETTINGS) as llm:
        followed = answers.follow(llm, answers.answer(llm, PROMPTS[2:4], [3, 2], -1), -1)
        assert answers.errors(followed, checkpoints.reference(exact)).max() < LIMIT
        assert not answers.disagreements(followed)


def test_only_a_clear_preference_is_a_disagreement() -> None:
    rows = torch.tensor([[0.0, -3.0], [0.0, -0.4], [0.0, -0.5]])
    assert answers.disagreements([answers.Answer([0], [0, 1, 1], rows)]) == 1
