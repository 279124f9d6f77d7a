"""Measures the server under load, beside the engine alone on the same requests, and with --vllm beside vLLM's server.

The exit status is 1 if throughput over HTTP is more than 5% below the engine's, or a token or a page goes missing.
It is 1 too if a run of vLLM's is void: it compiled something meanwhile, or its tokens chose too few experts.
"""

import argparse
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from launch import bench, finish, serve
from vllm_server import Vllm, serve_vllm, workload_of

LEAST_SHARE = 0.95
REQUESTS_PER_CLIENT = 2
LEAST_REQUESTS = 4
# For vLLM: a load's timed runs, the share of uniform routing's experts that a step must read, and the steps to count.
MOST_TRIES, LEAST_SPREAD, COUNTED_STEPS = 3, 0.8, 32
THROUGHPUT = "output_tokens_per_second"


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


def workload(args: argparse.Namespace, concurrency: int, output_len: int | None = None) -> list[str | int]:
    requests = max(LEAST_REQUESTS, REQUESTS_PER_CLIENT * concurrency)
    lengths = ["--input-len", args.input_len, "--output-len", output_len or args.output_len]
    # Each load has its own seed, so that none finds its prompts in the prefix cache.
    return ["--concurrency", concurrency, "--num-prompts", requests, "--seed", concurrency, *lengths]


def count_experts(args: argparse.Namespace, vllm: Vllm, target: list[Any]) -> dict[int, float]:
    """For each concurrency, those that a layer reads in a step."""
    counts = {}
    vllm.call_worker("watch_routes")
    for concurrency in args.concurrency:
        bench(args.program, *target, *workload(args, concurrency, COUNTED_STEPS))
        counts[concurrency] = float(vllm.call_worker("distinct_experts", concurrency))
    vllm.call_worker("stop_watching_routes")
    return counts


def measure_vllm(args: argparse.Namespace) -> dict[str, Any]:
    """Its version, and a report for each load."""
    reports = []
    with serve_vllm(args.vllm, args.shape, args.vllm_caches) as vllm:
        target = ["--url", vllm.server.url, "--model", args.shape]
        experts = count_experts(args, vllm, target) if workload_of(args.shape).get("experts") else {}
        for concurrency in args.concurrency:
            bench(args.program, *target, *workload(args, concurrency))
        print("vLLM is warm", flush=True)
        while args.wait_for and not args.wait_for.exists():
            time.sleep(0.2)
        for concurrency in args.concurrency:
            for _ in range(MOST_TRIES):
                before = vllm.compiled()
                report = bench(args.program, *target, *workload(args, concurrency))
                report["compiled"] = bool(vllm.compiled() - before)
                if not report["compiled"]:
                    break
            reports.append(report | ({"distinct_experts": experts[concurrency]} if experts else {}))
        return {"version": vllm.version(), "served": reports}


def latencies(report: Any, at: str) -> dict[str, Any]:
    times = {"TTFT": report["ttft_ms"], "TPOT": report["tpot_ms"]}
    figures = {f"{name} p50 / p99 {at}": f"{ms['p50']:.2f} / {ms['p99']:.2f} ms" for name, ms in times.items()}
    return {**figures, f"tokens/s {at}": round(report[THROUGHPUT])}


def compare(result: dict[str, Any], vllm: dict[str, Any]) -> None:
    """Adds vLLM's side to our results."""
    result["vllm"], checks, figures = vllm, result["checks"], result["figures"]
    figures["vLLM's version"] = vllm["version"]
    for ours, alone, theirs in zip(result["served"], result["engine"], vllm["served"], strict=True):
        at = f"at concurrency {ours['concurrency']}"
        counts = ("requests", "input_tokens", "output_tokens")
        checks[f"vLLM had the same load {at}"] = all(theirs[count] == ours[count] for count in counts)
        checks[f"vLLM compiled nothing {at}"] = not theirs["compiled"]
        if alone["experts"]:
            fewest = min(alone["experts"]["distinct"], theirs.get("distinct_experts", 0))
            checks[f"both read enough experts {at}"] = fewest >= LEAST_SPREAD * alone["experts"]["uniform"]
        figures |= latencies(theirs, f"of vLLM {at}")
        figures[f"our throughput over vLLM's {at}"] = round(ours[THROUGHPUT] / theirs[THROUGHPUT], 3)


def measure(args: argparse.Namespace) -> dict[str, Any]:
    cache_tokens = max(args.concurrency) * (args.input_len + args.output_len)
    engine = ["--model", args.shape, "--device", args.device, "--kv-cache-tokens", cache_tokens, "--max-num-seqs", 256]
    if args.vllm:
        engine += ["--no-prefix-caching", "--max-num-batched-tokens", workload_of(args.shape)["step_tokens"]]

    with gpu_memory_samples(args.device) as gpu_mib, serve(args.program, *engine) as server:
        target = ["--url", server.url, "--model", args.shape]
        served = [bench(args.program, *target, *workload(args, concurrency)) for concurrency in args.concurrency]
        server.wait_until_idle()
        metrics, host_mib = server.metrics(), server.host_memory_mib("VmHWM")
    alone = [bench(args.program, *engine, *workload(args, concurrency)) for concurrency in args.concurrency]

    checks = {"no prompt came from the prefix cache": metrics["reused_tokens_total"] == 0}
    figures: dict[str, Any] = {}
    for concurrency, http, own in zip(args.concurrency, served, alone, strict=True):
        share = http[THROUGHPUT] / own[THROUGHPUT]
        at = f"at concurrency {concurrency}"
        checks[f"every token arrived {at}"] = http["output_tokens"] == http["requests"] * args.output_len
        checks[f"HTTP is within 5% of the engine {at}"] = share >= LEAST_SHARE
        figures |= latencies(http, at)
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
    parser.add_argument("--vllm", type=Path, help="the folder that vLLM is installed in, to time its server too")
    parser.add_argument("--wait-for", type=Path, help="once vLLM is warm, time it only when this file exists")
    parser.add_argument("--vllm-caches", type=Path, help="keep what vLLM compiles in this folder, for a quicker start")
    parser.add_argument("--json", type=Path, help="write the checks, the figures and every report here")
    args = parser.parse_args()
    vllm = args.vllm and measure_vllm(args)
    result = measure(args)
    if vllm:
        compare(result, vllm)
    finish(result, args.json)


if __name__ == "__main__":
    main()
