"""Undoing a step, so that another way of running it can be checked from the same state."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from hitfast.training.overlap import storages, written_by

# A GPU's sums are not repeatable, and a step magnifies that. Reading memory too early or too late costs far more.
_TOLERANCE = 0.5
# Smaller tensors are judged together. A bias that a norm cancels learns from nothing but rounding errors.
_JUDGED_ALONE = 4096


class Journal(TorchDispatchMode):
    """Finds the older memory that the ops inside change. Its copies of that stay on the host.

    Attributes:
        before: what that memory held at first.
    """

    def __init__(self) -> None:
        super().__init__()
        self._memory: list[Tensor] = []
        self._known: set[int] = set()
        self.before: list[Tensor] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for x in written_by(func, args, kwargs):
            if x.numel() and (storage := x.untyped_storage()).data_ptr() not in self._known:
                self._known.add(storage.data_ptr())
                self._memory.append(x.new_empty(0).set_(storage))
                self.before.append(self._memory[-1].to("cpu", copy=True))
        given = storages((args, kwargs))
        result = func(*args, **kwargs)
        self._known |= storages(result).keys() - given.keys()
        return result

    def read(self) -> list[Tensor]:
        return [x.to("cpu", copy=True) for x in self._memory]

    def write(self, values: Sequence[Tensor]) -> None:
        for x, value in zip(self._memory, values, strict=True):
            x.copy_(value)

    def holds(self, expected: Sequence[Tensor]) -> bool:
        """Whether the memory has come as close to `expected` as two runs of one step do, for its change."""
        alone, small = [], torch.zeros(2, dtype=torch.float64)
        for x, *values in zip(self._memory, self.before, expected, strict=True):
            found, start, goal = (value.to(x.device, torch.float64).nan_to_num(0, 0, 0) for value in (x, *values))
            gaps = torch.stack([found.dist(goal, 1), start.dist(goal, 1)]).cpu()
            if x.numel() < _JUDGED_ALONE:
                small += gaps
            else:
                alone.append(gaps)
        return all(error <= _TOLERANCE * change for error, change in (*alone, small))
