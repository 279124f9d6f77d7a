import pytest
import reference
import torch
from reference import DTYPE, assert_rows_close, ints, normal
from torch import Tensor

import wustite

PAGES, HEADS, KV_HEADS, DIM = 12, 6, 2, 64


def pool(layout: str, device: str) -> tuple[Tensor, Tensor]:
    """Keys and values as views of one engine's memory."""
    match layout:
        case "split NHD":
            return normal(device, PAGES, 16, KV_HEADS, DIM), normal(device, PAGES, 16, KV_HEADS, DIM)
        case "split HND":
            keys, values = normal(device, 2, PAGES, KV_HEADS, 16, DIM)
            return keys.transpose(1, 2), values.transpose(1, 2)
        case "K and V in one row":
            rows = normal(device, PAGES, 16, KV_HEADS, 2 * DIM)
            return rows[..., :DIM], rows[..., DIM:]
        case "interleaved layers":
            layers = normal(device, PAGES, 3, 2, 16, KV_HEADS, DIM)
            return layers[:, 1, 0], layers[:, 1, 1]
        case _:
            return normal(device, 16 * PAGES, KV_HEADS, DIM), normal(device, 16 * PAGES, KV_HEADS, DIM)


@pytest.mark.parametrize(
    "layout", ["split NHD", "split HND", "K and V in one row", "interleaved layers", "token slots"]
)
@pytest.mark.parametrize("max_tokens", [21, 4096])
def test_a_cache_is_appended_to_and_read_in_place(device: str, layout: str, max_tokens: int) -> None:
    keys, values = pool(layout, device)
    page_size = keys.shape[1] if keys.dim() == 4 else 1
    new, lengths = [1, 20], [37, 80]
    table = torch.randperm(len(keys))[: 2 * 80 // page_size].view(2, -1)
    slots = (table[:, :, None] * page_size + torch.arange(page_size)).view(2, -1)
    table, fresh = table.to(device, torch.int32), torch.cat([slots[0, 36:37], slots[1, 60:]])

    k, v, queries = normal(device, 21, KV_HEADS, DIM), normal(device, 21, KV_HEADS, DIM), normal(device, 21, HEADS, DIM)
    flat = [tensor.reshape(-1, KV_HEADS, DIM).clone() for tensor in (keys, values)]
    flat[0][fresh], flat[1][fresh] = k, v
    append = wustite.Append(DTYPE, KV_HEADS, DIM, device=device, page_size=page_size)
    append.update(fresh.to(device, torch.int32), ints(device, [1] * len(keys)))
    append.run(k, v, keys, values)
    assert torch.equal(keys.reshape(flat[0].shape), flat[0])
    assert torch.equal(values.reshape(flat[1].shape), flat[1])

    plan = wustite.Attention(
        DTYPE, HEADS, KV_HEADS, DIM, device=device, page_size=page_size, max_requests=2, max_tokens=max_tokens
    )
    plan.update_block_table(ints(device, [0, 1, 21]), table, ints(device, lengths), len(keys))
    lse = torch.empty(21, HEADS, device=device)
    out = plan.run(queries, keys, values, lse=lse)
    for own, found, found_lse, row, length in zip(
        queries.split(new), out.split(new), lse.split(new), slots, lengths, strict=True
    ):
        expected, expected_lse = reference.attention(own, flat[0][row[:length]], flat[1][row[:length]])
        assert_rows_close(found, expected)
        assert (found_lse - expected_lse).abs().max() < 5e-3


@pytest.mark.parametrize("on_host", [True, False])
def test_csr_metadata_may_be_on_the_host_or_the_device(device: str, on_host: bool) -> None:
    (keys, values), queries = pool("split NHD", device), normal(device, 1, HEADS, DIM)
    plan = wustite.Attention(DTYPE, HEADS, KV_HEADS, DIM, device=device)
    plan.update_csr(*(ints("cpu" if on_host else device, row) for row in ([0, 1], [0, 2], [7, 3], [5])), PAGES)
    expected, _ = reference.attention(queries, *(tensor[[7, 3]].flatten(0, 1)[:21] for tensor in (keys, values)))
    assert_rows_close(plan.run(queries, keys, values), expected)


def test_states_over_two_halves_merge_into_the_whole(device: str) -> None:
    (keys, values), queries = pool("token slots", device), normal(device, 3, HEADS, DIM)
    plan = wustite.Attention(DTYPE, HEADS, KV_HEADS, DIM, device=device, page_size=None, causal=False, lse_base_2=True)
    states = []
    for half in (slice(0, 50), slice(50, None)):
        plan.update_ragged(ints("cpu", [0, 3]), ints("cpu", [0, len(keys[half])]), len(keys[half]))
        lse = torch.empty(3, HEADS, device=device)
        states += [plan.run(queries, keys[half], values[half], lse=lse), lse]
    out, lse = wustite.merge_states(*states, lse_base_2=True)
    expected, expected_lse = reference.attention(queries, keys, values, causal=False)
    assert_rows_close(out, expected)
    assert (lse - expected_lse / torch.tensor(2.0).log()).abs().max() < 5e-3


def test_a_bad_page_id_is_named_and_the_plan_goes_on(device: str) -> None:
    (keys, values), queries = pool("split NHD", device), normal(device, 2, HEADS, DIM)
    plan, out = wustite.Attention(DTYPE, HEADS, KV_HEADS, DIM, device=device), torch.zeros_like(queries)

    def step(page: int) -> None:
        plan.update_block_table(ints(device, [0, 1, 2]), ints(device, [[0], [page]]), ints(device, [4, 4]), PAGES)
        plan.run(queries, keys, values, out=out)
        out.cpu()
        wustite.check()

    with pytest.raises(wustite.MetadataError, match="request 1 has page id 12") as caught:
        step(PAGES)
    assert (caught.value.kind, caught.value.index, caught.value.value) == ("PageId", 1, PAGES)
    assert not out.any()
    step(1)
    assert_rows_close(out[1:], reference.attention(queries[1:], keys[1, :4], values[1, :4])[0])
