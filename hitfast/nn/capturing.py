"""Capturing CUDA graphs, on streams that all of hitfast's graphs share."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

import torch

Result = TypeVar("Result")

_LANES = 16

lock = threading.RLock()
"""Held by the one thread that is using the lanes."""


@cache
def _streams(device: int) -> list[torch.cuda.Stream]:
    """Taken once, since torch deals out the same 32 in turn, and cuBLAS keeps a workspace for each that it meets."""
    return [torch.cuda.Stream(device) for _ in range(1 + _LANES)]


def lanes() -> list[torch.cuda.Stream]:
    """The current device's streams for work that is captured."""
    return _streams(torch.cuda.current_device())[1:]


def on_default_stream() -> bool:
    """Graphs share cuBLAS's workspaces, so those that a caller has not asked for replay on this stream alone."""
    return torch._C._cuda_getCurrentRawStream(torch.cuda.current_device()) == 0


@contextmanager
def on_first_lane() -> Iterator[None]:
    """Inside, ops run where `capture` has them, after the current stream's earlier work and before its later work."""
    # cuBLAS's workspaces and cuDNN's choices belong to a thread, so backward passes stay on this one.
    with lock, torch.autograd.set_multithreading_enabled(False):
        origin, lane = torch.cuda.current_stream(), lanes()[0]
        lane.wait_stream(origin)
        try:
            with torch.cuda.stream(lane):
                yield
        finally:
            origin.wait_stream(lane)


def capture(
    work: Callable[[], Result], beside: torch.cuda.CUDAGraph | None = None, rng: torch.Generator | None = None
) -> tuple[torch.cuda.CUDAGraph, Result]:
    """A graph of `work`, and the result that its replays write.

    This thread must have done the work `on_first_lane` before: a capture forbids what libraries do on first use.

    Args:
        beside: a graph whose memory this one may share.
        rng: a generator that the work draws from, other than the default one.
    """
    graph, differentiable = torch.cuda.CUDAGraph(), torch.is_grad_enabled()
    # In inference mode, torch 2.11 would leave the generators with a state that later captures cannot write.
    with lock, _undisturbed(), torch.inference_mode(False), torch.set_grad_enabled(differentiable):
        if rng is not None and torch.__version__ < "2.14":  # later versions find it by themselves
            graph.register_generator_state(rng)
        # No work runs on this stream: freeing a graph frees the cuBLAS workspace of the stream that it began on, even
        # if other graphs use it (pytorch/pytorch#193402).
        start = _streams(torch.cuda.current_device())[0]
        # Thread-local, since a DataLoader may pin memory meanwhile.
        capturing = torch.cuda.graph(graph, beside.pool() if beside else None, start, "thread_local")
        with torch.cuda.stream(start), capturing, on_first_lane():  # a failed capture does not restore the stream
            return graph, work()


@contextmanager
def cudnn_search(enabled: bool) -> Iterator[None]:
    """Whether cuDNN times its algorithms for a new shape. It keeps its earlier choices either way."""
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, enabled
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


@contextmanager
def _undisturbed() -> Iterator[None]:
    """A search by cuDNN would end the capture, and so would collecting some dropped graph."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        with cudnn_search(False):
            yield
    finally:
        if collecting:
            gc.enable()
