"""vLLM's delta layer, with all that lies between its projections done by one operator of ours."""

from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.utils.torch_utils import _encode_layer_name

from wustite_vllm import ledger
from wustite_vllm.layers.delta_steps import DeltaBackend, Prompts


class WustiteGatedDeltaNet(QwenGatedDeltaNetAttention):
    """A loaded layer becomes one of these. Its weights stay as vLLM made them, and vLLM makes its pools."""

    prompts: Prompts
    usage: ledger.Usage
    clears_padding: bool

    def get_state_shape(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        history, _ = super().get_state_shape()
        return history, self.prompts.state_shape

    def get_attn_backend(self) -> type[DeltaBackend]:
        return DeltaBackend

    def get_cache_checkpoint_alignment(self) -> None:
        """We save no state inside a request's tokens, so the scheduler ends a step where it wants one."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.forward_cuda(hidden_states)

    def forward_cuda(self, hidden_states: Tensor, qkvz_input: Any = None) -> Tensor:
        ba, _ = self.in_proj_ba(hidden_states)
        qkvz, _ = self.in_proj_qkvz(hidden_states if qkvz_input is None else qkvz_input)
        if self.gqa_interleaved_layout:
            *parts, b, a = self.fix_query_key_value_ordering(qkvz, ba)
            qkvz = torch.cat([part.flatten(1) for part in parts], dim=1)
        else:
            b, a = self.split_ba(ba)
        out = hidden_states.new_empty(hidden_states.shape[0], self.value_dim // self.tp_size)
        # vLLM knows to keep this operator out of its piecewise graphs. It calls `_forward_core`.
        torch.ops.vllm.qwen_gdn_attention_core(qkvz, b, a, out, layer_name=_encode_layer_name(self.prefix))
        projected: Tensor = self.out_proj(out)[0]
        return projected

    def _forward_core(self, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> None:
        """Unlike vLLM's, it is given the gate's columns after the values, and applies the gated norm."""
        step, out = (get_forward_context().attn_metadata or {}).get(self.prefix), core_attn_out
        if step is None:
            out.zero_()
            return
        if self.clears_padding and step.sure_tokens < len(out):
            out[step.sure_tokens :].zero_()
        history, states = self.kv_cache
        self.usage.calls += 1
        self.usage.addresses.update(history=history.data_ptr(), states=states.data_ptr())
        qkv, z = mixed_qkv.split([history.shape[-1], out.shape[-1]], dim=1)
        weights = (self.conv1d.weight.data.flatten(1), self.A_log.data, self.dt_bias.data, self.norm.weight.data)
        for plan in step.plans(self):
            plan.run(qkv, z, a, b, *weights, states, history, out=out)
