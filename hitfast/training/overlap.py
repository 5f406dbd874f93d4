"""Running independent ops side by side, with no change to the code that calls them.

Each op is put on one of several streams, and waits only for the ops whose memory it touches. That costs host time for
every op, so it is for graph capture: the graph keeps the dependencies, and its replays cost nothing more.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hitfast.training.schedule import SLACK, Schedule, Task

aten = torch.ops.aten

# cuBLAS keeps a workspace of up to 32 MiB for each stream that it meets, so it gets one in four, to itself.
_BLAS_SHARE = 4
# Each stream has its own free list. Ops on large tensors fill the GPU anyway, so they keep to one stream in eight.
_LARGE_SHARE, _LARGE_BYTES = 8, 2**24
_BLAS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.mv, aten.addmv, aten.dot, aten.vdot, aten.linear}
_READS_ONLY_A_SHAPE = {aten.empty_like, aten.zeros_like, aten.ones_like, aten.new_empty, aten.new_zeros, aten.new_ones}
_WORTH_A_WAIT = 2**20  # bytes; a smaller buffer may as well stay allocated
_LAUNCH_MICROSECONDS = 3.0
_BYTES_A_MICROSECOND = 1e6


@contextmanager
def overlapped(streams: Sequence[Any]) -> Iterator[None]:
    """Inside, ops run on `streams`, after all earlier work of the current stream and before all its later work.

    Every kernel must be launched by a registered operator, which rules out code from `torch.compile`.
    """
    origin = torch.cuda.current_stream()
    for stream in streams:
        stream.wait_stream(origin)
    mode = Overlap(streams)
    try:
        with mode:
            yield
    finally:
        for stream in streams:
            origin.wait_stream(stream)


@dataclass
class _Buffer:
    home: int | None = None  # the lane that allocated it, whose next allocation may reuse it once it is freed
    writer: Task | None = None
    readers: dict[int, Task] = field(default_factory=dict)  # the last of each lane, since it was written


class Overlap(TorchDispatchMode):
    def __init__(self, streams: Sequence[Any]) -> None:
        super().__init__()
        self._streams, self._schedule = streams, Schedule(len(streams))
        lanes, blas = range(len(streams)), len(streams) // _BLAS_SHARE
        large = blas + len(streams) // _LARGE_SHARE
        self._blas_lanes, self._large_lanes = lanes[:blas] or lanes, lanes[blas:large] or lanes
        self._other_lanes = lanes[large:]
        self._last_collective: Task | None = None
        self._buffers: dict[int, _Buffer] = {}
        # Memory that a task of another lane uses, kept from being freed until its home lane is behind that task.
        self._lent: dict[int | None, list[tuple[Task, torch.UntypedStorage]]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Inference mode also shows composite ops, such as reshape, which are marked as views but may copy.
        if func.is_view and not func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
            return func(*args, **kwargs or {})
        if func is aten.convolution_backward.default and args[-1][0] and any(args[-1][1:]):
            # Nothing waits for the weight's gradient until the optimizer does.
            of_input = self._run(func, (*args[:-1], [True, False, False]), {})[0]
            return of_input, *self._run(func, (*args[:-1], [False, *args[-1][1:]]), {})[1:]
        return self._run(func, args, kwargs or {})

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        operands = [] if func.overloadpacket in _READS_ONLY_A_SHAPE else _tensors((args, kwargs))
        used, written = storages(operands), storages(written_by(func, args, kwargs))
        buffers = {address: self._buffers.setdefault(address, _Buffer()) for address in used}
        needs = [buffer.writer for buffer in buffers.values() if buffer.writer]
        needs += [reader for address in written for reader in buffers[address].readers.values()]
        if _is_collective(func) and self._last_collective:  # every process must run them in the same order
            needs.append(self._last_collective)

        task = self._begin(needs, self._lanes_for(func, operands))
        stream = self._streams[task.lane]
        with torch.cuda.stream(stream):
            result = func(*args, **kwargs)
        task.event = stream.record_event()
        if _is_collective(func):
            self._last_collective = task

        for address, buffer in buffers.items():
            if address in written:
                buffer.writer, buffer.readers = task, {}
            else:
                buffer.readers[task.lane] = task
            if buffer.home != task.lane:
                self._lent.setdefault(buffer.home, []).append((task, used[address]))
        for address in storages(result).keys() - used.keys():
            self._buffers[address] = _Buffer(task.lane, task)
        moved = sum(x.nbytes for x in operands + _tensors(result))
        task.finish += _LAUNCH_MICROSECONDS + moved / _BYTES_A_MICROSECOND
        return result

    def _lanes_for(self, func: Any, operands: list[Tensor]) -> range:
        if func.overloadpacket in _BLAS:
            return self._blas_lanes
        return self._large_lanes if any(x.nbytes >= _LARGE_BYTES for x in operands) else self._other_lanes

    def _begin(self, needs: list[Task], lanes: range) -> Task:
        """Queue a task's waits on one of `lanes`, and let that lane have its memory back where it is safe."""
        tail = self._schedule.choose(needs, lanes)
        start, lent = max(task.finish for task in (tail, *needs)), self._lent.get(tail.lane, [])
        overdue = [user for user, memory in lent if memory.nbytes() >= _WORTH_A_WAIT and user.finish + SLACK <= start]
        task, waits = self._schedule.append(tail.lane, needs + overdue)
        for other in waits:
            self._streams[task.lane].wait_event(other.event)
        lent[:] = [(user, memory) for user, memory in lent if not user.precedes(task.after)]
        return task


def written_by(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The arguments that an op changes."""
    if _is_collective(func):  # they do not declare their writes
        return _tensors((args, kwargs))
    given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
    return _tensors([given.get(argument.name) for argument in func._schema.arguments if argument.is_write])


def storages(tree: Any) -> dict[int, torch.UntypedStorage]:
    """By address."""
    found = (x.untyped_storage() for x in _tensors(tree))
    return {storage.data_ptr(): storage for storage in found if storage.nbytes()}


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor)]


def _is_collective(func: Any) -> bool:
    return func.namespace == "c10d"
