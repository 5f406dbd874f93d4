"""What a whole step does under `overlapped` is in test_graphs.py."""

import random
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from hitfast.training import overlap
from hitfast.training.overlap import overlapped
from tests.training.recorded_graph import RecordedGraph, Stream, pretend_cuda


def program(pool, seed, steps=150):
    """Reads, overwrites and drops the tensors of `pool` at random, some through views."""
    choose = random.Random(seed).randrange
    for _ in range(steps):
        a, b, c = (choose(len(pool)) for _ in range(3))
        match choose(5):
            case 0 if a != b:
                pool[a][::2].add_(pool[b][1::2]).sin_()
            case 1:
                torch.sin(pool[a] + 1, out=pool[b])
            case 2:
                pool[c] = torch.ones_like(pool[a]).sub_(pool[b])
            case _:
                pool[c] = (pool[a] - 2 * pool[b]).cos()
    return torch.stack(pool)


def start(size, device="cpu"):
    return list(map(torch.clone, torch.rand(8, size, generator=torch.Generator().manual_seed(0)).to(device)))


@pytest.mark.parametrize("lanes", [1, 3, 12])
@pytest.mark.parametrize("seed", range(3))
def test_any_order_that_the_streams_allow_gives_the_same_result(monkeypatch, lanes, seed):
    pretend_cuda(monkeypatch)
    inputs, graph = start(64), RecordedGraph()
    with graph, overlapped([Stream() for _ in range(lanes)]):
        result = program(list(inputs), seed)
    torch._foreach_copy_(inputs, fresh := [x + 1 for x in start(64)])
    graph.replay()
    assert torch.equal(result, program(fresh, seed))
    assert (list(graph.order()) == sorted(graph.order())) == (lanes == 1)


@pytest.mark.parametrize("size", [64, 2**18])
def test_memory_is_freed_only_once_its_own_stream_is_behind_every_use(monkeypatch, size):
    """The caching allocator hands freed memory to the next allocation on the stream that it came from."""
    pretend_cuda(monkeypatch)
    monkeypatch.setattr(Stream, "record_event", lambda stream: frozenset(stream.tail))
    uses, unordered = {}, []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, _types, args=(), kwargs=None):
            result, stream, call = func(*args, **kwargs or {}), torch.cuda.current_stream(), object()
            if func.is_view:
                return result
            stream.tail = stream.tail | {call}
            if (storage := result.untyped_storage()).data_ptr() not in uses:
                uses[storage.data_ptr()] = set()
                weakref.finalize(storage, lambda at: unordered.append(uses.pop(at) - stream.tail), storage.data_ptr())
            for x in (result, *(() if func is torch.ops.aten.ones_like.default else args)):
                if isinstance(x, torch.Tensor):
                    uses.get(x.untyped_storage().data_ptr(), set()).add(call)
            return result

    with Watch(), overlapped([Stream() for _ in range(4)]):
        program([torch.ones(size) for _ in range(8)], 0)
        freed = list(unordered)
    assert len(freed) > 200
    assert not any(freed)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [64, 2**22])
def test_on_a_gpu_an_overlapped_graph_equals_the_plain_program(size):
    inputs, graph = start(size, "cuda"), torch.cuda.CUDAGraph()
    expected = program(start(size, "cuda"), 0)
    with torch.cuda.graph(graph), overlapped([torch.cuda.Stream() for _ in range(6)]):
        result = program([x.clone() for x in inputs], 0)
    for _ in range(10):
        graph.replay()
        assert torch.equal(result, expected)


def test_independent_collectives_keep_their_order(monkeypatch):
    pretend_cuda(monkeypatch)
    monkeypatch.setattr(overlap, "_is_collective", lambda op: op is torch.ops.aten.neg_.default)
    graph, buffers = RecordedGraph(), start(4)
    with graph, overlapped([Stream() for _ in range(16)]):
        for x in buffers:
            x.neg_()
    assert list(graph.order()) == list(range(8))
