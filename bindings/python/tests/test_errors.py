import pickle
from collections.abc import Callable

import pytest
import torch
from conftest import needs_gpu
from reference import DTYPE, ints, normal
from torch import Tensor

import wustite

SPOILERS: dict[str, Callable[[Tensor], object]] = {
    "dtype": lambda tensor: tensor.to(torch.float64),
    "other dtype": lambda tensor: tensor.to(torch.int64),
    "shape": lambda tensor: tensor[..., :-1],
    "rank": lambda tensor: tensor[None, None, None],
    "scalar": lambda tensor: tensor.flatten()[0],
    "stride": lambda tensor: tensor.repeat_interleave(2, -1)[..., ::2],
    "no memory": lambda tensor: tensor.to("meta"),
    "sparse": lambda tensor: tensor.to_sparse(),
    "list": lambda tensor: tensor.tolist(),
}


def attention_call(device: str) -> tuple[Callable[..., object], dict[str, Tensor]]:
    plan = wustite.Attention(DTYPE, 4, 2, 64, device=device)
    plan.update_block_table(ints(device, [0, 2]), ints(device, [[1]]), ints(device, [9]), 2)
    shapes = {"queries": (2, 4, 64), "keys": (2, 16, 2, 64), "values": (2, 16, 2, 64), "out": (2, 4, 64)}
    arguments = {name: normal(device, *shape) for name, shape in shapes.items()}
    return plan.run, {**arguments, "sinks": torch.zeros(4, device=device)}


def norm_call(device: str) -> tuple[Callable[..., object], dict[str, Tensor]]:
    return wustite.rms_norm, {"weight": normal(device, 64)} | {
        n: normal(device, 2, 64) for n in ("x", "residual", "out")
    }


def gemm_call(device: str) -> tuple[Callable[..., object], dict[str, Tensor]]:
    shapes = {"x": (2, 64), "w": (32, 64), "bias": (32,), "out": (2, 32)}
    return wustite.Gemm(DTYPE, 2, 32, 64, device=device, bias=True).run, {
        n: normal(device, *s) for n, s in shapes.items()
    }


@pytest.mark.parametrize("spoiler", SPOILERS)
@pytest.mark.parametrize("make", [attention_call, norm_call, gemm_call])
def test_any_wrong_argument_raises_and_writes_nothing(device: str, make: Callable, spoiler: str) -> None:
    call, arguments = make(device)
    before = arguments["out"].clone()
    for name, tensor in arguments.items():
        with pytest.raises((ValueError, TypeError, NotImplementedError), match=r"`\w+`|unsupported"):
            call(**{**arguments, name: SPOILERS[spoiler](tensor)})
    assert torch.equal(arguments["out"], before)
    call(**arguments)
    assert not torch.equal(arguments["out"], before)


@needs_gpu
@pytest.mark.parametrize("make", [attention_call, norm_call, gemm_call])
def test_an_argument_on_another_device_is_named(make: Callable) -> None:
    call, arguments = make("cuda")
    for name, tensor in arguments.items():
        with pytest.raises(ValueError, match=r"`\w+` is on (cpu|cuda:0), not on"):
            call(**{**arguments, name: tensor.cpu()})


def test_an_output_may_not_overlap_an_input(device: str) -> None:
    call, arguments = attention_call(device)
    with pytest.raises(ValueError, match="`out` is written, but overlaps `queries`"):
        call(**{**arguments, "out": arguments["queries"]})


def test_an_update_that_is_refused_for_any_reason_ends_the_last_step(device: str) -> None:
    heads, ends, one = normal(device, 1, 1, 64), ints(device, [0, 1]), ints(device, [1])
    attention = wustite.Attention(DTYPE, 1, 1, 64, device=device, page_size=None)
    append = wustite.Append(DTYPE, 1, 64, device=device, page_size=1)
    for update, good, run in [
        (attention.update_ragged, [ends, ends, 1], lambda: attention.run(heads, heads, heads)),
        (append.update, [one - 1, one], lambda: append.run(heads, heads, heads.clone(), heads.clone())),
    ]:
        for bad in (ends.double(), -1):
            update(*good)
            run()
            with pytest.raises((TypeError, ValueError, OverflowError)):
                update(*good[:-1], bad)
            with pytest.raises(ValueError, match="`update` must succeed first"):
                run()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: wustite.Attention("float8", 4, 2, 64, device="cpu"), '`dtype` is "float8"'),
        (lambda: wustite.Attention(DTYPE, 30, 4, 64, device="cpu"), "`query_heads` is 30"),
        (lambda: wustite.Attention(DTYPE, 4, 2, 64, device="mps"), '`device` is "mps"'),
        (lambda: wustite.Rope(DTYPE, 64, device="cpu", scaling={"rope_type": "ntk"}), '`scaling` has type "ntk"'),
        (lambda: wustite.Rope(DTYPE, 64, device="cpu", scaling={"type": "linear"}), "has no number `factor`"),
        (lambda: wustite.GraphRegistry(device="cpu", folding="on"), '`folding` is "on"'),
    ],
)
def test_a_bad_plan_names_its_argument(make: Callable[[], object], message: str) -> None:
    with pytest.raises(ValueError, match=message):
        make()


def test_a_missing_gpu_is_an_error() -> None:
    with pytest.raises(wustite.DeviceError, match="no usable GPU"):
        wustite.Argmax(DTYPE, 8, device="cuda:63")


def test_a_metadata_error_crosses_processes() -> None:
    with pytest.raises(wustite.MetadataError) as caught:
        wustite.embedding(ints("cpu", [0, 5]), normal("cpu", 2, 8))
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (str(copy), copy.index, copy.value) == ("token 1 has id 5, which is outside the vocabulary", 1, 5)


@pytest.mark.parametrize(
    ("plan", "arguments", "keyword"),
    [
        (wustite.Attention, (DTYPE, 8, 1, 64), "max_requests"),
        (wustite.Attention, (DTYPE, 8, 1, 64), "max_tokens"),
        (wustite.Attention, (DTYPE, 8, 1, 64), "max_page_ids"),
        (wustite.Append, (DTYPE, 1, 64), "max_tokens"),
        (wustite.DeltaRule, (DTYPE, 1, 2, 128), "max_requests"),
        (wustite.DeltaRule, (DTYPE, 1, 2, 128), "max_tokens"),
        (wustite.Sampler, (DTYPE, 100), "max_rows"),
        (wustite.Argmax, (DTYPE, 100), "max_rows"),
        (wustite.DraftVerifier, (100,), "max_requests"),
    ],
)
def test_a_refused_capacity_is_named_by_its_keyword(
    plan: Callable[..., object], arguments: tuple[object, ...], keyword: str
) -> None:
    with pytest.raises(ValueError, match=f"^`{keyword}` is {2**40}"):
        plan(*arguments, device="cpu", **{keyword: 2**40})
