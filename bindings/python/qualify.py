"""Measures the installed package on a GPU: start-up, host time, and a Qwen3-0.6B-shaped model in transformers."""

import argparse
import copy
import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any
from unittest import mock

import torch

SHAPE = Path(__file__).parents[2] / "tools" / "shapes" / "qwen3-0.6b.json"
DTYPE = torch.bfloat16


def first_call_and_host_time() -> dict[str, float]:
    """Decode for 8 requests of 256 keys. It must run before anything else imports the package."""
    queries, out = torch.randn(2, 8, 32, 128, dtype=DTYPE, device="cuda")
    keys, values = torch.randn(2, 128, 16, 8, 128, dtype=DTYPE, device="cuda")
    counting = torch.arange(128, dtype=torch.int32, device="cuda")
    metadata = counting[:9], counting.view(8, 16), torch.full_like(counting[:8], 256), 128
    torch.cuda.synchronize()
    start = time.perf_counter()
    import wustite

    attention = wustite.Attention(DTYPE, 32, 8, 128, device="cuda", max_requests=8, max_tokens=8)
    attention.update_block_table(*metadata)
    attention.run(queries, keys, values, out=out)
    torch.cuda.synchronize()
    first = time.perf_counter() - start

    def host_us(given: torch.Tensor | None) -> float:
        # Too few calls to fill the driver's queue, so the host never waits for the device.
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(200):
            attention.run(queries, keys, values, out=given)
        return (time.perf_counter() - start) / 200 * 1e6

    return {
        "import to first result, s": first,
        "attention host us": statistics.median(host_us(out) for _ in range(21)),
        "attention host us, allocating its output": statistics.median(host_us(None) for _ in range(21)),
    }


@torch.no_grad()
def in_transformers() -> tuple[dict[str, bool], dict[str, float]]:
    """A left-padded batch of four prompts, with random weights."""
    import transformers

    import wustite.transformers

    torch.manual_seed(0)
    config = transformers.Qwen3Config(**json.loads(SHAPE.read_text()) | {"eos_token_id": None, "pad_token_id": 0})
    with torch.device("cuda"):
        model: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPE).eval()
        mask = (torch.arange(512) >= torch.tensor([[0], [100], [300], [500]])).long()
        ids = torch.randint(1, config.vocab_size, mask.shape)

    def logits(model: Any, implementation: str) -> tuple[torch.Tensor, Any]:
        """Of the last prompt token and of one decode step."""
        model.set_attn_implementation(implementation)
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        first = model(ids[:, :-1], attention_mask=mask[:, :-1], position_ids=positions[:, :-1], logits_to_keep=1)
        cache = first.past_key_values
        second = model(ids[:, -1:], attention_mask=mask, position_ids=positions[:, -1:], past_key_values=cache)
        return torch.cat([first.logits, second.logits], 1).float(), cache

    def tokens_per_second(implementation: str) -> float:
        model.set_attn_implementation(implementation)
        torch.cuda.synchronize()
        start = time.perf_counter()
        model.generate(ids, attention_mask=mask, max_new_tokens=16, do_sample=False)
        torch.cuda.synchronize()
        return 16 * len(ids) / (time.perf_counter() - start)

    seen = []

    class Watched(wustite.Attention):
        def run(self, queries: Any, keys: Any, values: Any, **options: Any) -> Any:
            seen.append((keys.data_ptr(), values.data_ptr()))
            return super().run(queries, keys, values, **options)

    with mock.patch("wustite.Attention", Watched):
        ours, cache = logits(model, "wustite")
    wustite.transformers._step.cache_clear()
    theirs = [(layer.keys.data_ptr(), layer.values.data_ptr()) for layer in cache.layers]
    in_place = seen[len(theirs) :] == theirs
    exact, _ = logits(copy.deepcopy(model).float(), "eager")
    ours_error, stock_error = (
        float(((found - exact).norm(dim=-1) / exact.norm(dim=-1)).max()) for found in (ours, logits(model, "sdpa")[0])
    )
    # The first pair warms up. The others alternate.
    rates = [tokens_per_second(name) for name in ("wustite", "sdpa", "wustite", "sdpa", "sdpa", "wustite")]
    counters = wustite.transformers.counters
    checks = {
        "transformers called our attention": counters.calls > 0,
        "the keys and values were the cache's own": in_place,
        "the adapter copied nothing": counters.copies == 0,
        "logits are about as near to float32 as sdpa's": ours_error <= 1.5 * stock_error,
    }
    figures = {
        "attention calls": counters.calls,
        "logit error, wustite": ours_error,
        "logit error, sdpa": stock_error,
        "tokens/s, wustite": (rates[2] + rates[5]) / 2,
        "tokens/s, sdpa": (rates[3] + rates[4]) / 2,
    }
    return checks, figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="write the checks and the figures to this file")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("error: this needs a GPU")
    times = first_call_and_host_time()
    checks, figures = in_transformers()
    checks["the first result comes within 1 s"] = times["import to first result, s"] < 1
    checks["an eager attention call takes at most 10 us of host time"] = times["attention host us"] <= 10
    record = {"checks": checks, "figures": {name: float(f"{value:.4g}") for name, value in (times | figures).items()}}
    print(json.dumps(record, indent=2))
    if arguments.json:
        arguments.json.write_text(json.dumps(record) + "\n")
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main()
