"""Replaying a module's repeated small calls as CUDA graphs, where launching its kernels takes longer than they run."""

import gc
import threading
from collections import Counter
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hitfast.ops.dispatch import unsupported_context
from hitfast.ops.paths import settings

_EAGER_CALLS = 2
_MOST_GRAPHS = 4  # each keeps the memory of its activations
_MOST_COUNTED = 1024


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: Tensor


class Replays:
    """The graphs of one module. A graph reads the live weights, so it follows changes that are made in place."""

    def __init__(self) -> None:
        self._calls: Counter[Hashable] = Counter()
        self._recordings: dict[Hashable, _Recording] = {}
        self._weights: list[int] = []
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type["Replays"], tuple[()]]:
        """A copy of the module has weights elsewhere, and starts with no graphs."""
        return Replays, ()

    def __call__(self, module: nn.Module, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """`function(*inputs)`, which runs `module`'s layers. From its third call on like inputs, by a graph."""
        if not _replayable(module, inputs):
            return function(*inputs)
        device = inputs[0].device
        with self._lock, torch.cuda.device(device):
            weights = [weight.data_ptr() for weight in module.parameters()]
            if weights != self._weights or len(self._calls) > _MOST_COUNTED:
                self._weights, self._calls, self._recordings = weights, Counter(), {}
            context = torch.cuda.current_stream(), torch.is_inference_mode_enabled()
            key = (*context, *((x.shape, x.stride(), x.dtype) for x in inputs))
            self._calls[key] += 1
            if key not in self._recordings:
                if self._calls[key] <= _EAGER_CALLS or len(self._recordings) == _MOST_GRAPHS:
                    return function(*inputs)
                self._recordings[key] = _record(function, [x.clone() for x in inputs])
            graph, static_inputs, output = self._recordings[key]
            for static, x in zip(static_inputs, inputs, strict=True):
                static.copy_(x)
            graph.replay()
            return output.clone()


def _replayable(module: nn.Module, inputs: tuple[Tensor, ...]) -> bool:
    """False if anything wants to see or alter the call's Python, which a replay skips."""
    if torch.is_grad_enabled() or not _on_one_gpu(module, inputs):
        return False
    return not (
        unsupported_context(inputs[0])
        or torch._C._len_torch_dispatch_stack()
        or torch.cuda.is_current_stream_capturing()
        or torch.is_autocast_enabled("cuda")
        or settings.reference_only
        or settings.recordings
        or any(layer._forward_hooks or layer._forward_pre_hooks for layer in module.modules())
    )


def _on_one_gpu(module: nn.Module, inputs: tuple[Tensor, ...]) -> bool:
    device = next(module.parameters(), torch.empty(0)).device
    return device.type == "cuda" and all(type(x) is Tensor and x.device == device for x in inputs)


def _record(function: Callable[..., Tensor], inputs: list[Tensor]) -> _Recording:
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        function(*inputs)  # libraries set up their workspaces for a new stream outside the capture
    gc.collect()  # freeing some dropped graph during the capture would break it
    with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
        output = function(*inputs)
    torch.cuda.current_stream().wait_stream(side)
    return _Recording(graph, inputs, output)
