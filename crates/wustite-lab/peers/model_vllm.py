"""vLLM's side of `model.py`, which runs it on vLLM's own path with a job in JSON and a file for the results."""

import importlib.metadata
import json
import os
import random
import statistics
import sys
import time
from collections import deque
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path
from typing import Any

from outcome import Spec

ENVIRONMENT = {
    # Nothing leaves this machine.
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    # Neither changes a greedy step, and both would lengthen the start.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_DEEP_GEMM_WARMUP": "skip",
}
# Where each compiler that vLLM uses leaves its output. DeepGEMM's is under vLLM's own.
CACHES = ["VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "FLASHINFER_WORKSPACE_BASE"]
RUNS, MOST_TRIES = 2, 6


class Engine:
    """vLLM's offline engine. Its settings are the defaults, but for those that the method and the job name."""

    def __init__(self, job: Spec, scratch: Path) -> None:
        self.job, self.request_ids = job, map(str, count())
        self.caches = Path(job.get("caches") or scratch / "caches")
        os.environ.update(ENVIRONMENT, **{name: str(self.caches / name) for name in CACHES})
        os.environ["WUSTITE_VLLM"] = job.get("plugin", "0")
        model = scratch / "model"
        model.mkdir()
        (model / "config.json").write_text(json.dumps(job["config"]))
        started = time.perf_counter()
        import vllm

        self.engine = vllm.LLM(
            str(model),
            load_format="dummy",
            skip_tokenizer_init=True,
            enable_prefix_caching=False,
            max_num_batched_tokens=job["step_tokens"],
            **({"worker_extension_cls": "model_routes.Routes"} if job.get("experts") or "plugin" in job else {}),
            **job["vllm"],
        ).llm_engine
        self.start_seconds = time.perf_counter() - started
        if job.get("experts"):
            self.engine.collective_rpc("spread_routes")
        self.tools = {"vllm": vllm.__version__, "torch": importlib.metadata.version("torch")}
        if "plugin" in job:
            (taken,) = self.engine.collective_rpc("plugin_layers")
            if not taken:
                raise RuntimeError("the plug-in ran no layer: is wustite-vllm installed?")
            self.tools["wustite-vllm"] = f"{importlib.metadata.version('wustite-vllm')}, for {job['plugin']}"
            print(f"The plug-in runs these numbers of layers: {taken}", flush=True)
        self.sampling = vllm.SamplingParams(
            temperature=0,
            max_tokens=job["output"],
            ignore_eos=True,
            detokenize=False,
            output_kind=vllm.sampling_params.RequestOutputKind.DELTA,
        )

    def steps(self, concurrency: int, prompts: list[list[int]]) -> Iterator[list[Any]]:
        """Keeps `concurrency` requests open, as `wustite bench` does, and gives the outputs of each step."""
        unsent, room, unfinished = iter(prompts), concurrency, len(prompts)
        while unfinished:
            for prompt in islice(unsent, room):
                self.engine.add_request(next(self.request_ids), {"prompt_token_ids": prompt}, self.sampling)
            outputs = self.engine.step()
            room = sum(output.finished for output in outputs)
            unfinished -= room
            if outputs:
                yield outputs

    def prompts(self, requests: int) -> list[list[int]]:
        vocabulary = range(self.engine.model_config.get_vocab_size())
        return [random.choices(vocabulary, k=self.job["input"]) for _ in range(requests)]

    def distinct_experts(self) -> dict[int, float]:
        """For each load, the experts that a layer reads in a full step."""
        self.engine.collective_rpc("watch_routes")
        counts = {}
        for concurrency, _ in self.job["loads"]:
            deque(self.steps(concurrency, self.prompts(concurrency)), maxlen=0)
            (counts[concurrency],) = self.engine.collective_rpc("distinct_experts", args=(concurrency,))
        self.engine.collective_rpc("stop_watching_routes")
        return counts

    def run(self, concurrency: int, requests: int) -> Spec | None:
        """A load's figures, or none if vLLM compiled something meanwhile."""
        prompts = self.prompts(requests)
        compiled = set(self.caches.rglob("*"))
        decoding: set[str] = set()
        full_steps, tokens = [], 0
        started = previous = time.perf_counter()
        for outputs in self.steps(concurrency, prompts):
            now, answered = time.perf_counter(), {output.request_id for output in outputs}
            if len(answered & decoding) == concurrency:
                full_steps.append(now - previous)
            decoding |= answered
            tokens += sum(len(output.outputs[0].token_ids) for output in outputs)
            previous = now
        if tokens != requests * self.job["output"]:
            raise RuntimeError(f"vLLM gave {tokens} tokens for {requests} requests")
        if added := set(self.caches.rglob("*")) - compiled:
            names = sorted({path.stem for path in added if path.suffix == ".cubin"})
            print(f"vLLM compiled {names} during a run at concurrency {concurrency}, which does not count", flush=True)
            return None
        return {
            "step_us": statistics.median(full_steps) * 1e6,
            "tokens_per_second": tokens / (previous - started),
            "start_seconds": self.start_seconds,
        }


def main(job: Spec, results: Path) -> None:
    random.seed(0)
    engine = Engine(job, results.parent)
    try:
        if job["config"].get("quantization_config", {}).get("quant_method") == "mxfp4":
            from model_routing import compile_routing

            compile_routing(job["config"], job["step_tokens"])
        experts = engine.distinct_experts() if job.get("experts") else {}
        for load in job["loads"]:
            engine.run(*load)
        print(f"vLLM is warm; it started in {engine.start_seconds:.0f} s", flush=True)
        if "warm" in job:
            Path(job["warm"]).touch()
        while job["wait_for"] and not Path(job["wait_for"]).exists():
            time.sleep(0.2)
        runs = {}
        for concurrency, requests in job["loads"]:
            tries = (engine.run(concurrency, requests) for _ in range(MOST_TRIES))
            runs[concurrency] = list(islice(filter(None, tries), RUNS))
            print(f"vLLM at concurrency {concurrency}: {runs[concurrency]}", flush=True)
        results.write_text(json.dumps({"tools": engine.tools, "runs": runs, "experts": experts}))
    finally:
        engine.engine.engine_core.shutdown()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), Path(sys.argv[2]))
