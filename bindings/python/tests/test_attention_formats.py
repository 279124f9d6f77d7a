"""FP8 and latent caches, and trees, through both the plain classes and those for ``torch.compile``."""

from typing import Any

import pytest
import reference
import torch
from reference import DTYPE, assert_rows_close, ints, normal

import wustite
import wustite.torch

FP8 = torch.float8_e4m3fn
pytestmark = pytest.mark.parametrize("module", [wustite, wustite.torch], ids=["native", "torch"])


def test_an_fp8_cache_holds_what_pytorch_rounds_to(device: str, module: Any) -> None:
    q, k, v = normal(device, 20, 4, 96), normal(device, 20, 2, 96), normal(device, 20, 2, 96)
    keys, values = torch.zeros(2, 2, 16, 2, 96, device=device).to(FP8)
    key_scales, value_scales = torch.tensor([0.02, 0.3], device=device), torch.tensor([0.125], device=device)
    scales = {"key_scales": key_scales, "value_scales": value_scales}
    append = module.Append(DTYPE, 2, 96, device=device, cache_dtype=FP8)
    append.update(ints(device, range(20)), ints(device, [1, 1]))
    append.run(k, v, keys, values, **scales)
    stored = [pool.flatten(0, 1)[:20].float() for pool in (keys, values)]
    assert torch.equal(stored[0], (k / key_scales[:, None]).to(FP8).float())
    assert torch.equal(stored[1], (v / value_scales).to(FP8).float())

    attention = module.Attention(DTYPE, 4, 2, 96, device=device, cache_dtype=FP8)
    attention.update_block_table(ints(device, [0, 20]), ints(device, [[0, 1]]), ints(device, [20]), 2)
    expected, _ = reference.attention(q, stored[0] * key_scales[:, None], stored[1] * value_scales)
    assert_rows_close(attention.run(q, keys, values, **scales), expected)
    with pytest.raises(ValueError, match="`value_scales` must be given with `key_scales`"):
        attention.run(q, keys, values, key_scales=key_scales)


def test_a_latent_cache_is_appended_to_and_read(device: str, module: Any) -> None:
    q, entries, pool = normal(device, 2, 16, 576), normal(device, 16, 1, 576), normal(device, 1, 16, 1, 576)
    append = module.Append(DTYPE, 1, 576, device=device, latent=512)
    append.update(ints(device, range(16)), ints(device, [1]))
    append.run(entries[..., 512:], entries[..., :512], pool, pool[..., :512])
    assert torch.equal(pool[0], entries)

    attention = module.Attention(DTYPE, 16, 1, 576, device=device, latent=512)
    attention.update_block_table(ints(device, [0, 2]), ints(device, [[0]]), ints(device, [16]), 1)
    assert_rows_close(attention.run(q, pool, pool[..., :512]), reference.attention(q, entries, entries[..., :512])[0])
    with pytest.raises(ValueError, match="start of each key"):
        attention.run(q, pool, pool[..., :512].clone())


def test_a_node_of_a_tree_sees_its_own_path(device: str, module: Any) -> None:
    q, k, v = normal(device, 4, 2, 64), normal(device, 10, 1, 64), normal(device, 10, 1, 64)
    attention = module.Attention(DTYPE, 2, 1, 64, device=device, page_size=None, trees=True)
    attention.update_ragged(ints(device, [0, 4]), ints(device, [0, 10]), 10, parents=ints(device, [-1, 0, 0, 1]))
    out = attention.run(q, k, v)
    for node, path in enumerate([[6], [6, 7], [6, 8], [6, 7, 9]]):
        seen = [*range(6), *path]
        assert_rows_close(out[node : node + 1], reference.attention(q[node : node + 1], k[seen], v[seen])[0])
    with pytest.raises(ValueError, match="token 1 has parent 2"):
        attention.update_ragged(ints("cpu", [0, 4]), ints("cpu", [0, 10]), 10, parents=ints("cpu", [-1, 2, 0, 1]))


def test_a_gate_multiplies_the_output_by_its_sigmoid(device: str, module: Any) -> None:
    (q, gate), (k, v) = normal(device, 3, 2, 512).split(256, -1), normal(device, 2, 10, 1, 256)
    gated, plain = (
        module.Attention(DTYPE, 2, 1, 256, device=device, page_size=None, output_gate=on) for on in (True, False)
    )
    for attention in (gated, plain):
        attention.update_ragged(ints(device, [0, 3]), ints(device, [0, 10]), 10)
    assert_rows_close(gated.run(q, k, v, gate=gate), reference.attention(q, k, v)[0] * gate.float().sigmoid())
    with pytest.raises(ValueError, match="`gate` is missing"):
        gated.run(q, k, v)
    with pytest.raises(ValueError, match="no `output_gate`"):
        plain.run(q, k, v, gate=gate)
    with pytest.raises(ValueError, match="gate"):
        gated.run(q, k, v, gate=gate, out=gate)
