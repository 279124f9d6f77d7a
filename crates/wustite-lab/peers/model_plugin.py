"""Times vLLM with our plug-in and without it, on the shapes and loads of the `model-` suites.

The plug-in and `wustite` must be installed for this Python.
"""

import argparse
import json
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from model import PREFIX, backend, note_experts, run_vllm, show_engines
from outcome import OURS, Spec, judge

SUITE, STOCK = "vllm", "vllm"
SHAPES = ["qwen3-8b", "qwen3.5-35b-a3b-fp8"]


def run_both(args: argparse.Namespace, shape: Path, spec: Spec) -> dict[str, Spec]:
    """What each side measured. Only one is ever timed, and only once neither is still starting."""
    specs = {OURS: spec | {"plugin": args.parts}, STOCK: spec}
    if not args.wait_for:
        return {name: run_vllm(args.vllm, shape, own, None) for name, own in specs.items()}
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:
        warm, turn = ({name: Path(scratch, f"{name}-{event}") for name in specs} for event in ("warm", "turn"))
        engines = {
            name: pool.submit(run_vllm, args.vllm, shape, own | {"warm": str(warm[name])}, turn[name])
            for name, own in specs.items()
        }
        while not (args.wait_for.exists() and all(warm[name].exists() or engines[name].done() for name in specs)):
            time.sleep(0.2)
        for name, engine in engines.items():
            turn[name].touch()
            engine.exception()
        return {name: engine.result() for name, engine in engines.items()}


def uniform_experts(shape: Path, tokens: int) -> float:
    """The experts that a layer would read in a step, if tokens chose at random."""
    config = json.loads(shape.read_text())
    text = config.get("text_config", config)
    experts = text.get("num_experts") or text["num_local_experts"]
    return float(experts * (1 - (1 - text["num_experts_per_tok"] / experts) ** tokens))


def row_of(shape: Path, spec: Spec, concurrency: int, sides: dict[str, Spec]) -> Spec:
    backends, failures = {}, {}
    for name, side in sides.items():
        if len(runs := side["runs"].get(str(concurrency), [])) < 2:
            failures[name] = "its runs were void, because it compiled during them"
            continue
        timed = backend(runs)
        count = side.get("experts", {}).get(str(concurrency), 0)
        if spec.get("experts") and (why := note_experts(timed, count, uniform_experts(shape, concurrency))):
            failures[name] = why
            continue
        backends[name] = timed
    row = {"suite": SUITE, "name": f"{shape.stem}-b{concurrency}", "backends": backends, "failures": failures}
    show_engines(row)
    return row


def main() -> None:
    workloads = json.loads((Path(__file__).parents[1] / "workloads.json").read_text())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", metavar="SHAPE", nargs="*", default=SHAPES, help="as in the name of a `model-` suite")
    parser.add_argument("--shapes", type=Path, default="tools/shapes", help="the folder of the shapes' config files")
    parser.add_argument("--parts", default="all", help="the value of WUSTITE_VLLM on our side")
    parser.add_argument("--vllm", type=Path, default="vllm-peer", help="the folder that vLLM is installed in")
    together = "start both engines at once, which takes 130 GB, and time them in turn when this file exists"
    parser.add_argument("--wait-for", type=Path, help=together)
    parser.add_argument("--vllm-caches", type=Path, help="keep what vLLM compiles in this folder, for a quicker start")
    parser.add_argument("--json", type=Path, help="write the times to this file")
    args = parser.parse_args()
    for name in args.names:
        if PREFIX + name not in workloads or not (args.shapes / f"{name}.json").is_file():
            sys.exit(f"error: there is no suite {PREFIX}{name} with a shape in {args.shapes}")
    rows: list[Spec] = []
    for name in args.names:
        spec, shape = workloads["model"] | workloads[PREFIX + name], args.shapes / f"{name}.json"
        spec["caches"] = args.vllm_caches and str(args.vllm_caches.resolve())
        sides = run_both(args, shape, spec)
        rows += [row_of(shape, spec, concurrency, sides) for concurrency, _ in spec["loads"]]
        # After each shape, so that a later failure does not lose it.
        if args.json:
            args.json.write_text(json.dumps({"tools": sides[OURS]["tools"], "rows": rows}))
    sys.exit(not judge(rows))


if __name__ == "__main__":
    main()
