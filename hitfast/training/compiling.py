"""Which parts of a step go through `torch.compile`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Compiler:
    compiles_glue: bool = False
    compiles_networks: bool = False

    @classmethod
    def choose(cls, compile: bool | None, device: torch.device) -> "Compiler":
        """By default only the glue, and only on a GPU: the networks take minutes to compile."""
        if compile is None:
            return cls(compiles_glue=device.type == "cuda")
        return cls(compile, compile)

    def glue(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """For a chain of small elementwise ops and reductions, which fuses into a few kernels."""
        return _compiled(function) if self.compiles_glue else function

    def network(self, network: torch.nn.Module) -> Callable[..., Any]:
        return _compiled(network) if self.compiles_networks else network


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    compiled = torch.compile(function, dynamic=False)
    return lambda *arguments: compiled(*arguments)  # a plain function, so that a network is not wrapped in a new module
