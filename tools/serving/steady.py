"""Measures the engine's steady decode step beside its bare one, and its rate on prompts alone.

The exit status is 1 if a steady step takes over 5% longer than the bare step.
"""

import argparse
from pathlib import Path
from typing import Any

from launch import bench, finish

MOST_RATIO = 1.05
BATCHES = [1, 32]
ANSWER = 128
PROMPTS_AT_ONCE = 8


def measure(program: str, shape: Path, device: str, context: int) -> dict[str, dict[str, Any]]:
    def run(*flags: str | int) -> Any:
        return bench(program, "--model", shape, "--device", device, *flags)

    def requests(count: int, concurrency: int, prompt: int, answer: int) -> Any:
        return run("--num-prompts", count, "--concurrency", concurrency, "--input-len", prompt, "--output-len", answer)

    checks, figures = {}, {}
    reports = {"bare": run("--bare-step", ",".join(map(str, BATCHES)), "--input-len", context)}
    for batch, bare in zip(BATCHES, reports["bare"]["steps"], strict=True):
        # The answers pass through the bare step's context at their middle.
        reports[f"batch {batch}"] = report = requests(batch, batch, context - ANSWER // 2, ANSWER)
        steady_ms, bare_ms = report["full_step_ms"]["p50"], bare["us"] / 1e3
        checks[f"batch {batch} is within 5% of the bare step"] = steady_ms <= MOST_RATIO * bare_ms
        figures[f"steady / bare step at batch {batch}"] = f"{steady_ms:.3f} / {bare_ms:.3f} ms"
    reports["prefill"] = report = requests(4 * PROMPTS_AT_ONCE, PROMPTS_AT_ONCE, context, 1)
    figures["prefill tokens/s"] = f"{report['input_tokens_per_second']:,.0f}"
    return {"checks": checks, "figures": figures, "reports": reports}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="the wustite program")
    parser.add_argument("shapes", metavar="SHAPE", type=Path, nargs="+", help="a model's config file")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--context", type=int, default=1024, help="tokens in a prompt, and in a step's sequences")
    parser.add_argument("--json", type=Path, help="write the checks, the figures and every report here")
    args = parser.parse_args()
    if args.context <= ANSWER // 2:
        parser.error(f"--context must be over {ANSWER // 2}")
    result: dict[str, Any] = {}
    for shape in args.shapes:
        for part, entries in measure(args.program, shape, args.device, args.context).items():
            result.setdefault(part, {}).update({f"{shape.stem}: {name}": value for name, value in entries.items()})
    finish(result, args.json)


if __name__ == "__main__":
    main()
