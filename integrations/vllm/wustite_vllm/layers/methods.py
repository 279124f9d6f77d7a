"""What all of our stand-ins for vLLM's quantisation methods have in common."""

from typing import Any, NoReturn

from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase

from wustite_vllm.layers.model import kind


class Adopted:
    """Goes before one of vLLM's method classes, for a layer whose weights are already loaded and final."""

    supports_pre_processed_weights = False
    _processed = False

    def create_weights(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("vLLM's own method has made this layer's weights")

    def process_weights_after_loading(self, layer: Any) -> None:
        """The loader calls this once. Any later call is for new weights."""
        if self._processed:
            raise RuntimeError("Wustite's layers cannot reload their weights: set WUSTITE_VLLM=attention")
        self._processed = True


class Absorbed(Adopted, QuantizeMethodBase):
    """For a linear layer that now runs as a part of another."""

    def apply(self, layer: Any, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(f"Wustite has fused {layer.prefix} into its experts, so it cannot run alone")


def is_ours_or_plain(layer: Any) -> bool:
    """Whether vLLM has no reason to quantise a linear layer's input."""
    return isinstance(layer.quant_method, Adopted) or kind(layer.quant_method) == "UnquantizedLinearMethod"


def replace(layer: Any, method: Adopted) -> None:
    # Some of vLLM's methods are modules, and PyTorch lets only a module take the place of one.
    del layer.quant_method
    layer.quant_method = method
