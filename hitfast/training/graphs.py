"""Running a training step as one CUDA graph."""

import gc
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch

from hitfast.training.overlap import overlapped

_EAGER_RUNS = 2  # cuDNN's search, compilation and the kernels' self-checks all have to happen before a capture
_LANES = 16


Result = TypeVar("Result")


def capture(work: Callable[[], Result], pool: Any = None) -> tuple[torch.cuda.CUDAGraph, Result]:
    """A graph of work that does no harm by running once more, and the result that its replays write."""
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        work()  # libraries set up their workspaces for a new stream outside the capture
    gc.collect()  # freeing some dropped graph during the capture would break it
    with torch.cuda.graph(graph, pool=pool, stream=side, capture_error_mode="thread_local"):
        result = work()
    torch.cuda.current_stream().wait_stream(side)
    return graph, result


class StepRunner:
    """Runs `step(kind)`. On a GPU, each kind of step runs eagerly at first, and from then on as a replayed graph.

    `step` must keep to one sequence of kernels for a kind, never wait for the device, draw only from `rng`, and
    leave its results in tensors that outlive it. The eager runs are real steps, so nothing has to be undone.
    With `overlap`, the graph runs independent ops side by side; compiled code rules that out.
    """

    def __init__(self, step: Callable[[Hashable], None], rng: torch.Generator, overlap: bool = False) -> None:
        self._step, self._rng, self._overlap = step, rng, overlap
        self._lanes: list[torch.cuda.Stream] = []
        self._runs: Counter[Hashable] = Counter()
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        self._stream = torch.cuda.Stream(rng.device) if rng.device.type == "cuda" else None

    def is_warm(self, kind: Hashable) -> bool:
        """Whether this kind of step is past its one-off costs."""
        return kind in self._graphs if self._stream else self._runs[kind] > 0

    def __call__(self, kind: Hashable) -> None:
        if self._stream is None:
            self._step(kind)
        else:
            # On one thread, forward and backward share cuBLAS's workspaces.
            with torch.cuda.device(self._rng.device), torch.autograd.set_multithreading_enabled(False):
                if kind not in self._graphs:
                    self._warm_up(kind, self._stream)
                if kind in self._graphs:
                    self._graphs[kind].replay()
        self._runs[kind] += 1

    def _warm_up(self, kind: Hashable, stream: torch.cuda.Stream) -> None:
        """Run the step eagerly, or else capture it, which runs nothing."""
        stream.wait_stream(torch.cuda.current_stream())
        searched = torch.backends.cudnn.benchmark
        torch.backends.cudnn.benchmark = not torch.are_deterministic_algorithms_enabled()
        try:
            if self._runs[kind] < _EAGER_RUNS:
                # cuDNN times its algorithms in the first run, which must have the GPU to itself.
                with torch.cuda.stream(stream), self._overlapped() if self._runs[kind] else nullcontext():
                    self._step(kind)
            else:
                self._graphs[kind] = self._capture(kind, stream)
        finally:
            torch.backends.cudnn.benchmark = searched
        torch.cuda.current_stream().wait_stream(stream)

    def _capture(self, kind: Hashable, stream: torch.cuda.Stream) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        if torch.__version__ < "2.14":  # later versions find the generator by themselves
            graph.register_generator_state(self._rng)
        gc.collect()  # freeing a dropped trainer's graph during the capture would break it
        # No step keeps what it allocates, so all kinds can share one pool of memory.
        pool = next((other.pool() for other in self._graphs.values()), None)
        with torch.cuda.graph(graph, pool=pool, stream=stream), self._overlapped():
            self._step(kind)
        return graph

    def _overlapped(self) -> AbstractContextManager[None]:
        self._lanes = self._lanes or [torch.cuda.Stream() for _ in range(_LANES)]
        return overlapped(self._lanes) if self._overlap else nullcontext()
