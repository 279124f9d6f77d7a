"""Each step's requests and slots, for the delta layers."""

import functools
import weakref
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor
from vllm.model_executor.models.utils import extract_layer_index
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder
from vllm.v1.attention.backends.gdn_attn import GDNAttentionBackend

import wustite
from wustite_vllm.layers.model import Model, refusals

Layout = Literal["plain", "journaled"]

# Each request that may be a prompt takes 1.6 MB of workspace, so more than these go in turns.
_REQUESTS_IN_A_TURN = 128
# vLLM gives padding the null block, and never a request.
_NULL_BLOCK, _NO_SLOT = 0, -1


@dataclass(slots=True)
class Step:
    """The metadata of the layers that share a block table. The first of them fills in the slots."""

    builder: "DeltaStepBuilder"
    common: Any
    sure_tokens: int
    """The leading rows that belong to a request, in this step and in any replay of a graph of it."""
    slots: tuple[Tensor, Tensor] = field(init=False)
    """Each request's source and destination."""

    def plans(self, layer: Any) -> Iterable[wustite.DeltaRule]:
        """Those that a layer must run, each when it has been updated."""
        common, builder, pool = self.common, self.builder, len(layer.kv_cache[0])
        is_decode, offsets = common.max_query_len <= 1, common.query_start_loc[: common.num_reqs + 1]
        if layer is builder.first_layer:
            self.slots = builder.slots_of(offsets, common)
            if is_decode:
                builder.decode.update(offsets, *self.slots, pool)
        return [builder.decode] if is_decode else builder.prompts.turns(offsets, *self.slots, pool)


class Prompts:
    """The plan for steps that have a prompt. Its workspace is large, so all the layers share one."""

    _planned: ClassVar["weakref.WeakValueDictionary[Hashable, Prompts]"] = weakref.WeakValueDictionary()

    def __init__(
        self, shape: tuple[Any, ...], device: torch.device, epsilon: float, layout: Layout, requests: int, tokens: int
    ) -> None:
        self._new = functools.partial(wustite.DeltaRule, *shape, device=device, epsilon=epsilon, layout=layout)
        self._requests = min(requests, _REQUESTS_IN_A_TURN)
        with refusals():
            self.plan_decode(requests)
            self._plan = self._new(max_requests=self._requests, max_tokens=tokens)
        self.state_shape = self._plan.state_shape

    @classmethod
    def shared_by(cls, model: Model, layer: Any, layout: Layout) -> "Prompts":
        heads = (layer.num_k_heads // layer.tp_size, layer.num_v_heads // layer.tp_size)
        shape = (model.dtype, *heads, layer.head_k_dim)
        key = (shape, layer.A_log.device, layer.norm.eps, layout, _most_requests(model.vllm_config), model.max_tokens)
        return cls._planned.get(key) or cls._planned.setdefault(key, cls(*key))

    def plan_decode(self, requests: int) -> wustite.DeltaRule:
        """Such a plan has only a few lists for a workspace."""
        return self._new(max_requests=requests, max_tokens=requests, longest_request=1)

    def turns(self, offsets: Tensor, sources: Tensor, destinations: Tensor, pool: int) -> Iterator[wustite.DeltaRule]:
        """Updates the plan for each turn. Neighbouring layers have different block tables, so every layer must."""
        for start in range(0, len(destinations), self._requests):
            stop = start + self._requests
            self._plan.update(offsets[start : stop + 1], sources[start:stop], destinations[start:stop], pool)
            yield self._plan


def _most_requests(vllm_config: Any) -> int:
    """A graph's padding may go beyond the scheduler's limit."""
    padded = vllm_config.compilation_config.max_cudagraph_capture_size or 0
    return int(max(vllm_config.scheduler_config.max_num_seqs, padded))


class DeltaStepBuilder(AttentionMetadataBuilder[Step]):
    """Only names vLLM's tensors. The layers read them on the device, so a graph's replay costs the host nothing."""

    _cudagraph_support = AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = vllm_config.compilation_config.static_forward_context
        self.first_layer = layers[min(layer_names, key=extract_layer_index)]
        self.prompts: Prompts = self.first_layer.prompts
        self.decode = self.prompts.plan_decode(_most_requests(vllm_config))
        self._no_slot = torch.tensor(_NO_SLOT, dtype=torch.int32, device=device)
        cache = vllm_config.cache_config
        # 0.35 has no modes, and aligns whenever the prefix cache is on.
        self._aligned = getattr(cache, "mamba_cache_mode", "align" if cache.enable_prefix_caching else "") == "align"

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Step:
        common = common_attn_metadata
        return Step(self, common, int(common.query_start_loc_cpu[common.num_reqs]) if common.max_query_len > 1 else 1)

    def slots_of(self, offsets: Tensor, common: Any) -> tuple[Tensor, Tensor]:
        tokens, lengths = offsets.diff(), common.seq_lens[: common.num_reqs]
        blocks = self._blocks(common.block_table_tensor[: common.num_reqs], lengths) * tokens.sign()
        destinations = torch.threshold(blocks, _NULL_BLOCK, _NO_SLOT)
        # A new request's block still holds its last owner's state.
        return torch.where(lengths > tokens, destinations, self._no_slot), destinations

    def _blocks(self, table: Tensor, lengths: Tensor) -> Tensor:
        """With a prefix cache, vLLM has already copied each state to the block of its request's last token."""
        if not self._aligned:
            return table[:, 0]
        columns = (lengths - 1).clamp_(min=0) // self.kv_cache_spec.block_size
        return table.gather(1, columns.long()[:, None])[:, 0]


class DeltaBackend(GDNAttentionBackend):
    @staticmethod
    def get_builder_cls() -> type[DeltaStepBuilder]:
        return DeltaStepBuilder
