"""The operators of ``wustite``, with the same names and arguments, in a form that ``torch.compile`` can trace.

Each call goes through a ``torch.library`` operator, which costs host time that a compiled or captured model does not
notice. Make plans and call their ``update`` methods outside the compiled function.
"""

import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import wustite
from wustite._arrays import filled

__all__ = [
    "Append",
    "Argmax",
    "Attention",
    "DeltaRule",
    "DraftVerifier",
    "Experts",
    "Gemm",
    "PackedWeights",
    "Rope",
    "Router",
    "Sampler",
    "embedding",
    "gated_activation",
    "merge_states",
    "rms_norm",
    "scale",
]

_library = torch.library.Library("wustite", "DEF")
_ops = torch.ops.wustite
# An operator's arguments can only be tensors and numbers, so a plan goes by its number.
_plans: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


def _define(name: str, function: Callable[..., object], positional: str, keywords: str) -> None:
    """Declares an operator that writes to the arguments marked with ``!``, and returns nothing."""
    count = positional.count(",") + 1
    names = [argument.split()[-1] for argument in keywords.split(",") if argument]
    plans = [index for index, argument in enumerate(positional.split(",")) if argument.split()[0] == "int"]

    def run(*arguments: Any) -> None:
        leading = [_plans[value] if index in plans else value for index, value in enumerate(arguments[:count])]
        function(*leading, **dict(zip(names, arguments[count:], strict=True)))

    _library.define(
        f"{name}({', '.join(filter(None, [positional, keywords]))}) -> ()", tags=torch.Tag.needs_exact_strides
    )
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"wustite::{name}", lambda *_: None, lib=_library)


_ROTATION = "Tensor? table, Tensor? q_weight, Tensor? k_weight, float epsilon, float norm_weight_offset"
_SCALES = "Tensor? key_scales, Tensor? value_scales"
_define(
    "rms_norm",
    wustite.rms_norm,
    "Tensor x, Tensor weight",
    "float epsilon, float weight_offset, float scale, bool accumulate, Tensor(a!)? residual, Tensor(b!) out",
)
_define("gated_activation", wustite.gated_activation, "Tensor gate, Tensor up", "str activation, Tensor(a!) out")
_define("scale", wustite.scale, "Tensor x", "float factor, float? soft_cap, Tensor(a!) out")
_define("embedding", wustite.embedding, "Tensor ids, Tensor table", "Tensor(a!) out")
_define(
    "merge_states",
    wustite.merge_states,
    "Tensor first, Tensor first_lse, Tensor second, Tensor second_lse",
    "bool lse_base_2, Tensor(a!) out, Tensor(b!) out_lse",
)
_define(
    "attention",
    wustite.Attention.run,
    "int plan, Tensor queries, Tensor keys, Tensor values",
    f"Tensor? sinks, Tensor(a!)? lse, Tensor(b!) out, {_SCALES}, Tensor? gate",
)
_define(
    "delta_rule",
    wustite.DeltaRule.run,
    "int plan, Tensor qkv, Tensor z, Tensor a, Tensor b, Tensor conv, Tensor a_log, Tensor dt_bias, Tensor norm, "
    "Tensor(a!) states, Tensor(b!) history",
    "Tensor(c!) out",
)
_define(
    "delta_recurrence",
    wustite.DeltaRule.run_recurrence,
    "int plan, Tensor q, Tensor k, Tensor v, Tensor log_decay, Tensor beta, Tensor(a!) states",
    "Tensor(b!) out",
)
_define(
    "delta_convolution",
    wustite.DeltaRule.run_convolution,
    "int plan, Tensor qkv, Tensor conv, Tensor(a!) history",
    "Tensor(b!) out",
)
_define("rope", wustite.Rope.run, "int plan, Tensor positions, Tensor(a!) q, Tensor(b!) k", _ROTATION)
_define("append", wustite.Append.run, "int plan, Tensor k, Tensor v, Tensor(a!) keys, Tensor(b!) values", _SCALES)
_define(
    "append_with_rope",
    wustite.Append.run_with_rope,
    "int plan, int rope, Tensor positions, Tensor(a!) q, Tensor k, Tensor v, Tensor(b!) keys, Tensor(c!) values",
    f"{_ROTATION}, {_SCALES}",
)
_define("gemm", wustite.Gemm.run, "int plan, Tensor x, Tensor w", "Tensor? norm, Tensor? bias, Tensor(a!) out")
_define("packed_gemm", wustite.Gemm.run, "int plan, Tensor x, int w", "Tensor? norm, Tensor? bias, Tensor(a!) out")
_define(
    "route",
    wustite.Router.run,
    "int plan, Tensor logits",
    "Tensor? correction_bias, Tensor? expert_scales, Tensor(a!) ids, Tensor(b!) weights",
)
_EXPERTS = (
    "Tensor? logits, Tensor? correction_bias, Tensor? expert_scales, Tensor? ids, Tensor? weights, "
    "Tensor? live_tokens, Tensor? norm, Tensor? gate_up_bias, Tensor? down_bias, Tensor? expert_map, Tensor(a!) out"
)
_define("experts", wustite.Experts.run, "int plan, Tensor x, Tensor gate_up, Tensor down", _EXPERTS)
_define("packed_experts", wustite.Experts.run, "int plan, Tensor x, int gate_up, int down", _EXPERTS)
_define(
    "sample",
    wustite.Sampler.run,
    "int plan, Tensor logits, Tensor seeds, Tensor positions",
    "Tensor? temperature, Tensor? top_k, Tensor? top_p, Tensor? min_p, "
    "Tensor(a!)? logprobs, Tensor(b!)? faults, Tensor(c!) out, "
    "Tensor(d!)? history, Tensor? prompt_lengths, Tensor? lengths, Tensor? history_rows, "
    "Tensor? repetition, Tensor? presence, Tensor? frequency, bool append, "
    "Tensor? bias_offsets, Tensor? bias_tokens, Tensor? bias_values, Tensor? masks, Tensor? mask_rows, "
    "Tensor(e!)? top_tokens, Tensor(f!)? top_logprobs, Tensor? top_counts, Tensor(g!)? probabilities",
)
_define(
    "verify_drafts",
    wustite.DraftVerifier.run,
    "int plan, Tensor drafts, Tensor target, Tensor? seeds, Tensor? positions",
    "Tensor? draft_probabilities, Tensor(a!)? accepted, Tensor(b!)? faults, Tensor(c!) out",
)
_define("argmax", wustite.Argmax.run, "int plan, Tensor logits", "Tensor(a!) out")


def _or_like(out: Any, like: Any) -> Any:
    return like.new_empty(like.shape) if out is None else out


def _or_tokens(out: Any, logits: Any) -> Any:
    return logits.new_empty(logits.shape[:1], dtype=torch.int32) if out is None else out


def _per_row(argument: str, setting: Any, logits: Any, dtype: str = "float32") -> Any:
    if setting is None or isinstance(setting, Tensor):
        return setting
    return filled(argument, setting, logits, dtype, logits.shape[0])


def rms_norm(
    x: Tensor,
    weight: Tensor,
    *,
    epsilon: float = 1e-6,
    weight_offset: float = 0.0,
    scale: float = 1.0,
    accumulate: bool = False,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """See ``wustite.rms_norm``."""
    if accumulate and out is None:
        raise ValueError("`out` is missing, but the result is added to it")
    result: Tensor = _or_like(out, x)
    _ops.rms_norm(x, weight, epsilon, weight_offset, scale, accumulate, residual, result)
    return result


def gated_activation(gate: Tensor, up: Tensor, *, activation: str = "silu", out: Tensor | None = None) -> Tensor:
    """See ``wustite.gated_activation``."""
    result: Tensor = _or_like(out, gate)
    _ops.gated_activation(gate, up, activation, result)
    return result


def scale(x: Tensor, *, factor: float = 1.0, soft_cap: float | None = None, out: Tensor | None = None) -> Tensor:
    """See ``wustite.scale``."""
    result: Tensor = _or_like(out, x)
    _ops.scale(x, factor, soft_cap, result)
    return result


def embedding(ids: Tensor, table: Tensor, *, out: Tensor | None = None) -> Tensor:
    """See ``wustite.embedding``."""
    out = table.new_empty((ids.shape[0], table.shape[-1])) if out is None else out
    _ops.embedding(ids, table, out)
    return out


def merge_states(
    first: Tensor,
    first_lse: Tensor,
    second: Tensor,
    second_lse: Tensor,
    *,
    lse_base_2: bool = False,
    out: Tensor | None = None,
    out_lse: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """See ``wustite.merge_states``."""
    merged = _or_like(out, first), _or_like(out_lse, first_lse)
    _ops.merge_states(first, first_lse, second, second_lse, lse_base_2, *merged)
    return merged


class _Numbered:
    """Gives a plan its number. The native class has already taken the arguments."""

    def __init__(self, *_: Any, **__: Any) -> None:
        self._number = next(_numbers)
        _plans[self._number] = self


class Attention(_Numbered, wustite.Attention):
    """See ``wustite.Attention``."""

    def run(
        self,
        queries: Any,
        keys: Any,
        values: Any,
        *,
        sinks: Any = None,
        lse: Any = None,
        out: Any = None,
        key_scales: Any = None,
        value_scales: Any = None,
        gate: Any = None,
    ) -> Any:
        out = queries.new_empty((*queries.shape[:-1], values.shape[-1])) if out is None else out
        _ops.attention(self._number, queries, keys, values, sinks, lse, out, key_scales, value_scales, gate)
        return out


class DeltaRule(_Numbered, wustite.DeltaRule):
    """See ``wustite.DeltaRule``."""

    def run(
        self,
        qkv: Any,
        z: Any,
        a: Any,
        b: Any,
        conv: Any,
        a_log: Any,
        dt_bias: Any,
        norm: Any,
        states: Any,
        history: Any,
        *,
        out: Any = None,
    ) -> Any:
        out = _or_like(out, z)
        _ops.delta_rule(self._number, qkv, z, a, b, conv, a_log, dt_bias, norm, states, history, out)
        return out

    def run_recurrence(self, q: Any, k: Any, v: Any, log_decay: Any, beta: Any, states: Any, *, out: Any = None) -> Any:
        out = _or_like(out, v)
        _ops.delta_recurrence(self._number, q, k, v, log_decay, beta, states, out)
        return out

    def run_convolution(self, qkv: Any, conv: Any, history: Any, *, out: Any = None) -> Any:
        out = _or_like(out, qkv)
        _ops.delta_convolution(self._number, qkv, conv, history, out)
        return out


class Rope(_Numbered, wustite.Rope):
    """See ``wustite.Rope``."""

    def run(
        self,
        positions: Any,
        q: Any,
        k: Any,
        *,
        table: Any = None,
        q_weight: Any = None,
        k_weight: Any = None,
        epsilon: float = 1e-6,
        norm_weight_offset: float = 0.0,
    ) -> None:
        _ops.rope(self._number, positions, q, k, table, q_weight, k_weight, epsilon, norm_weight_offset)


class Append(_Numbered, wustite.Append):
    """See ``wustite.Append``."""

    def run(self, k: Any, v: Any, keys: Any, values: Any, *, key_scales: Any = None, value_scales: Any = None) -> None:
        _ops.append(self._number, k, v, keys, values, key_scales, value_scales)

    def run_with_rope(
        self,
        rope: wustite.Rope,
        positions: Any,
        q: Any,
        k: Any,
        v: Any,
        keys: Any,
        values: Any,
        *,
        table: Any = None,
        q_weight: Any = None,
        k_weight: Any = None,
        epsilon: float = 1e-6,
        norm_weight_offset: float = 0.0,
        key_scales: Any = None,
        value_scales: Any = None,
    ) -> None:
        if not isinstance(rope, Rope):
            raise TypeError("`rope` must be a wustite.torch.Rope")
        rotation = (table, q_weight, k_weight, epsilon, norm_weight_offset)
        _ops.append_with_rope(
            self._number, rope._number, positions, q, k, v, keys, values, *rotation, key_scales, value_scales
        )


class PackedWeights(_Numbered, wustite.PackedWeights):
    """See ``wustite.PackedWeights``. Load it outside the compiled function."""


class Gemm(_Numbered, wustite.Gemm):
    """See ``wustite.Gemm``."""

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()
        self._output = (self.out_features, getattr(torch, self.output_dtype), self.accumulate)

    def run(self, x: Any, w: Any, *, norm: Any = None, bias: Any = None, out: Any = None) -> Any:
        features, dtype, accumulates = self._output
        if out is None:
            if accumulates:
                raise ValueError("`out` is missing, but the plan accumulates into it")
            out = x.new_empty((x.shape[0], features), dtype=dtype)
        if isinstance(w, PackedWeights):
            _ops.packed_gemm(self._number, x, w._number, norm, bias, out)
        elif isinstance(w, Tensor):
            _ops.gemm(self._number, x, w, norm, bias, out)
        else:
            raise TypeError("`w` must be a tensor or a wustite.torch.PackedWeights")
        return out


class Router(_Numbered, wustite.Router):
    """See ``wustite.Router``."""

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()
        self._top_k = self.routing.top_k

    def run(
        self,
        logits: Any,
        *,
        correction_bias: Any = None,
        expert_scales: Any = None,
        ids: Any = None,
        weights: Any = None,
    ) -> tuple[Any, Any]:
        shape = (logits.shape[0], self._top_k)
        ids = logits.new_empty(shape, dtype=torch.int32) if ids is None else ids
        weights = logits.new_empty(shape, dtype=torch.float32) if weights is None else weights
        _ops.route(self._number, logits, correction_bias, expert_scales, ids, weights)
        return ids, weights


class Experts(_Numbered, wustite.Experts):
    """See ``wustite.Experts``."""

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()
        self._accumulates = self.accumulate

    def run(
        self,
        x: Any,
        gate_up: Any,
        down: Any,
        *,
        logits: Any = None,
        correction_bias: Any = None,
        expert_scales: Any = None,
        ids: Any = None,
        weights: Any = None,
        live_tokens: Any = None,
        norm: Any = None,
        gate_up_bias: Any = None,
        down_bias: Any = None,
        expert_map: Any = None,
        out: Any = None,
    ) -> Any:
        if self._accumulates and out is None:
            raise ValueError("`out` is missing, but the plan accumulates into it")
        out = _or_like(out, x)
        choices = (logits, correction_bias, expert_scales, ids, weights, live_tokens)
        rest = (*choices, norm, gate_up_bias, down_bias, expert_map, out)
        if isinstance(gate_up, PackedWeights) and isinstance(down, PackedWeights):
            _ops.packed_experts(self._number, x, gate_up._number, down._number, *rest)
        elif isinstance(gate_up, Tensor) and isinstance(down, Tensor):
            _ops.experts(self._number, x, gate_up, down, *rest)
        else:
            raise TypeError("`gate_up` and `down` must both be tensors, or both wustite.torch.PackedWeights")
        return out


class Sampler(_Numbered, wustite.Sampler):
    """See ``wustite.Sampler``."""

    def run(
        self,
        logits: Any,
        seeds: Any,
        positions: Any,
        *,
        temperature: Any = None,
        top_k: Any = None,
        top_p: Any = None,
        min_p: Any = None,
        logprobs: Any = None,
        faults: Any = None,
        out: Any = None,
        history: Any = None,
        prompt_lengths: Any = None,
        lengths: Any = None,
        history_rows: Any = None,
        repetition: Any = None,
        presence: Any = None,
        frequency: Any = None,
        append: bool = False,
        bias_offsets: Any = None,
        bias_tokens: Any = None,
        bias_values: Any = None,
        masks: Any = None,
        mask_rows: Any = None,
        top_tokens: Any = None,
        top_logprobs: Any = None,
        top_counts: Any = None,
        probabilities: Any = None,
    ) -> Any:
        out = _or_tokens(out, logits)
        temperature, top_k = _per_row("temperature", temperature, logits), _per_row("top_k", top_k, logits, "int32")
        filters = (temperature, top_k, _per_row("top_p", top_p, logits), _per_row("min_p", min_p, logits))
        repetition, presence = _per_row("repetition", repetition, logits), _per_row("presence", presence, logits)
        frequency = _per_row("frequency", frequency, logits)
        penalties = (history, prompt_lengths, lengths, history_rows, repetition, presence, frequency, append)
        rules = (bias_offsets, bias_tokens, bias_values, masks, mask_rows)
        rest = (*rules, top_tokens, top_logprobs, top_counts, probabilities)
        _ops.sample(self._number, logits, seeds, positions, *filters, logprobs, faults, out, *penalties, *rest)
        return out


class DraftVerifier(_Numbered, wustite.DraftVerifier):
    """See ``wustite.DraftVerifier``."""

    def run(
        self,
        drafts: Any,
        target: Any,
        seeds: Any = None,
        positions: Any = None,
        *,
        draft_probabilities: Any = None,
        accepted: Any = None,
        faults: Any = None,
        out: Any = None,
    ) -> Any:
        out = drafts.new_empty((drafts.shape[0], drafts.shape[-1] + 1)) if out is None else out
        _ops.verify_drafts(self._number, drafts, target, seeds, positions, draft_probabilities, accepted, faults, out)
        return out


class Argmax(_Numbered, wustite.Argmax):
    """See ``wustite.Argmax``."""

    def run(self, logits: Any, *, out: Any = None) -> Any:
        out = _or_tokens(out, logits)
        _ops.argmax(self._number, logits, out)
        return out
