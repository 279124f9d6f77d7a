"""Checks the plug-in against stock vLLM on a GPU. Run it in the folder that holds it, with both packages installed.

Stock vLLM is fed our tokens. On SmolLM2 it must choose the same wherever its top two logits are 0.5 apart. On a small
random model, our median distance from transformers in FP32 must be at most 1.25 times its own.
"""

import argparse
import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from qualify import answers, checkpoints, sides

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    "What is the capital of France?",
    "Write a Python function that reverses a linked list.",
    "List the planets in order, with one fact about each.",
    "Repeat this: " + "The tide comes in twice a day, because the Moon pulls on the oceans. " * 20,
]
PROMPT_LENGTHS = (1, 17, 100, 300, 45)
RATIO_LIMIT = 1.25
# Rounding can give a token another expert, which moves its row by less than this. An unrelated row is 1.4 away.
ROW_LIMIT = 0.5
# For one layer. With many rows, FP8 weights have the input of its second product rounded to FP8.
LAYER_LIMIT, FP8_LAYER_LIMIT = 0.02, 1 / 16

DENSE = ("attention", "linear", "norm")
DECODE_GRAPHS = {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}}
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}


@dataclass
class Case:
    checkpoint: str
    parts: tuple[str, ...] = DENSE
    settings: dict[str, Any] = field(default_factory=dict)
    """With none, vLLM compiles the model and captures both kinds of graph."""


ENGINES = {
    "smollm2": Case(SMOL),
    "ngram": Case("dense", settings=DECODE_GRAPHS | {"speculative_config": NGRAM}),
    "fp8": Case("fp8", settings=DECODE_GRAPHS),
    "moe": Case("moe", (*DENSE, "experts"), DECODE_GRAPHS),
    "hybrid": Case("hybrid", (*DENSE, "experts", "delta"), DECODE_GRAPHS | {"enable_prefix_caching": True}),
    "hybrid-fp8": Case("hybrid-fp8", (*DENSE, "experts", "delta")),
    "windows-and-sinks": Case("gpt-oss-every-expert", (*DENSE, "experts"), DECODE_GRAPHS),
    "int4": Case("int4", settings=DECODE_GRAPHS),
    "fp16": Case("tied-bias-f16", settings=DECODE_GRAPHS),
    "fp8-cache": Case("dense", settings=DECODE_GRAPHS | {"kv_cache_dtype": "fp8"}),
}
SHARES = {
    "tensor-parallel": Case("hybrid"),
    "tensor-parallel-fp8": Case("hybrid-fp8"),
    "expert-parallel": Case("hybrid", settings={"enable_expert_parallel": True}),
}


@dataclass
class Outcome:
    checks: dict[str, bool] = field(default_factory=dict)
    figures: dict[str, float] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)


def check_engine(case: Case, small: tuple[Path, Any] | None, args: argparse.Namespace) -> Outcome:
    """``small`` is a small model's checkpoint, and its reference."""
    if small:
        (checkpoint, reference), logprobs = small, -1
        prompts = answers.random_prompts(PROMPT_LENGTHS, reference.config.get_text_config().vocab_size)
    else:
        checkpoint, logprobs = args.smollm2, 2
        tokenizer = AutoTokenizer.from_pretrained(checkpoint, local_files_only=True)
        chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=True)["input_ids"]
    settings = case.settings | ({"enforce_eager": True} if args.eager else {})
    ours = sides.apart("all", sides.lead, checkpoint, settings, prompts, logprobs, case.parts)
    stock = sides.apart("0", sides.follow, checkpoint, ours.answers, logprobs, settings.get("kv_cache_dtype", "auto"))

    outcome = Outcome(remarks=ours.faults)
    outcome.checks["our layers ran, on vLLM's own tensors"] = not ours.faults
    outcome.figures["seconds to start"] = ours.start_seconds
    if "speculative_config" in settings:
        outcome.checks["tokens were drafted"] = ours.drafts > 0
    if small:
        own, theirs = (answers.errors(side, reference) for side in (ours.answers, stock))
        outcome.checks["logits agree"] = bool(own.median() <= RATIO_LIMIT * theirs.median() and own.max() < ROW_LIMIT)
        # Otherwise any error of ours would pass beside it.
        outcome.checks["stock vLLM is near the reference"] = bool(theirs.median() < ROW_LIMIT)
        for side, errors in (("our", own), ("vLLM's", theirs)):
            outcome.figures |= {f"{side} median error": float(errors.median()), f"{side} worst": float(errors.max())}
    else:
        outcome.figures["tokens"] = sum(len(each.tokens) for each in stock)
        outcome.figures["tokens that clearly differ"] = differing = answers.disagreements(stock)
        outcome.checks["greedy tokens agree"] = not differing
    return outcome


def check_shares(case: Case, paths: tuple[Path, Path]) -> Outcome:
    errors, left = sides.apart("all", sides.shares, *paths, case.settings)
    limit = FP8_LAYER_LIMIT if "fp8" in case.checkpoint else LAYER_LIMIT
    checks = {"two ranks add up to the model": all(error < limit for error in errors.values()), "we ran them": not left}
    return Outcome(checks, {"worst error": max(errors.values())}, [f"left to vLLM: {name}" for name in left])


def main() -> None:
    cases = ENGINES | SHARES
    parser = argparse.ArgumentParser(prog="python -m qualify", description=__doc__)
    parser.add_argument("names", metavar="CASE", nargs="*", help=f"the default is all of {', '.join(cases)}")
    parser.add_argument("--smollm2", default=SMOL, help="its folder, if it is not in the Hugging Face cache")
    parser.add_argument("--eager", action="store_true", help="compile and capture nothing")
    parser.add_argument("--jobs", type=int, default=5, help="the cases that run at once")
    parser.add_argument("--json", type=Path, help="write the results here too")
    args = parser.parse_args()
    if unknown := set(args.names) - set(cases):
        parser.error(f"there is no case {', '.join(sorted(unknown))}")
    if not entry_points(group="vllm.general_plugins", name="wustite"):
        parser.error("the plug-in is not installed, so vLLM would not find it")
    chosen = {name: cases[name] for name in args.names or cases}

    def check(name: str) -> Outcome:
        outcome = attempt(name)
        # At once, so that a run that is cut short still tells something.
        print(f"{name} has ended: {outcome}", flush=True)
        return outcome

    def attempt(name: str) -> Outcome:
        case = chosen[name]
        try:
            if name in SHARES:
                return check_shares(case, written[case.checkpoint])
            return check_engine(case, loaded.get(case.checkpoint), args)
        except Exception as failure:
            # One case's trouble must not cost the others their results.
            return Outcome({"it runs": False}, remarks=[f"{type(failure).__name__}: {failure}", str(failure.__cause__)])

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(args.jobs) as pool:
        small = {case.checkpoint for case in chosen.values()} - {SMOL}
        written = {name: checkpoints.write(name, Path(scratch)) for name in small}
        # Before any thread starts: while transformers loads one model, it ties the weights of no other.
        loaded = {name: (checkpoint, checkpoints.reference(exact)) for name, (checkpoint, exact) in written.items()}
        outcomes = dict(zip(chosen, pool.map(check, chosen), strict=True))

    checks = {f"{name}: {what}": held for name, each in outcomes.items() for what, held in each.checks.items()}
    figures = {f"{name}: {what}": value for name, each in outcomes.items() for what, value in each.figures.items()}
    print(*(f"{name}: {remark}" for name, each in outcomes.items() for remark in each.remarks), sep="\n")
    print(*(f"{what}: {value:.4g}" for what, value in figures.items()), sep="\n")
    print(*(f"{'passed' if held else 'FAILED'}  {what}" for what, held in checks.items()), sep="\n")
    if args.json:
        args.json.write_text(json.dumps({"checks": checks, "figures": figures}))
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main()
