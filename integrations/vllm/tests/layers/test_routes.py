"""The lab's count of experts, in vLLM's own worker."""

import runpy
from collections.abc import Callable
from pathlib import Path

import pytest
from host import engine
from host.cuda import Graph
from qualify import answers

ROUTES = Path(__file__).parents[4] / "crates/wustite-lab/peers/model_routes.py"


@pytest.mark.slow
def test_counting_experts_leaves_the_graphs_on(written: Callable[[str], tuple[Path, Path]]) -> None:
    routes, prompts = runpy.run_path(str(ROUTES))["Routes"](), answers.random_prompts((3,), 128)
    settings = {"dtype": "float16", "language_model_only": True, "kv_cache_memory_bytes": 1 << 24}
    with engine.start(written("hybrid")[0], "FULL_DECODE_ONLY", **settings) as llm:
        routes.model_runner, replays = engine.worker(llm).model_runner, Graph.replays
        routes.watch_routes()
        answers.answer(llm, prompts, [10], 1)
        top_k = llm.llm_engine.model_config.hf_text_config.num_experts_per_tok
        # The prompt's step, and one of the nine after it, are counted.
        assert (routes.distinct_experts(1), Graph.replays - replays) == (top_k, 8)
        routes.stop_watching_routes()
        answers.answer(llm, prompts, [10], 1)
        assert (routes.distinct_experts(1), Graph.replays - replays) == (0, 8 + 9)
