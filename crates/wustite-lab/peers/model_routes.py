"""An extension of vLLM's worker for experts and for our plug-in. `model_vllm.py` calls its methods by name."""

from itertools import count
from typing import Any
from unittest.mock import patch

import torch

# A step that is counted cannot replay a CUDA Graph, and takes over ten times as long.
STEPS_APART = 8


class Routes:
    model_runner: Any

    def plugin_layers(self) -> dict[str, int]:
        """For each part of the plug-in that has run, the number of its layers."""
        import wustite_vllm

        taken = {part: layers["taken"].values() for part, layers in wustite_vllm.report().items()}
        return {part: len(usages) for part, usages in taken.items() if any(usage["calls"] for usage in usages)}

    @torch.no_grad()
    def spread_routes(self) -> None:
        """vLLM's dummy weights are all tiny, so biases would send every token to the same experts.

        A large embedding keeps the tokens apart, and the routers get unit-normal logits from it.
        """
        for name, parameter in self.model_runner.get_model().named_parameters():
            if name.endswith((".embedding.weight", ".embed_tokens.weight")):
                parameter.normal_()
            elif name.endswith((".router.weight", ".mlp.gate.weight")):
                parameter.normal_(std=parameter.shape[1] ** -0.5)
            elif name.endswith(".router.bias"):
                parameter.zero_()
            elif name.endswith(".post_attention_layernorm.weight"):
                parameter.fill_(1)

    def watch_routes(self) -> None:
        """Counts each layer's distinct experts in some of the steps. Nothing may be timed meanwhile."""
        from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

        self.counts: dict[int, list[torch.Tensor]] = {}
        apply = MoERunner._apply_quant_method

        def count_and_apply(layer: Any, *, router_logits: torch.Tensor, **rest: Any) -> Any:
            shape = layer.moe_config
            chosen = router_logits[:, : shape.num_experts].topk(shape.experts_per_token).indices
            used = chosen.new_zeros(shape.num_experts).index_fill_(0, chosen.flatten(), 1)
            self.counts.setdefault(len(router_logits), []).append(used.sum())
            return apply(layer, router_logits=router_logits, **rest)

        runner, steps = self.model_runner, count()
        execute = runner.execute_model
        if hasattr(runner, "cudagraph_dispatcher"):
            graphs = runner.cudagraph_dispatcher, "keys_initialized"
        else:
            graphs = runner.cudagraph_manager, "_graphs_captured"

        def execute_and_count(*args: Any, **kwargs: Any) -> Any:
            if next(steps) % STEPS_APART:
                return execute(*args, **kwargs)
            with patch.object(MoERunner, "_apply_quant_method", count_and_apply), patch.object(*graphs, False):
                return execute(*args, **kwargs)

        runner.execute_model = execute_and_count

    def stop_watching_routes(self) -> None:
        del self.model_runner.execute_model

    def distinct_experts(self, tokens: int) -> float:
        """The mean over the steps that had so many tokens, or 0 if there was none."""
        counts = self.counts.pop(tokens, [])
        return float(torch.stack(counts).float().mean()) if counts else 0.0
