"""Measures the server under load, beside the engine alone on the same requests.

The exit status is 1 if throughput over HTTP is more than 5% below the engine's, or a token or a page goes missing.
"""

import argparse
import json
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from launch import bench, finish, serve

LEAST_SHARE = 0.95
REQUESTS_PER_CLIENT = 2
LEAST_REQUESTS = 4


@contextmanager
def gpu_memory_samples(device: str) -> Iterator[list[int]]:
    """On leaving, the list holds the MiB in use on the GPU, sampled five times a second."""
    samples: list[int] = []
    if device == "cpu":
        yield samples
        return
    query = ["--query-gpu=memory.used", "--format=csv,noheader,nounits", "--loop-ms=200"]
    ordinal = device.partition(":")[2] or "0"
    with subprocess.Popen(["nvidia-smi", f"--id={ordinal}", *query], stdout=subprocess.PIPE, text=True) as sampler:
        try:
            yield samples
        finally:
            sampler.terminate()
            samples += [int(word) for word in sampler.communicate()[0].split() if word.isdigit()]


def measure(args: argparse.Namespace) -> dict[str, Any]:
    vocabulary = json.loads(args.shape.read_text())["vocab_size"]
    cache_tokens = max(args.concurrency) * (args.input_len + args.output_len)
    engine = ["--model", args.shape, "--device", args.device, "--kv-cache-tokens", cache_tokens, "--max-num-seqs", 256]

    def workload(concurrency: int) -> list[str | int]:
        requests = max(LEAST_REQUESTS, REQUESTS_PER_CLIENT * concurrency)
        lengths = ["--input-len", args.input_len, "--output-len", args.output_len]
        # Each load has its own seed, so that none finds its prompts in the prefix cache.
        return ["--concurrency", concurrency, "--num-prompts", requests, "--seed", concurrency, *lengths]

    with gpu_memory_samples(args.device) as gpu_mib, serve(args.program, *engine) as server:
        target: list[str | int] = ["--url", server.url, "--vocab-size", vocabulary]
        served = [bench(args.program, *target, *workload(concurrency)) for concurrency in args.concurrency]
        server.wait_until_idle()
        metrics, host_mib = server.metrics(), server.host_memory_mib("VmHWM")
    alone = [bench(args.program, *engine, *workload(concurrency)) for concurrency in args.concurrency]

    checks = {"no prompt came from the prefix cache": metrics["reused_tokens_total"] == 0}
    figures: dict[str, Any] = {}
    for concurrency, http, own in zip(args.concurrency, served, alone, strict=True):
        share = http["output_tokens_per_second"] / own["output_tokens_per_second"]
        at = f"at concurrency {concurrency}"
        checks[f"every token arrived {at}"] = http["output_tokens"] == http["requests"] * args.output_len
        checks[f"HTTP is within 5% of the engine {at}"] = share >= LEAST_SHARE
        for name, times in [("TTFT", http["ttft_ms"]), ("TPOT", http["tpot_ms"])]:
            figures[f"{name} p50 / p99 {at}"] = f"{times['p50']:.2f} / {times['p99']:.2f} ms"
        figures[f"tokens/s {at}"] = round(http["output_tokens_per_second"])
        figures[f"share of the engine's throughput {at}"] = round(share, 3)
    figures["peak host MiB"] = round(host_mib)
    if args.device != "cpu":
        checks["GPU memory was read"] = bool(gpu_mib)
        figures["peak GPU MiB"] = max(gpu_mib, default="unknown")
    return {
        "checks": checks,
        "figures": figures,
        "excluded": ["The weights are random and have no tokenizer, so tokenizing and detokenizing are not timed."],
        "shape": args.shape.stem,
        "device": server.device,
        "input_len": args.input_len,
        "output_len": args.output_len,
        "served": served,
        "engine": alone,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="the wustite program")
    parser.add_argument("shape", type=Path, help="a model's config file")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--concurrency", type=int, nargs="+", default=[1, 32, 128])
    parser.add_argument("--input-len", type=int, default=1024)
    parser.add_argument("--output-len", type=int, default=256)
    parser.add_argument("--json", type=Path, help="write the checks, the figures and every report here")
    args = parser.parse_args()
    finish(measure(args), args.json)


if __name__ == "__main__":
    main()
