"""What runs in a process of its own, since vLLM reads the plug-in's setting once."""

import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from qualify import answers, checkpoints, ranks, usage
from qualify.answers import Answer

ENVIRONMENT = {
    # Nothing leaves this machine.
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    # The model is then in this process, where its tensors can be looked at.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    # Neither changes a greedy step, and both would lengthen the start.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_DEEP_GEMM_WARMUP": "skip",
}
# The token budget cuts the longer prompts into chunks, and several such engines fit on one GPU.
SETTINGS = {
    "skip_tokenizer_init": True,
    "language_model_only": True,
    "max_logprobs": -1,
    "max_model_len": 1024,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 256,
    "kv_cache_memory_bytes": 1 << 29,
    "gpu_memory_utilization": 0.05,
    "disable_log_stats": False,
}

Result = TypeVar("Result")


@dataclass
class Run:
    answers: list[Answer]
    faults: list[str]
    drafts: int
    start_seconds: float


def apart(plugin: str, job: Callable[..., Result], *arguments: Any) -> Result:
    """Runs a job in a new process, with that value of ``WUSTITE_VLLM``."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _prepare, (plugin,)) as process:
        return process.submit(job, *arguments).result()


def _prepare(plugin: str) -> None:
    os.environ.update(ENVIRONMENT, WUSTITE_VLLM=plugin)


def _start(checkpoint: Path | str, settings: dict[str, Any]) -> Any:
    import vllm

    return vllm.LLM(str(checkpoint), **SETTINGS | settings)


def lead(
    checkpoint: Path | str, settings: dict[str, Any], prompts: list[list[int]], logprobs: int, parts: tuple[str, ...]
) -> Run:
    started = time.perf_counter()
    llm = _start(checkpoint, settings)
    seconds = time.perf_counter() - started
    # Answers of different lengths take the batch through sizes that need padding.
    given = answers.answer(llm, prompts, [16 + 3 * index for index in range(len(prompts))], logprobs)
    drafts = sum(each.value for each in llm.get_metrics() if each.name == "vllm:spec_decode_num_draft_tokens")
    return Run(given, llm.collective_rpc(usage.faults, args=(parts,))[0], drafts, seconds)


def follow(checkpoint: Path | str, given: list[Answer], logprobs: int, cache_dtype: str) -> list[Answer]:
    # FlashInfer's kernel for a delta layer's prompts takes minutes to compile.
    settings = {"enforce_eager": True, "enable_prefix_caching": False, "gdn_prefill_backend": "triton"}
    return answers.follow(_start(checkpoint, settings | {"kv_cache_dtype": cache_dtype}), given, logprobs)


def shares(checkpoint: Path, exact: Path, settings: dict[str, Any]) -> tuple[dict[str, float], list[str]]:
    """Each layer's error in the sum of two ranks, and the layers that were left to vLLM."""
    import wustite_vllm

    errors = ranks.errors(checkpoint, checkpoints.reference(exact), 2, **settings)
    report = wustite_vllm.report()
    left = [name for part in ("linear", "experts", "delta") for name in report.get(part, {}).get("left", ())]
    left += [] if report.get("linear", {}).get("taken") else ["every layer"]
    # A shared expert that does not join the others still runs on our products.
    return errors, [name for name in left if not name.endswith(".shared_expert")]
