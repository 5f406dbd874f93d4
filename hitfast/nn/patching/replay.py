"""Replaying a program as CUDA graphs, for calls so small that the GPU would wait for Python."""

import threading
import time
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from hitfast.nn.capturing import capture, on_default_stream, on_first_lane
from hitfast.ops import FallbackWarning
from hitfast.ops.library import reference_gradients
from hitfast.ops.paths import settings

WARM_CALLS = 8  # of one shape before it is captured, by when training has shown how much memory it needs
_MOST_SHAPES = 64
_MOST_CAPTURES = 16
Program = Callable[..., Tensor]


@contextmanager
def without_autocast_cache() -> Iterator[None]:
    """A weight cast under no_grad or in a capture must not be reused by later calls in the caller's autocast block."""
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(before)


def _gpu_waits(work: Callable[[], Any], device: torch.device) -> bool:
    """Whether the GPU is done about as soon as the last kernel is launched."""
    torch.cuda.synchronize(device)
    start = time.perf_counter()
    work()
    launched = time.perf_counter()
    torch.cuda.synchronize(device)
    return time.perf_counter() - launched < (launched - start) / 4


def _has_room(device: torch.device) -> bool:
    """A graph keeps its memory to itself, so none is made for a job that is short of it."""
    free, total = torch.cuda.mem_get_info(device)
    return torch.cuda.max_memory_reserved(device) < total / 2 and free > total / 4


def _may_replay(x: Tensor) -> bool:
    """Not while anyone expects to see the single ops or the saved tensors, nor beside other streams or threads."""
    return not (
        settings.recordings
        or settings.reference_only
        or torch.is_anomaly_enabled()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._len_torch_function_stack()
        or torch._C._autograd._top_saved_tensors_default_hooks(True)
        or torch._C._current_graph_task_id() != -1
        or threading.current_thread() is not threading.main_thread()
        or (x.is_cuda and (x.get_device() != torch.cuda.current_device() or not on_default_stream()))
    )


def _addresses(tensors: Sequence[Tensor], copied: Sequence[int]) -> list[int]:
    return [x.data_ptr() for index, x in enumerate(tensors) if index not in copied]


class _Lease:
    """Lives for as long as a forward pass may still need the activations in a recording."""


class _Recording:
    """The forward and backward graphs of one call in flight. Parameters are read in place, other tensors copied in."""

    def __init__(self, program: Program, tensors: Sequence[Tensor], copied: Sequence[int]) -> None:
        device, differentiable = tensors[0].device, torch.is_grad_enabled()
        self.lease: Callable[[], _Lease | None] = lambda: None
        self.copied, self.addresses = copied, _addresses(tensors, copied)
        self._inputs = [x.detach().clone() if index in copied else x.detach() for index, x in enumerate(tensors)]
        self._wanted = [index for index, x in enumerate(tensors) if differentiable and x.requires_grad]
        leaves = [self._inputs[index].requires_grad_() for index in self._wanted]

        def differentiate(y: Tensor, grad: Tensor) -> Sequence[Tensor | None]:
            with torch.autocast(device.type, enabled=False):
                return torch.autograd.grad(y, leaves, grad, allow_unused=True)

        with without_autocast_cache():
            with on_first_lane():
                if (y := program(*self._inputs)).requires_grad:
                    differentiate(y, torch.zeros_like(y))
            self._forward, y = capture(lambda: program(*self._inputs))
            self._y = y.detach()
            self.differentiable: set[int] = set()  # the inputs that get a gradient
            if y.requires_grad:
                self._grad = torch.zeros_like(y)
                self._backward, found = capture(lambda: differentiate(y, self._grad), self._forward)
                self._gradients: dict[torch.dtype, dict[int, Tensor]] = {}
                for index, gradient in zip(self._wanted, found, strict=True):
                    if gradient is not None:
                        self._gradients.setdefault(gradient.dtype, {})[index] = gradient
                        self.differentiable.add(index)

    def forward(self, tensors: Sequence[Tensor]) -> Tensor:
        with torch.no_grad():
            torch._foreach_copy_([self._inputs[i] for i in self.copied], [tensors[i] for i in self.copied])
        self._forward.replay()
        return self._y.clone()

    def backward(self, grad: Tensor) -> list[Tensor | None]:
        self._grad.copy_(grad)
        self._backward.replay()
        copies: dict[int, Tensor] = {}
        for gradients in self._gradients.values():
            copies.update(zip(gradients, torch._foreach_mul(list(gradients.values()), 1), strict=True))
        return [copies.get(index) for index in range(len(self._inputs))]


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, program: Program, recording: _Recording, *tensors: Tensor) -> Tensor:
        ctx.program, ctx.recording, ctx.lease = program, recording, _Lease()
        recording.lease = weakref.ref(ctx.lease)
        device = tensors[0].device.type
        ctx.autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device), False
        # The copied tensors are free to change, unless the backward pass has to start again from them.
        ctx.copied = {index: (tensors[index], tensors[index]._version) for index in recording.copied}
        ctx.save_for_backward(*(None if index in ctx.copied else x for index, x in enumerate(tensors)))
        return recording.forward(tensors)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tensors = list(ctx.saved_tensors)  # raises if a parameter has changed, or the graph was freed
        is_batched = torch._C._functorch.is_legacy_batchedtensor(grad) or torch._C._are_functorch_transforms_active()
        recording, copied = ctx.recording, ctx.copied
        # Sharded training frees the parameters after the forward pass, and gathers them again somewhere else.
        is_intact = recording and _addresses(tensors, copied) == recording.addresses
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.lease = ctx.recording = ctx.copied = None  # a host may keep its losses, and with them this context
        if is_intact and not is_batched and not torch.is_grad_enabled():
            ctx.lease = ctx.recording = None  # the backward graph overwrites the activations
            return None, None, *recording.backward(grad)
        for index, (x, version) in copied.items():
            if x._version != version:
                raise RuntimeError("an input of a patched module was modified in place before its backward pass")
            tensors[index] = x

        def again(*inputs: Tensor) -> Tensor:
            with torch.autocast(*ctx.autocast):
                return ctx.program(*inputs)

        return None, None, *reference_gradients(again, tensors, ctx.needs_input_grad[2:], grad)


@dataclass
class _Shape:
    addresses: list[int]
    calls: int = 0
    pays: bool | None = None
    recordings: list[_Recording] = field(default_factory=list)


class Replayer:
    """Runs a program. A shape that keeps coming back, and on which the GPU waits, is captured and replayed.

    The results are copies, and each call whose backward pass is still to come has a recording to itself. A second
    backward pass, or one with `create_graph`, runs the program again. So a caller cannot tell a replay from a run.
    """

    def __init__(self, program: Program, arguments: int) -> None:
        self._program, self._arguments = program, arguments
        self._shapes: dict[Hashable, _Shape] = {}
        self.captures = 0

    @staticmethod
    def serves(x: Tensor) -> bool:
        return x.is_cuda

    def __call__(self, *tensors: Tensor) -> Tensor:
        recording = self._recording(tensors) if _may_replay(tensors[0]) else None
        if recording is None:
            return self._program(*tensors)
        if recording.differentiable:
            # A parameter that the result does not depend on must not look used, for DDP's sake.
            inputs = (
                x if index in recording.differentiable or not x.requires_grad else x.detach()
                for index, x in enumerate(tensors)
            )
            return _Replay.apply(self._program, recording, *inputs)
        return recording.forward(tensors)

    def forget(self) -> None:
        """Free the graphs."""
        self._shapes.clear()

    def _recording(self, tensors: Sequence[Tensor]) -> _Recording | None:
        copied = [index for index, x in enumerate(tensors) if index < self._arguments or type(x) is not nn.Parameter]
        addresses = _addresses(tensors, copied)
        key = (
            *((tensors[index].shape, tensors[index].dtype) for index in copied),
            *([x.requires_grad for x in tensors] if torch.is_grad_enabled() else ()),
            *_modes(),
        )
        shape = self._shapes.get(key)
        if shape is None or shape.addresses != addresses:
            if shape is None and len(self._shapes) >= _MOST_SHAPES:
                self._shapes = {key: shape for key, shape in self._shapes.items() if shape.recordings}
            shape = self._shapes[key] = _Shape(addresses)
        for recording in shape.recordings:
            if recording.lease() is None:
                return recording
        shape.calls += 1
        if shape.calls <= WARM_CALLS or shape.pays is False or self.captures >= _MOST_CAPTURES:
            return None
        return self._record(shape, tensors, copied)

    def _record(self, shape: _Shape, tensors: Sequence[Tensor], copied: list[int]) -> _Recording | None:
        device = tensors[0].device
        if not _has_room(device) or any(x.device != device for x in tensors):
            shape.pays = False
        elif shape.pays is None:
            shape.pays = _gpu_waits(lambda: self._program(*tensors), device)
        if not shape.pays:
            return None
        differentiable = torch.is_grad_enabled()
        try:
            # One recording serves calls inside and outside inference mode.
            with torch.inference_mode(False), torch.set_grad_enabled(differentiable):
                shape.recordings.append(_Recording(self._program, tensors, copied))
        except RuntimeError as error:
            shape.pays = False
            warnings.warn(f"hitfast.patch goes on without a CUDA graph: {error}", FallbackWarning, stacklevel=2)
            return None
        self.captures += 1
        return shape.recordings[-1]


def _modes() -> tuple[Hashable, ...]:
    """The switches that decide which kernels a run launches."""
    cudnn = torch.backends.cudnn
    return (
        torch.is_grad_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        cudnn.enabled,
        cudnn.deterministic,
        cudnn.conv.fp32_precision,  # type: ignore[attr-defined]
        torch.backends.cuda.matmul.fp32_precision,
    )
