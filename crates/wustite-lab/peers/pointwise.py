"""The `pointwise` and `sampling` suites, against FlashInfer."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import flashinfer
import torch
from timing import (
    BF16,
    DIM,
    PAGE,
    Backend,
    Call,
    Entry,
    Row,
    Spec,
    copies_for,
    integers,
    normal,
    planning_us,
    worst_row,
)


def normalised(x: torch.Tensor) -> torch.Tensor:
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()


def rotated(heads: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    frequencies = 1e4 ** (torch.arange(0, DIM, 2, device="cuda", dtype=torch.float64) / -DIM)
    angles = positions[:, None, None] * frequencies
    cos, sin, (x, y) = angles.cos().float(), angles.sin().float(), heads.float().chunk(2, -1)
    return torch.cat([x * cos - y * sin, y * cos + x * sin], -1)


def checker(expected: list[tuple[torch.Tensor, torch.Tensor]], *inputs: torch.Tensor) -> Callable[[Call], float]:
    """Holds each output against its reference. Outputs are poisoned first, and `inputs` are restored."""
    originals = [tensor.clone() for tensor in inputs]

    def error(call: Call) -> float:
        for out, _ in expected:
            out.fill_(torch.nan)
        for tensor, original in zip(inputs, originals, strict=True):
            tensor.copy_(original)
        call(0)
        return float(torch.tensor([worst_row(out, reference) for out, reference in expected]).max())

    return error


def against_flashinfer(
    values: int, copies: int, ours: Callable[[Any], Backend], peer: Call, error: Callable[[Call], float]
) -> Row:
    return Row(2 * values, copies, ours, {"flashinfer": lambda: Backend(peer)}, error)


def norm(adds: bool, spec: Spec, tokens: int, copies: int) -> Row:
    x, y = ([normal(tokens, spec["hidden"]) for _ in range(copies)] for _ in range(2))
    weight = normal(spec["hidden"])
    if not adds:
        return against_flashinfer(
            2 * x[0].numel(),
            copies,
            lambda wustite: Backend(lambda i: wustite.rms_norm(x[i], weight, out=y[i])),
            lambda i: flashinfer.norm.rmsnorm(x[i], weight, out=y[i]),
            checker([(y[0], normalised(x[0].float()) * weight)]),
        )
    total = x[0].float() + y[0]
    return against_flashinfer(
        4 * x[0].numel(),
        copies,
        lambda wustite: Backend(lambda i: wustite.rms_norm(x[i], weight, residual=y[i], out=x[i])),
        lambda i: flashinfer.norm.fused_add_rmsnorm(x[i], y[i], weight),
        checker([(x[0], normalised(total) * weight), (y[0], total)], x[0], y[0]),
    )


def swiglu(spec: Spec, tokens: int, copies: int) -> Row:
    both, out = [normal(tokens, 2 * spec["intermediate"]) for _ in range(copies)], normal(tokens, spec["intermediate"])
    halves = [tensor.chunk(2, -1) for tensor in both]
    return against_flashinfer(
        3 * out.numel(),
        copies,
        lambda wustite: Backend(lambda i: wustite.gated_activation(*halves[i], out=out)),
        lambda i: flashinfer.activation.silu_and_mul(both[i], out),
        checker([(out, torch.nn.functional.silu(halves[0][0].float()) * halves[0][1])]),
    )


def rope(appends: bool, spec: Spec, tokens: int, copies: int) -> Row:
    q_heads, kv_heads = spec["heads"]
    q, k, v = ([normal(tokens, heads, DIM) for _ in range(copies)] for heads in (q_heads, kv_heads, kv_heads))
    positions, requests, pages = integers(range(tokens)), integers([0] * tokens), -(-tokens // PAGE)
    cache = (normal(pages, PAGE, kv_heads, DIM), normal(pages, PAGE, kv_heads, DIM))
    table = (integers(range(pages)), integers([0, pages]), integers([(tokens - 1) % PAGE + 1]))

    def ours(wustite: Any) -> Backend:
        plan = wustite.Rope(BF16, DIM, device="cuda")
        if not appends:
            return Backend(lambda i: plan.run(positions, q[i], k[i]))
        append = wustite.Append(BF16, kv_heads, DIM, device="cuda", page_size=PAGE, max_tokens=tokens)
        plan_us = planning_us(partial(append.update, positions, integers([1] * pages)))
        return Backend(lambda i: append.run_with_rope(plan, positions, q[i], k[i], v[i], *cache), plan_us)

    def peer(i: int) -> None:
        flashinfer.rope.apply_rope_pos_ids_inplace(q[i], k[i], positions)
        if appends:
            flashinfer.page.append_paged_kv_cache(k[i], v[i], requests, positions, cache, *table)

    keys, values = (pool.flatten(0, 1)[:tokens] for pool in cache)
    expected = [(q[0], rotated(q[0], positions)), (keys if appends else k[0], rotated(k[0], positions))]
    expected += [(values, v[0].float())] * appends
    moved = 2 * (q[0].numel() + k[0].numel() + appends * v[0].numel())
    return against_flashinfer(moved, copies, ours, peer, checker(expected, q[0], k[0]))


def sampling(spec: Spec, rows: int) -> Row:
    logits, top_k, top_p = 3 * normal(rows, spec["vocab"]).float(), spec["top_k"], spec["top_p"]
    least = logits.topk(top_k).values[:, -1:]

    def ours(wustite: Any) -> Backend:
        sampler = wustite.Sampler(torch.float32, spec["vocab"], device="cuda", max_rows=rows)
        seeds, positions, out = torch.arange(rows, device="cuda"), integers([0] * rows), integers([-1] * rows)
        filters = {"top_k": integers([top_k] * rows), "top_p": torch.full((rows,), top_p, device="cuda")}
        return Backend(lambda _: sampler.run(logits, seeds, positions, **filters, out=out))

    def peer(_: int) -> Any:
        probabilities = flashinfer.sampling.softmax(logits)
        draw = flashinfer.sampling.top_k_top_p_sampling_from_probs
        return draw(probabilities, top_k, top_p, filter_apply_order="joint", seed=1, offset=0)

    def error(call: Call) -> float:
        """The share of tokens outside the top k, which is all that the two orders of filtering have in common."""
        return float((logits.gather(1, call(0).long().clamp(min=0)[:, None]) < least).float().mean())

    return against_flashinfer(2 * logits.numel(), 1, ours, peer, error)


def entries(workloads: Spec) -> Iterator[Entry]:
    spec = workloads["pointwise"]
    operators: dict[str, Callable[[Spec, int, int], Row]] = {
        "rmsnorm": partial(norm, False),
        "add-rmsnorm": partial(norm, True),
        "swiglu": swiglu,
        "rope": partial(rope, False),
        "rope-append": partial(rope, True),
    }
    for tokens in spec["tokens"]:
        for name, row in operators.items():
            yield "pointwise", f"{name}-{tokens}", partial(row, spec, tokens, copies_for(4 * tokens * spec["hidden"]))
    for rows in workloads["sampling"]["rows"]:
        yield "sampling", f"top-k-top-p-{rows}", partial(sampling, workloads["sampling"], rows)
