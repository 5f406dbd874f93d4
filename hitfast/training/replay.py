"""Replaying a module's repeated small calls as CUDA graphs, where launching its kernels takes longer than they run."""

import warnings
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hitfast.data.decoder import finish_decoding
from hitfast.nn import capturing
from hitfast.ops import FallbackWarning
from hitfast.ops.dispatch import runs_eagerly
from hitfast.ops.paths import settings
from hitfast.ops.selfcheck import TOLERANCES, relative_error
from hitfast.training.overlap import overlapped

_EAGER_CALLS = 2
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
        self._recordings: dict[Hashable, _Recording | None] = {}
        self._weights: list[int] = []

    def __reduce__(self) -> tuple[type["Replays"], tuple[()]]:
        """A copy of the module has weights elsewhere, and starts with no graphs."""
        return Replays, ()

    def __call__(self, module: nn.Module, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """`function(*inputs)`, which runs `module`'s layers. From its third call on like inputs, by a graph."""
        weights: list[Tensor] = []
        if not (_may_skip_python(inputs[0]) and _unhooked(module, weights) and _on_one_gpu(weights, inputs)):
            return function(*inputs)
        with capturing.lock, torch.cuda.device(inputs[0].device):
            if torch.cuda.is_current_stream_capturing():  # the caller's own graph
                return _overlapping(function, *inputs)
            if capturing.on_default_stream() and (recording := self._recording(weights, function, inputs)):
                for static, x in zip(recording.inputs, inputs, strict=True):
                    static.copy_(x)
                recording.graph.replay()
                return recording.output.clone()
        return function(*inputs)

    def _recording(
        self, weights: list[Tensor], function: Callable[..., Tensor], inputs: tuple[Tensor, ...]
    ) -> _Recording | None:
        addresses = list(map(Tensor.data_ptr, weights))
        if addresses != self._weights or len(self._calls) > _MOST_COUNTED:
            self._weights, self._calls, self._recordings = addresses, Counter(), {}
        key = tuple((x.shape, x.stride(), x.dtype) for x in inputs)
        self._calls[key] += 1
        if self._calls[key] == _EAGER_CALLS + 1 and len(self._recordings) < _MOST_GRAPHS:
            beside = next((other.graph for other in self._recordings.values() if other), None)
            with suppress(torch.OutOfMemoryError):  # an eager call needs less
                self._recordings[key] = _record(function, inputs, beside)
        return self._recordings.get(key)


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


def _overlapping(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    with overlapped(capturing.lanes()):
        return function(*inputs)


def _record(
    function: Callable[..., Tensor], inputs: tuple[Tensor, ...], beside: torch.cuda.CUDAGraph | None
) -> _Recording | None:
    """None unless the graph gives what the function does on one stream."""
    finish_decoding()
    with torch.inference_mode(False), torch.no_grad():  # so that calls in either mode can write them
        static = [x.clone() for x in inputs]
    with capturing.on_first_lane():
        expected = function(*static)
    graph, output = capturing.capture(lambda: _overlapping(function, *static), beside)
    graph.replay()
    if relative_error(output.float().nan_to_num(), expected.float().nan_to_num()) <= TOLERANCES[torch.bfloat16]:
        return _Recording(graph, static, output)
    warnings.warn("hitfast goes on without a CUDA graph: it gave other results", FallbackWarning, stacklevel=2)
    return None
