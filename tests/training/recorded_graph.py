"""A stand-in for CUDA graphs that has their restrictions, for machines without a GPU."""

from contextlib import nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten


class RecordedGraph(TorchDispatchMode):
    """Replays the same ops on the same memory, with no Python in between, and refuses what would need the host."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, _types, args=(), kwargs=None):
        masks = func is aten.index.Tensor and any(i is not None and i.dtype == torch.bool for i in args[1])
        needs_host = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags)
        assert not masks
        assert not needs_host or func is aten.index.Tensor, f"{func} waits for the device"
        assert func is not aten.lift_fresh.default, "a tensor is copied from the host"
        result = func(*args, **(kwargs or {}))
        if func.namespace != "profiler" and not func.is_view and torch.Tag.inplace_view not in func.tags:
            self.calls.append((func, args, kwargs or {}, result))
        return result

    def register_generator_state(self, _rng):
        pass

    def pool(self):
        return None

    @torch.no_grad()
    def replay(self):
        for func, args, kwargs, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


class Stream:
    def wait_stream(self, _other):
        pass


def pretend_cuda(monkeypatch, capture=lambda graph, **_: graph):
    current = Stream()
    stand_ins = {"CUDAGraph": RecordedGraph, "graph": capture, "Stream": Stream, "current_stream": lambda: current}
    stand_ins |= {"stream": nullcontext, "device": nullcontext, "is_current_stream_capturing": lambda: False}
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
