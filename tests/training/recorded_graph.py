"""A stand-in for CUDA graphs that has their restrictions, for machines without a GPU."""

import heapq
from contextlib import contextmanager, nullcontext
from functools import cache
from graphlib import TopologicalSorter

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hitfast.nn import capturing
from hitfast.training.overlap import storages

aten = torch.ops.aten


class RecordedGraph(TorchDispatchMode):
    """Replays the same ops on the same memory, with no Python in between, and refuses what would need the host.

    Of the orders that the streams allow, it takes the one furthest from the program's.
    """

    def __init__(self):
        super().__init__()
        self.calls, self.needs, self.last_draw = [], [], set()

    def __torch_dispatch__(self, func, _types, args=(), kwargs=None):
        masks = func is aten.index.Tensor and any(i is not None and i.dtype == torch.bool for i in args[1])
        needs_host = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags)
        assert not masks
        assert not needs_host or func is aten.index.Tensor, f"{func} waits for the device"
        assert func is not aten.lift_fresh.default, "a tensor is copied from the host"
        result = func(*args, **(kwargs or {}))
        if func.namespace != "profiler" and not func.is_view and torch.Tag.inplace_view not in func.tags:
            stream, own = torch.cuda.current_stream(), {(self, len(self.calls))}
            needs, stream.tail = stream.tail, own
            if torch.Tag.nondeterministic_seeded in func.tags:  # a real graph fixes each draw's offset in advance
                needs, self.last_draw = needs | self.last_draw, own
            self.needs.append({index for graph, index in needs if graph is self})
            self.calls.append((func, args, kwargs or {}, result))
        return result

    def order(self):
        sorter, ready = TopologicalSorter(dict(enumerate(self.needs))), []
        sorter.prepare()
        while sorter.is_active():
            for index in sorter.get_ready():
                heapq.heappush(ready, -index)
            yield (index := -heapq.heappop(ready))
            sorter.done(index)

    def forget_results(self):
        """A real capture leaves its memory unwritten."""
        for _, args, kwargs, result in self.calls:
            for x in tree_leaves(result):
                if (
                    isinstance(x, torch.Tensor)
                    and x.is_floating_point()
                    and storages(x).keys() - storages((args, kwargs))
                ):
                    x.data.fill_(torch.nan)

    def register_generator_state(self, _rng):
        pass

    def pool(self):
        return None

    @torch.no_grad()
    def replay(self):
        for func, args, kwargs, result in map(self.calls.__getitem__, self.order()):
            for old, new in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


class Stream:
    """An event is the set of calls that it comes after."""

    def __init__(self, _device=None):
        self.tail = set()

    def record_event(self):
        return self.tail

    def wait_event(self, event):
        self.tail = self.tail | event

    def wait_stream(self, other):
        self.wait_event(other.tail)


def pretend_cuda(monkeypatch, capture=lambda graph: graph):
    streams = [Stream()]

    @contextmanager
    def using(stream):
        streams.append(stream)
        try:
            yield
        finally:
            streams.pop()

    stand_ins = {"CUDAGraph": RecordedGraph, "graph": lambda graph, *_: capture(graph), "Stream": Stream}
    stand_ins |= {"stream": using, "current_stream": lambda: streams[-1], "is_current_stream_capturing": lambda: False}
    stand_ins |= {"device": nullcontext, "current_device": lambda: 0, "synchronize": lambda *_: None}
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: len(streams) - 1, raising=False)
    monkeypatch.setattr(capturing, "_streams", cache(capturing._streams.__wrapped__))
