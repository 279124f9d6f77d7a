"""Compiles vLLM's routing for MXFP4 experts ahead of `model_vllm.py`'s runs, in a process for each core.

Its kernels are compiled anew for every 32 tokens in a step. The sizes of steps follow the requests' timing, so no
warm-up would meet them all, and nearly every run would be void.
"""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch
from outcome import Spec

ROUNDED_TO = 32
# Each has a CUDA context.
MOST_PROCESSES = 12


def route(experts: int, top_k: int, tokens: int) -> None:
    from vllm.utils.import_utils import import_triton_kernels

    import_triton_kernels()
    from triton_kernels.routing import routing

    # Triton also tells multiples of 16 from other numbers.
    for rows in (tokens, tokens - 1):
        routing(torch.randn(rows, experts, dtype=torch.bfloat16, device="cuda"), top_k)


def compile_routing(config: Spec, step_tokens: int) -> None:
    one_size = partial(route, config["num_local_experts"], config["num_experts_per_tok"])
    with ProcessPoolExecutor(min(os.cpu_count() or 1, MOST_PROCESSES), multiprocessing.get_context("spawn")) as pool:
        list(pool.map(one_size, range(ROUNDED_TO, step_tokens + 1, ROUNDED_TO)))
