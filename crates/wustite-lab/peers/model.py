"""Times the whole engine and vLLM's on one shape with random weights, one after the other."""

import argparse
import hashlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from outcome import BASELINE, OURS, Spec, best_us, judge, show, summary

PREFIX = "model-"
# An engine whose steps read fewer experts than this share of what uniform routing gives is flattered by that.
LEAST_SPREAD = 0.8


def run_ours(program: Path, device: str, shape: Path, spec: Spec, load: list[int], *switches: str) -> Spec:
    """One run, in a process of its own."""
    with tempfile.TemporaryDirectory() as scratch:
        results = Path(scratch, "report.json")
        flags = {
            "model": shape,
            "device": device,
            "concurrency": load[0],
            "num-prompts": load[1],
            "input-len": spec["input"],
            "output-len": spec["output"],
            "max-num-batched-tokens": spec["step_tokens"],
            "json": results,
        }
        command = [str(program), "bench", "--no-prefix-caching", *(f"--{flag}={to}" for flag, to in flags.items())]
        started = time.perf_counter()
        subprocess.run([*command, *switches], stdout=subprocess.DEVNULL, check=True)
        seconds = time.perf_counter() - started
        report = json.loads(results.read_text())
    return {
        "step_us": report["full_step_ms"]["p50"] * 1e3,
        "tokens_per_second": report["output_tokens_per_second"],
        "start_seconds": seconds - report["seconds"] - (report.get("experts") or {}).get("seconds", 0),
        "experts": report.get("experts"),
    }


def run_vllm(folder: Path, shape: Path, spec: Spec, wait_for: Path | None) -> Spec:
    """Its versions, and the runs of each load that were not void. It has left the GPU when this returns."""
    if not (folder / "vllm").is_dir():
        sys.exit(f"error: vLLM is not installed in {folder}; see --vllm")
    folder = folder.resolve()
    with tempfile.TemporaryDirectory() as scratch:
        config = {**json.loads(shape.read_text()), "architectures": [spec["architecture"]]}
        job, results = {**spec, "config": config, "wait_for": wait_for and str(wait_for)}, Path(scratch, "results.json")
        paths = {"PYTHONPATH": str(folder), "PATH": f"{os.environ['PATH']}{os.pathsep}{folder / 'bin'}"}
        command = [sys.executable, str(Path(__file__).with_name("model_vllm.py")), json.dumps(job), str(results)]
        status = subprocess.run(command, env=os.environ | paths, check=False).returncode
        if not results.exists():
            sys.exit(f"error: vLLM gave no times (exit status {status})")
        return dict(json.loads(results.read_text()))


def backend(runs: list[Spec]) -> Spec:
    engine = {
        "tokens_per_second": round(max(run["tokens_per_second"] for run in runs), 1),
        "start_seconds": round(min(run["start_seconds"] for run in runs), 2),
    }
    return {"orders": [[round(run["step_us"], 1)] for run in runs], "engine": engine}


def note_experts(timed: Spec, count: float, uniform: float) -> str | None:
    """Adds the experts that an engine read in a step to its times. If they are too few, says that those are void."""
    timed["engine"]["distinct_experts"] = distinct = round(count, 1)
    if distinct >= LEAST_SPREAD * uniform:
        return None
    spread = f"{distinct} experts in a step, where uniform routing gives {uniform:.1f}"
    return f"its {best_us(timed)} us are void, because it was seen to read {spread}"


def show_engines(row: Spec) -> None:
    show(row)
    for name, timed in row["backends"].items():
        print("    {:10}{tokens_per_second:10} tokens/s, started in {start_seconds} s".format(name, **timed["engine"]))


def measure(args: argparse.Namespace, shape: Path, spec: Spec, load: list[int], peer: Spec) -> Spec:
    programs = [(OURS, args.program), *([(BASELINE, args.baseline)] if args.baseline else [])]
    runs: defaultdict[str, list[Spec]] = defaultdict(list)
    failures = {}
    for name, program in programs + programs[::-1]:
        try:
            runs[name].append(run_ours(program, args.device, shape, spec, load))
        except Exception as failure:
            # One row's trouble must not cost the others their times.
            failures[name] = summary(failure)
    if not args.baseline:
        runs["vllm"] = peer["runs"].get(str(load[0]), [])
        if len(runs["vllm"]) < 2:
            failures["vllm"] = "its runs were void, because it compiled during them"
    backends = {name: backend(each) for name, each in runs.items() if name not in failures}
    if OURS in backends and runs[OURS][0]["experts"]:
        uniform = runs[OURS][0]["experts"]["uniform"]
        counts = {name: runs[name][0]["experts"]["distinct"] for name, _ in programs if name in backends}
        counts["vllm"] = peer.get("experts", {}).get(str(load[0]), 0)
        for name in list(backends):
            if why := note_experts(backends[name], counts[name], uniform):
                failures[name] = why
                del backends[name]
    row = {"suite": args.suite, "name": f"{shape.stem}-b{load[0]}", "backends": backends, "failures": failures}
    show_engines(row)
    return row


def main() -> None:
    workloads = json.loads((Path(__file__).parents[1] / "workloads.json").read_text())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="the wustite program")
    parser.add_argument("suite", choices=[section for section in workloads if section.startswith(PREFIX)])
    parser.add_argument("--shapes", type=Path, default="tools/shapes", help="the folder of the shapes' config files")
    parser.add_argument("--device", default="cuda", help="where our engine runs")
    parser.add_argument("--vllm", type=Path, default="vllm-peer", help="the folder that vLLM is installed in")
    parser.add_argument("--wait-for", type=Path, help="once vLLM is warm, time it only when this file exists")
    parser.add_argument("--vllm-caches", type=Path, help="keep what vLLM compiles in this folder, for a quicker start")
    parser.add_argument("--baseline", type=Path, help="another build's program, to time in place of vLLM")
    parser.add_argument("--json", type=Path, help="write the times to this file")
    args = parser.parse_args()
    spec, shape = workloads["model"] | workloads[args.suite], args.shapes / f"{args.suite.removeprefix(PREFIX)}.json"
    for path in (shape, args.program, args.baseline):
        if path and not path.is_file():
            sys.exit(f"error: there is no {path}")
    spec["caches"] = args.vllm_caches and str(args.vllm_caches.resolve())
    peer = {"tools": {}, "runs": {}} if args.baseline else run_vllm(args.vllm, shape, spec, args.wait_for)
    rows = [measure(args, shape, spec, load, peer) for load in spec["loads"]]
    if args.json:
        tools = peer["tools"] | {"wustite": hashlib.sha256(args.program.read_bytes()).hexdigest()}
        args.json.write_text(json.dumps({"tools": tools, "rows": rows}))
    sys.exit(not judge(rows))


if __name__ == "__main__":
    main()
