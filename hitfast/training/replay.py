"""Replaying a module's repeated small calls as CUDA graphs, where launching its kernels takes longer than they run."""

import threading
from collections import Counter
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hitfast.ops.dispatch import runs_eagerly
from hitfast.ops.paths import settings
from hitfast.training.graphs import capture
from hitfast.training.overlap import overlapped

_EAGER_CALLS = 2
_LANES = 8
_MOST_GRAPHS = 4
_MOST_COUNTED = 1024


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: Tensor


class Replays:
    """The graphs of one module. A graph reads the live weights, so it follows changes that are made in place."""

    def __init__(self) -> None:
        self._calls: Counter[Hashable] = Counter()
        self._recordings: dict[tuple[Hashable, ...], _Recording] = {}
        self._weights: list[int] = []
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type["Replays"], tuple[()]]:
        """A copy of the module has weights elsewhere, and starts with no graphs."""
        return Replays, ()

    def __call__(self, module: nn.Module, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """`function(*inputs)`, which runs `module`'s layers. From its third call on like inputs, by a graph."""
        weights: list[Tensor] = []
        if not (_may_skip_python(inputs[0]) and _unhooked(module, weights) and _on_one_gpu(weights, inputs)):
            return function(*inputs)
        device = inputs[0].device
        with self._lock, torch.cuda.device(device):
            if torch.cuda.is_current_stream_capturing():  # the caller's own graph
                with overlapped(_lanes(device)):
                    return function(*inputs)
            addresses = list(map(Tensor.data_ptr, weights))
            if addresses != self._weights or len(self._calls) > _MOST_COUNTED:
                self._weights, self._calls, self._recordings = addresses, Counter(), {}
            stream = torch.cuda.current_stream()
            key = stream, torch.is_inference_mode_enabled(), *((x.shape, x.stride(), x.dtype) for x in inputs)
            self._calls[key] += 1
            if key not in self._recordings:
                if self._calls[key] <= _EAGER_CALLS or len(self._recordings) == _MOST_GRAPHS:
                    return function(*inputs)
                # Graphs of one stream never run at once, so they can share their memory.
                pool = next((other.graph.pool() for on, other in self._recordings.items() if on[0] == stream), None)
                self._recordings[key] = _record(function, [x.clone() for x in inputs], pool)
            graph, static_inputs, output = self._recordings[key]
            for static, x in zip(static_inputs, inputs, strict=True):
                static.copy_(x)
            graph.replay()
            return output.clone()


def _may_skip_python(x: Tensor) -> bool:
    """False if anything wants to see or alter the call's Python, which a replay skips."""
    watched = torch._C._len_torch_dispatch_stack() or settings.recordings or torch.is_autocast_enabled("cuda")
    return not (torch.is_grad_enabled() or watched) and runs_eagerly(x)


def _unhooked(module: Any, weights: list[Tensor]) -> bool:
    """Also collects the weights: `modules()` and `parameters()` together take as long as a small translation."""
    weights += [weight for weight in module._parameters.values() if weight is not None]
    hooked = module._forward_hooks or module._forward_pre_hooks
    return not hooked and all(_unhooked(child, weights) for child in module._modules.values())


def _on_one_gpu(weights: list[Tensor], inputs: tuple[Tensor, ...]) -> bool:
    return bool(weights) and all(type(x) is Tensor and x.is_cuda and x.device == weights[0].device for x in inputs)


@cache
def _lanes(device: torch.device) -> list[torch.cuda.Stream]:
    return [torch.cuda.Stream(device) for _ in range(_LANES)]


def _record(function: Callable[..., Tensor], inputs: list[Tensor], pool: Any) -> _Recording:
    def work() -> Tensor:
        with overlapped(_lanes(inputs[0].device)):
            return function(*inputs)

    graph, output = capture(work, pool)
    return _Recording(graph, inputs, output)
