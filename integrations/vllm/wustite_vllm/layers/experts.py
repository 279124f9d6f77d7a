"""Mixtures of experts. vLLM's runner goes on padding the input, and summing the result over the ranks."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

import wustite
from wustite_vllm import ledger, rejections
from wustite_vllm.layers import classes, methods, routing, stored
from wustite_vllm.layers.model import Model, attempt, kind, require, role
from wustite_vllm.layers.product import aligned
from wustite_vllm.layers.shared_expert import SharedExpert
from wustite_vllm.layers.stored import Stored

PART = "experts"
_ACTIVATIONS: dict[str, dict[str, Any]] = {
    "silu": {"activation": "silu"},
    "gelu_tanh": {"activation": "gelu_tanh"},
    "swigluoai": {"clamped_gate": (1.702, 7.0), "interleaved": True},
}
_ACTIVATION_SETTINGS = ("swiglu_limit", "swiglu_alpha", "swiglu_beta", "qat_activation_key")
_MATRICES, _BIASES = ("w13_weight", "w2_weight"), ("w13_bias", "w2_bias")

Matrix = Tensor | wustite.PackedWeights


class WustiteMoEMethod(methods.Adopted, FusedMoEMethodBase):
    """It is called inside vLLM's own opaque operator, so nothing here is traced."""

    def __init__(
        self,
        layer: Any,
        plans: classes.Classes[wustite.Experts],
        matrices: list[Matrix],
        routes: bool,
        correction_bias: Tensor | None,
        usage: ledger.Usage,
    ) -> None:
        super().__init__(layer.moe_config)
        self._plans, self._matrices, self._routes, self._usage = plans, matrices, routes, usage
        self._constants = {"expert_map": layer._expert_map, "correction_bias": correction_bias}
        if layer.moe_config.has_bias:
            self._constants |= {"gate_up_bias": layer.w13_bias.data, "down_bias": layer.w2_bias.data}

    @property
    def is_monolithic(self) -> bool:
        return self._routes

    @property
    def topk_indices_dtype(self) -> torch.dtype:
        return torch.int32

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """With none, vLLM warms up no kernels of its own for the layer."""

    def maybe_make_prepare_finalize(self, *_: Any, **__: Any) -> None:
        """Tokens stay on their rank."""

    def apply_monolithic(self, layer: Any, x: Tensor, router_logits: Tensor, input_ids: Any = None) -> Tensor:
        return self._run(x, logits=router_logits)

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any) -> Tensor:
        """The runner runs any shared expert itself, as we do not offer to overlap it."""
        return self._run(x, ids=topk_ids.contiguous(), weights=topk_weights.float().contiguous())

    def _run(self, x: Tensor, **choices: Tensor) -> Tensor:
        self._usage.calls += 1
        for name, matrix in zip(_MATRICES, self._matrices, strict=True):
            if isinstance(matrix, Tensor):
                self._usage.addresses[name] = matrix.data_ptr()
        x, y = aligned(x), x.new_empty(x.shape)
        gate_up, down = self._matrices
        for plan, rows in self._plans.pieces(len(x)):
            own = {name: rows(choice) for name, choice in choices.items()}
            plan.run(rows(x), gate_up, down, out=rows(y), **own, **self._constants)
        return y


def adopt(model: Model) -> None:
    for name, runner in model.modules():
        if isinstance(runner, MoERunner) and not isinstance(runner.routed_experts.quant_method, methods.Adopted):
            with attempt(PART, name):
                _take(model, name, runner)
            stored.return_freed_memory()


def _take(model: Model, name: str, runner: Any) -> None:
    layer, config = runner.routed_experts, runner.moe_config
    _check(model, runner)
    routed = stored.of_experts(layer, model.dtype)
    is_padded = (config.hidden_dim, config.intermediate_size_per_partition) != (
        config.hidden_dim_unpadded,
        config.intermediate_size_per_partition_unpadded,
    )
    require(not is_padded or kind(layer.quant_method) == "GptOssMxfp4MoEMethod", "vLLM has padded its weights")

    rule, shared = routing.rule_of(model, runner.router), None
    if runner.shared_experts is not None:
        with attempt(PART, f"{name}.shared_expert"):
            require(rule, "vLLM's own router chooses the others")
            shared = SharedExpert.of(model, name, runner, routed)
    if rule and shared:
        rule = replace(rule, scale=rule.scale * runner.routed_scaling_factor)
    plans = _plan(model, name, layer, routed, rule or routing.Rule(config.num_experts, layer.top_k), shared)
    joined = zip(routed, (shared.gate_up, shared.down), strict=True) if shared else zip(routed)
    matrices = [_join(model, parts, layer.local_num_experts + bool(shared)) for parts in joined]

    bias = routing.correction_bias_of(runner.router) if rule else None
    methods.replace(layer, WustiteMoEMethod(layer, plans, matrices, bool(rule), bias, ledger.take(PART, name)))
    if routed[0].weight_format:
        # The router's bias is a parameter of this layer too.
        stored.release(layer, keep=(*_BIASES, "e_score_correction_bias"))
    elif shared:
        for attribute, matrix in zip(_MATRICES, matrices, strict=True):
            getattr(layer, attribute).data = matrix[:-1]  # type: ignore[index]
    if shared:
        shared.absorb(runner, name)
    rejections.watch()


def _check(model: Model, runner: Any) -> None:
    layer, config = runner.routed_experts, runner.moe_config
    parallel = config.moe_parallel_config
    require(kind(runner) == "MoERunner", f"it is a {kind(runner)}")
    require(kind(layer) in ("RoutedExperts", "GptOssRoutedExperts"), f"its experts are {kind(layer)}")
    stays = parallel.dp_size == parallel.pcp_size == 1 and not parallel.is_sequence_parallel
    require(stays, "its tokens are sent between ranks")
    moves = parallel.enable_eplb or model.vllm_config.parallel_config.enable_elastic_ep
    require(not moves, "its experts may move between ranks")
    require(not layer.expert_map_manager.num_fused_shared_experts, "vLLM has fused its shared experts")
    require(not layer.apply_router_weight_on_input, "the router's weights apply to its input")
    require(config.activation.value in _ACTIVATIONS, f"its activation is {config.activation.value}")
    for setting in _ACTIVATION_SETTINGS:
        require(getattr(config, setting, None) is None, f"its activation has a {setting}")
    biases = [getattr(layer, name, None) for name in _BIASES] if config.has_bias else []
    require(all(bias is not None and bias.dtype == model.dtype for bias in biases), "its biases have another type")


def _plan(
    model: Model, name: str, layer: Any, routed: tuple[Stored, Stored], rule: routing.Rule, shared: SharedExpert | None
) -> classes.Classes[wustite.Experts]:
    gate_up, down = routed
    dtype, shape = model.dtype, (gate_up.inputs, down.inputs)
    options: dict[str, Any] = _ACTIVATIONS[layer.moe_config.activation.value] | {
        "device": gate_up.codes.device,
        "weight_format": gate_up.weight_format,
        "bias": layer.moe_config.has_bias,
        "local_experts": layer.local_num_experts,
        "shared_experts": int(shared is not None),
        "shared_gate": shared is not None and shared.gate is not None,
        "constant_weights": True,
    }
    return classes.shared(
        (role(name), dtype, shape, rule, *options.items()),
        model.max_tokens,
        lambda tokens: wustite.Experts(dtype, tokens, *shape, rule.routing(), **options),
    )


def _join(model: Model, parts: tuple[Stored, ...], experts: int) -> Matrix:
    first = parts[0]
    if first.weight_format:
        return stored.pack(model.dtype, *parts)
    rows = torch.cat([part.codes for part in parts]) if len(parts) > 1 else first.codes
    return rows.view(experts, -1, first.inputs)
