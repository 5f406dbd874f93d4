"""Whether a step's networks go through `torch.compile`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Compiler:
    enabled: bool = False

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if not self.enabled:
            return function
        compiled = torch.compile(function, dynamic=False)
        return lambda *arguments: compiled(*arguments)  # a plain function, so that a network stays out of a new module
