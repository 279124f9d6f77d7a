"""Streams, CUDA Graphs and torch.compile, on one small decode step that uses every operator."""

import gc
from types import ModuleType

import pytest
import torch
from conftest import needs_gpu
from reference import DTYPE, ints, normal
from torch import Tensor

import wustite
import wustite.torch

ROWS, WIDTH, VOCABULARY = 8, 128, 96


class Decoder:
    """Each row has one page, and makes one token a step."""

    def __init__(self, ops: ModuleType, device: str) -> None:
        torch.manual_seed(1)
        self.ops = ops
        self.table, self.norm = normal(device, VOCABULARY, WIDTH), normal(device, WIDTH)
        self.qkv_weight, self.head_weight = normal(device, 256, WIDTH) / 8, normal(device, VOCABULARY, 64)
        self.keys, self.values = normal(device, ROWS, 16, 1, 64), normal(device, ROWS, 16, 1, 64)
        self.ids, self.positions = ints(device, range(ROWS)), ints(device, [3] * ROWS)
        self.offsets, self.counts = ints(device, range(ROWS + 1)), ints(device, [1] * ROWS)
        self.seeds = torch.arange(ROWS, device=device)
        self.qkv = ops.Gemm(DTYPE, ROWS, 256, WIDTH, device=device)
        self.head = ops.Gemm(DTYPE, ROWS, VOCABULARY, 64, device=device, output_dtype=torch.float32)
        self.rope, self.append = ops.Rope(DTYPE, 64, device=device), ops.Append(DTYPE, 1, 64, device=device)
        self.attention = ops.Attention(DTYPE, 2, 1, 64, device=device, max_requests=ROWS, max_tokens=ROWS)
        self.sampler = ops.Sampler(torch.float32, VOCABULARY, device=device)
        self.argmax = ops.Argmax(torch.float32, VOCABULARY, device=device)

    def update(self, rows: int) -> None:
        pages, positions = self.offsets[:rows], self.positions[:rows]
        self.append.update(16 * pages + positions, self.counts)
        self.attention.update_block_table(self.offsets[: rows + 1], pages[:, None], positions + 1, ROWS)

    def forward(self, rows: int) -> tuple[Tensor, ...]:
        ops, positions = self.ops, self.positions[:rows]
        x = ops.rms_norm(ops.embedding(self.ids[:rows], self.table), self.norm)
        q, k, v = self.qkv.run(x, self.qkv_weight).view(rows, 4, 64).split([2, 1, 1], 1)
        self.rope.run(positions, q, k)
        self.append.run(k, v, self.keys, self.values)
        self.append.run_with_rope(self.rope, positions, q, k, v, self.keys, self.values)
        lse = x.new_empty((rows, 2), dtype=torch.float32)
        heads = self.attention.run(q, self.keys, self.values, lse=lse)
        heads, _ = ops.merge_states(heads, lse, q, lse - 1)
        logits = self.head.run(ops.gated_activation(heads[:, 0], heads[:, 1]), self.head_weight)
        return logits, self.argmax.run(logits), self.sampler.run(logits, self.seeds[:rows], positions)

    def step(self, rows: int = ROWS) -> tuple[Tensor, ...]:
        self.update(rows)
        return self.forward(rows)

    def advance(self) -> None:
        self.ids.add_(7)
        self.positions.add_(1)


def assert_same(found: tuple[Tensor, ...], expected: tuple[Tensor, ...]) -> None:
    assert all(torch.equal(*pair) for pair in zip(found, expected, strict=True))


def test_a_compiled_step_equals_an_eager_one(device: str) -> None:
    eager, traced = Decoder(wustite, device), Decoder(wustite.torch, device)
    # On the CPU, the default backend would need a C++ compiler and half a minute.
    forward = torch.compile(traced.forward, fullgraph=True, backend="aot_eager" if device == "cpu" else "inductor")
    for _ in range(2):
        traced.update(ROWS)
        assert_same(forward(ROWS), eager.step())
        eager.advance()
        traced.advance()
    assert torch.equal(traced.keys, eager.keys)


@needs_gpu
def test_work_follows_the_current_stream() -> None:
    eager, decoder, side = Decoder(wustite, "cuda"), Decoder(wustite, "cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        decoder.step()
        torch.cuda._sleep(200_000_000)
        decoder.advance()
        found = decoder.step()
    assert not side.query(), "an operator waited for the device"
    eager.step()
    eager.advance()
    side.synchronize()
    assert_same(found, eager.step())


@needs_gpu
def test_a_captured_step_follows_its_metadata_and_outlives_its_plans() -> None:
    eager, decoder, graph = Decoder(wustite, "cuda"), Decoder(wustite, "cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = decoder.step()
    del decoder.attention, decoder.append, decoder.rope, decoder.sampler, decoder.argmax, decoder.qkv, decoder.head
    gc.collect()
    newcomer = Decoder(wustite, "cuda")
    newcomer.step(3)
    for _ in range(3):
        graph.replay()
        assert_same(found, eager.step())
        eager.advance()
        decoder.advance()
    decoder.ids[2] = VOCABULARY
    graph.replay()
    torch.cuda.synchronize()
    with pytest.raises(wustite.MetadataError, match="token 2 has id 96"):
        wustite.check()


@needs_gpu
def test_pytorchs_graphs_fold_by_update() -> None:
    eager, decoder = Decoder(wustite, "cuda"), Decoder(wustite, "cuda")
    registry, graphs = wustite.GraphRegistry(device="cuda"), {}
    for rows in (4, 6, 8):
        captured = torch.cuda.CUDAGraph(keep_graph=True)
        with torch.cuda.graph(captured):
            outputs = decoder.step(rows)
        graphs[rows] = registry.adopt(captured, rows), outputs
    for rows in (4, 8, 6, 4):
        graph, outputs = graphs[rows]
        graph.prepare()
        graph.replay()
        assert_same(outputs, eager.step(rows))
        eager.advance()
        decoder.advance()
    stats = registry.stats()
    assert (stats["executables"], stats["probes"], stats["updates"]) == (1, 2, 4)
    assert stats["replays"] == {"4": 2, "6": 1, "8": 1}
    with pytest.raises(ValueError, match="keep_graph=True"):
        registry.adopt(torch.cuda.CUDAGraph())
