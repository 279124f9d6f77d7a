"""One layer's matrix product, as an operator that ``torch.compile`` can trace."""

import weakref
from typing import Any

import torch
from torch import Tensor

import wustite
from wustite_vllm import ledger
from wustite_vllm.layers import classes
from wustite_vllm.layers.model import Model, require, role
from wustite_vllm.layers.stored import Stored, pack

# More rows of 16-bit weights go to cuBLAS through PyTorch, which needs no workspace of ours.
_MOST_PLAIN_ROWS = 256
_ALIGNMENT = 16

_products: "weakref.WeakValueDictionary[int, Product]" = weakref.WeakValueDictionary()


class Product:
    """``x @ w.T + bias``, or if ``gated`` the SiLU of the first half of that times the second."""

    def __init__(self, model: Model, name: str, stored: Stored, *, bias: bool = False, gated: bool = False) -> None:
        self.outputs, self._gated, self._has_bias = stored.rows // (2 if gated else 1), gated, bias
        dtype, shape = model.dtype, (self.outputs, stored.inputs)
        options: dict[str, Any] = {
            "device": stored.codes.device,
            "bias": bias,
            "activation": "silu" if gated else None,
            "weight_format": stored.weight_format,
            "quantize_activations": stored.quantize_activations,
            # Nothing writes the weights after this: a model that reloads or offloads them is left to vLLM.
            "constant_weights": True,
        }
        # vLLM runs some layers on a second stream, but never beside one of the same role.
        self._classes = classes.shared(
            (role(name), dtype, shape, *options.values()),
            model.max_tokens if stored.weight_format else min(model.max_tokens, _MOST_PLAIN_ROWS),
            lambda rows: wustite.Gemm(dtype, rows, *shape, **options),
            lambda plan: plan.provider == "native",
        )
        require(self._classes.largest, "the library would only call cuBLAS for its shape")
        self._packed = pack(dtype, stored) if stored.weight_format else None
        # A traced call names its product by this tensor's address. A number or a string would be a constant of the
        # graph, and vLLM could then no longer compile one piece for all the blocks of a model.
        self._handle = stored.codes.new_empty(1, dtype=torch.uint8)
        _products[self._handle.data_ptr()] = self
        self.usage = ledger.Usage()

    def __call__(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        """``weight`` is vLLM's own tensor, unless the matrix is packed."""
        # The head is outside the graphs, so the dispatcher's time would be spent in every step.
        if x.ndim == 2 and not torch.compiler.is_compiling():
            return self.run(x, weight, bias)
        y: Tensor = torch.ops.wustite_vllm.linear(x, self._handle, weight, bias, self.outputs)
        return y

    def run(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        if weight is not None:
            # A model gives its head whatever bias it likes.
            if len(x) > self._classes.largest or not len(x) or (bias is not None) != self._has_bias:
                y = torch.nn.functional.linear(x, weight, bias)
                return wustite.gated_activation(*y.chunk(2, dim=1)) if self._gated else y
            self.usage.addresses["weight"] = weight.data_ptr()
        self.usage.calls += 1
        matrix = self._packed if weight is None else weight
        assert matrix is not None
        x, y = aligned(x), x.new_empty(len(x), self.outputs)
        for plan, rows in self._classes.pieces(len(x)):
            plan.run(rows(x), matrix, bias=bias, out=rows(y))
        return y


def aligned(x: Tensor) -> Tensor:
    """Returns a matrix as it is if its rows are packed and aligned for a kernel, and otherwise a copy."""
    row_bytes, width_bytes = x.stride(0) * x.element_size(), x.shape[1] * x.element_size()
    starts_well = width_bytes % _ALIGNMENT or not (x.data_ptr() | row_bytes) % _ALIGNMENT
    fits = x.stride(1) == 1 and row_bytes >= width_bytes and starts_well
    return x if fits else x.clone(memory_format=torch.contiguous_format)


def _linear(x: Tensor, handle: Tensor, weight: Tensor | None, bias: Tensor | None, outputs: int) -> Tensor:
    product = _products[handle.data_ptr()]
    if x.ndim == 2:
        return product.run(x, weight, bias)
    return product.run(x.reshape(-1, x.shape[-1]), weight, bias).view(*x.shape[:-1], outputs)


_library = torch.library.Library("wustite_vllm", "FRAGMENT")
_library.define("linear(Tensor x, Tensor handle, Tensor? weight, Tensor? bias, int outputs) -> Tensor")
_library.impl("linear", _linear, "CompositeExplicitAutograd")
torch.library.register_fake(
    "wustite_vllm::linear", lambda x, handle, weight, bias, outputs: x.new_empty(*x.shape[:-1], outputs), lib=_library
)
