"""A plan for each class of batch, shared by all the layers of one shape."""

import bisect
import weakref
from collections.abc import Callable, Hashable, Iterator
from itertools import takewhile
from operator import itemgetter
from typing import Generic, TypeVar

from torch import Tensor

from wustite_vllm.layers.model import refusals

Plan = TypeVar("Plan")
# A workspace grows with its class, so a larger batch goes in pieces.
_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 192, 256, 512, 1024, 2048, 4096, 8192)


class Classes(Generic[Plan]):
    """They are all planned while the model loads, so vLLM's memory profile counts them and no capture allocates."""

    def __init__(self, most: int, plan: Callable[[int], Plan], worthwhile: Callable[[Plan], bool]) -> None:
        sizes = sorted({min(size, most) for size in _SIZES})
        with refusals():
            self._plans = list(takewhile(worthwhile, map(plan, sizes)))
        self._sizes = sizes[: len(self._plans)]
        self.largest = max(self._sizes, default=0)

    def pieces(self, rows: int) -> Iterator[tuple[Plan, Callable[[Tensor], Tensor]]]:
        """Covers the rows of a batch. Each plan comes with what takes its rows from a tensor."""
        for start in range(0, rows, self.largest):
            count = min(rows - start, self.largest)
            # A view costs the host as much as the launch does.
            own = (lambda whole: whole) if count == rows else itemgetter(slice(start, start + count))
            yield self._plans[bisect.bisect_left(self._sizes, count)], own


_planned: "weakref.WeakValueDictionary[Hashable, Classes[object]]" = weakref.WeakValueDictionary()


def shared(
    key: Hashable, most: int, plan: Callable[[int], Plan], worthwhile: Callable[[Plan], bool] = lambda _: True
) -> Classes[Plan]:
    """Plans up to ``most`` rows, or until one is not worthwhile. Layers with one key must never run side by side."""
    return _planned.get((key, most)) or _planned.setdefault((key, most), Classes(most, plan, worthwhile))  # type: ignore[arg-type,return-value]
