"""The `delta-step` and `delta-prefill` suites, against vLLM's kernels: its convolution, FLA's rule and gated norm."""

from collections.abc import Iterator
from functools import cached_property, partial
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

import torch
from imports import vllm
from outcome import Spec
from timing import BF16, DIM, Backend, Call, Entry, Row, copies_for, integers, normal, planning_us, worst_row
from torch.nn import functional

# Steps of one request that take our journal once round, so that a time is their mean.
JOURNAL_STEPS = 6


class Layer:
    """What the backends of one row share. Request r goes on from slot r + 1, since vLLM keeps slot 0 for padding."""

    def __init__(self, heads: list[int], lengths: list[int]) -> None:
        (self.key_heads, self.heads), self.lengths, tokens = heads, lengths, sum(lengths)
        values = self.heads * DIM
        channels = 2 * self.key_heads * DIM + values
        self.inputs = [normal(tokens, width) for width in (channels, values, self.heads, self.heads)]
        self.conv, self.norm = normal(channels, 4) / 2, 1 + normal(DIM) / 8
        self.a_log, self.dt_bias = normal(self.heads).float() - 3, normal(self.heads)
        self.states = normal(len(lengths) + 1, self.heads, DIM, DIM).float() / 8
        self.history = normal(len(lengths) + 1, 3, channels)
        self.offsets, self.slots = integers([0, *accumulate(lengths)]), integers(range(1, len(lengths) + 1))
        self.decodes = max(lengths) == 1
        self.bytes = self.states[1:].nbytes + 2 * tokens * (channels + 2 * values)
        self.copies = copies_for(self.bytes)

    def clones(self, *tensors: torch.Tensor) -> list[list[torch.Tensor]]:
        return [[tensor.clone() for tensor in tensors] for _ in range(self.copies)]

    @cached_property
    def expected(self) -> torch.Tensor:
        """Token by token in F32, with the requests of one length side by side."""
        qkv, z, a, b = (tensor.float() for tensor in self.inputs)
        decays, betas = (-self.a_log.exp() * functional.softplus(a + self.dt_bias)).exp(), b.sigmoid()
        out = torch.empty_like(z).view(len(z), self.heads, DIM)
        for length in set(self.lengths):
            requests = integers(index for index, other in enumerate(self.lengths) if other == length)
            rows = self.offsets[requests, None] + torch.arange(length, device=z.device)
            window = torch.cat([self.history[requests + 1].float(), qkv[rows]], 1).unfold(1, 4, 1)
            mixed = functional.silu((window * self.conv).sum(-1)).unflatten(-1, (-1, DIM))
            q, k, v = mixed.split([self.key_heads, self.key_heads, self.heads], 2)
            q, k = (
                (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()).repeat_interleave(v.shape[2] // x.shape[2], 2)
                for x in (q, k)
            )
            state, decay, beta, recalled = self.states[requests + 1], decays[rows], betas[rows], []
            for at in range(length):
                state *= decay[:, at, :, None, None]
                gain = beta[:, at, :, None] * (v[:, at] - (state * k[:, at, :, None]).sum(-1))
                state += gain[..., None] * k[:, at, :, None]
                recalled.append((state * q[:, at, :, None]).sum(-1))
            out[rows] = torch.stack(recalled, 1) * DIM**-0.5
        return functional.rms_norm(out, [DIM], self.norm.float(), 1e-6).flatten(1) * functional.silu(z)

    def ours(self, wustite: Any) -> Backend:
        sizes = {
            "max_requests": len(self.lengths),
            "max_tokens": sum(self.lengths),
            "longest_request": max(self.lengths),
        }
        plan = wustite.DeltaRule(BF16, self.key_heads, self.heads, DIM, device="cuda", layout="journaled", **sizes)
        states = functional.pad(self.states, [0, 0, 0, plan.state_shape[1] - DIM])
        inputs, pools = self.clones(*self.inputs), self.clones(states, self.history)
        weights, out = (self.conv, self.a_log, self.dt_bias, self.norm), torch.full_like(self.inputs[1], torch.nan)
        return Backend(
            lambda i: plan.run(*inputs[i % self.copies], *weights, *pools[i % self.copies], out=out),
            planning_us(lambda: plan.update(self.offsets, self.slots, self.slots, len(states))),
        )

    def peer(self) -> Backend:
        convolution, fla = (
            vllm("model_executor.layers.mamba.ops.causal_conv1d"),
            "third_party.flash_linear_attention.ops",
        )
        ops, index, chunk = vllm(fla), vllm(f"{fla}.index"), vllm(f"{fla}.utils").FLA_CHUNK_SIZE
        gated_norm, gates = vllm(f"{fla}.layernorm_guard").rmsnorm_fn, (self.a_log, self.dt_bias)
        data, heads = (
            self.clones(*self.inputs, self.states, self.history),
            normal(len(self.lengths), 1, self.heads, DIM),
        )
        blocks = vllm("v1.attention.backends.utils").compute_causal_conv1d_metadata(
            self.offsets.cpu(), device=heads.device
        )
        metadata = SimpleNamespace(
            **dict(zip(["nums_dict", "batch_ptr", "token_chunk_offset_ptr"], blocks, strict=True))
        )
        resumed = torch.ones_like(self.slots, dtype=torch.bool)
        chunks = {
            "cu_seqlens": self.offsets,
            "chunk_indices": index.prepare_chunk_indices(self.offsets, chunk),
            "chunk_offsets": index.prepare_chunk_offsets(self.offsets, chunk),
        }

        def call(i: int) -> Any:
            qkv, z, a, b, states, history = data[i % self.copies]
            if self.decodes:
                qkv = convolution.causal_conv1d_update(qkv, history.mT, self.conv, None, "silu", self.slots)
                decode = ops.fused_recurrent_gated_delta_rule_packed_decode
                out = decode(qkv, a, b, *gates, DIM**-0.5, states, heads, self.slots, True)[0]
            else:
                batch = self.offsets, self.slots, resumed
                qkv = convolution.causal_conv1d_fn(qkv.T, self.conv, None, history.mT, *batch, metadata=metadata).T
                parts = (part[None] for part in ops.fused_post_conv_prep(qkv, a, b, *gates, self.key_heads, DIM, DIM))
                out = ops.chunk_gated_delta_rule(*parts, initial_state=states[1:], output_final_state=True, **chunks)[0]
            return gated_norm(out.view(-1, DIM), self.norm, None, z.view(-1, DIM)).view_as(z)

        return Backend(call)


def row(heads: list[int], requests: list[list[int]]) -> Row:
    layer = Layer(heads, [tokens for count, tokens in requests for _ in range(count)])

    def error(call: Call) -> float:
        """It must be a backend's first call, since each moves the states on."""
        return worst_row(call(0), layer.expected)

    copies, flops = layer.copies * (JOURNAL_STEPS if layer.decodes else 1), 6 * layer.inputs[1].numel() * DIM
    return Row(layer.bytes, copies, layer.ours, {"vllm": layer.peer}, error, flops=flops)


def entries(workloads: Spec) -> Iterator[Entry]:
    for spec in workloads["delta"]["rows"]:
        yield spec["suite"], spec["name"], partial(row, workloads["delta"]["heads"], spec["requests"])
