"""Which parts of a step go through `torch.compile`."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Compiler:
    compiles_glue: bool = False
    compiles_networks: bool = False

    @classmethod
    def choose(cls, compile: bool | None, device: torch.device) -> "Compiler":
        """By default only the glue, and only on a GPU: the networks take minutes to compile."""
        if compile is None:
            return cls(compiles_glue=device.type == "cuda" and _can_compile(device))
        return cls(compile, compile)

    def glue(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """For a chain of small elementwise ops and reductions, which fuses into a few kernels."""
        return _compiled(function) if self.compiles_glue else function

    def network(self, network: torch.nn.Module) -> Callable[..., Any]:
        return _compiled(network) if self.compiles_networks else network


@cache
def _can_compile(device: torch.device) -> bool:
    """The compiler needs Triton, a C compiler and Python's headers at run time, which a slim container may lack."""
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(2, device=device))
    except Exception as error:  # each missing piece has an error of its own
        _log.warning("Training without torch.compile, which does not work here: %s", str(error).partition("\n")[0])
        return False
    return True


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    compiled = torch.compile(function, dynamic=False)
    return lambda *arguments: compiled(*arguments)  # a plain function, so that a network is not wrapped in a new module
