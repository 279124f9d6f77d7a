"""Inputs, and float64 answers that share no code with the operators."""

import torch
from torch import Tensor

DTYPE = torch.bfloat16


def normal(device: str, *shape: int) -> Tensor:
    return torch.randn(shape).to(device, DTYPE)


def ints(device: str, values: object) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=device)


def assert_rows_close(found: Tensor, expected: Tensor) -> None:
    """Within 1e-2 relative L2 in every row."""
    assert found.shape == expected.shape
    error = (found.double() - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert error.max() < 1e-2


def attention(queries: Tensor, keys: Tensor, values: Tensor, causal: bool = True) -> tuple[Tensor, Tensor]:
    """One request's output and log-sum-exp."""
    group = queries.shape[1] // keys.shape[1]
    keys, values = (tensor.double().repeat_interleave(group, 1) for tensor in (keys, values))
    logits = torch.einsum("qhd,khd->qhk", queries.double(), keys) / queries.shape[2] ** 0.5
    if causal:
        seen = torch.ones(len(queries), len(keys), dtype=torch.bool, device=keys.device).tril(len(keys) - len(queries))
        logits = logits.masked_fill(~seen[:, None], -torch.inf)
    return torch.einsum("qhk,khd->qhd", logits.softmax(-1), values), logits.logsumexp(-1)


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return x.double() * (x.double().square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight.double()


def rope(x: Tensor, positions: Tensor, theta: float = 1e4) -> Tensor:
    half = x.shape[-1] // 2
    angles = positions[:, None, None] * theta ** (-torch.arange(half, dtype=torch.float64, device=x.device) / half)
    turned = torch.complex(x[..., :half].double(), x[..., half:].double()) * torch.polar(
        torch.ones_like(angles), angles
    )
    return torch.cat([turned.real, turned.imag], -1)
