"""Running a training step as one CUDA graph."""

import gc
import warnings
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import nullcontext

import torch

from hitfast.data.decoder import finish_decoding
from hitfast.nn.capturing import capture, cudnn_search, lanes, on_first_lane
from hitfast.ops import FallbackWarning
from hitfast.training.journal import Journal
from hitfast.training.overlap import overlapped

_EAGER_RUNS = 2  # the first has cuDNN's search, compilation and the kernels' self-checks


class StepRunner:
    """Runs `step(kind)`. On a GPU, each kind of step runs eagerly twice, and from then on as a replayed graph.

    `step` must keep to one sequence of kernels for a kind, never wait for the device, draw only from `rng`, and
    leave its results in tensors that outlive it. With `overlap`, the graph runs independent ops side by side, if it
    then repeats the second eager run; compiled code rules that out.
    """

    def __init__(self, step: Callable[[Hashable], None], rng: torch.Generator, overlap: bool = False) -> None:
        self._step, self._rng = step, rng
        self._checks = self._overlap = overlap  # one process may give up overlapping, but all check alike
        self._on_gpu = rng.device.type == "cuda"
        self._runs: Counter[Hashable] = Counter()
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}

    def is_warm(self, kind: Hashable) -> bool:
        """Whether this kind of step is past its one-off costs."""
        return kind in self._graphs if self._on_gpu else self._runs[kind] > 0

    def __call__(self, kind: Hashable) -> None:
        if not self._on_gpu:
            self._step(kind)
        elif kind in self._graphs:
            self._graphs[kind].replay()
        else:
            with torch.cuda.device(self._rng.device), cudnn_search(not torch.are_deterministic_algorithms_enabled()):
                self._run_without_graph(kind)
        self._runs[kind] += 1

    def _run_without_graph(self, kind: Hashable) -> None:
        finish_decoding()
        if self._runs[kind] >= _EAGER_RUNS:  # its graph was dropped, as below
            self._capture(kind).replay()
            return
        # Graphs keep their memory to themselves, so an eager run beside them would need twice a step's.
        torch.cuda.synchronize()
        self._graphs.clear()
        torch.cuda.empty_cache()
        is_last = self._runs[kind] == _EAGER_RUNS - 1
        if is_last and self._checks:
            self._run_and_check_graph(kind)
            return
        with on_first_lane():
            self._step(kind)
        if is_last:
            self._capture(kind)

    def _run_and_check_graph(self, kind: Hashable) -> None:
        """The eager run counts. Every process replays once, whatever it finds, so that their collectives pair up."""
        journal, first_draw = Journal(), self._rng.get_state()
        with on_first_lane(), journal:
            self._step(kind)
        results, next_draw = journal.read(), self._rng.get_state()
        try:
            self._capture(kind)
            journal.write(journal.before)
            self._rng.set_state(first_draw)
            self._graphs[kind].replay()
            is_right = journal.holds(results)
        finally:
            journal.write(results)
            self._rng.set_state(next_draw)
        if self._overlap and not is_right:
            del self._graphs[kind]
            self._stop_overlapping("they gave other results")
            self._capture(kind)

    def _capture(self, kind: Hashable) -> torch.cuda.CUDAGraph:
        def work() -> None:
            with overlapped(lanes()) if self._overlap else nullcontext():
                self._step(kind)

        try:
            # No step keeps what it allocates, so all kinds can share one pool of memory.
            self._graphs[kind], _ = capture(work, next(iter(self._graphs.values()), None), self._rng)
            return self._graphs[kind]
        except torch.OutOfMemoryError:
            if not self._overlap:
                raise
        self._stop_overlapping("they need more memory than there is")
        gc.collect()
        return self._capture(kind)

    def _stop_overlapping(self, reason: str) -> None:
        self._overlap = False
        warnings.warn(f"hitfast trains without overlapped streams: {reason}", FallbackWarning, stacklevel=2)
