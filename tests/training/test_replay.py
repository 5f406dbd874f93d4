import copy
import threading
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch

from hitfast import ops
from hitfast.data.decoder import Decoder
from hitfast.data.tree import CategoryTree
from hitfast.hit.config import configure
from hitfast.hit.model import HIT
from hitfast.training import overlap, replay
from hitfast.training.devices import placed
from tests import tiny
from tests.conftest import ON_GPU
from tests.training.recorded_graph import pretend_cuda


@pytest.fixture(params=["recorded", ON_GPU])
def device(request, monkeypatch):
    if request.param == "cuda":
        return torch.device("cuda:0")
    pretend_cuda(monkeypatch)
    monkeypatch.setattr(replay, "_on_one_gpu", lambda *_: True)
    return torch.device("cpu")


@pytest.mark.parametrize("recipe", [tiny.FAST, tiny.PAPER], ids=["fast", "paper"])
@torch.no_grad()
def test_replayed_translations_equal_eager_ones(device, recipe):
    model = placed(HIT(configure(recipe, "cpu"), CategoryTree("ab")), device)

    def check(model, side=24):
        inputs = torch.rand(2, 3, side, 21, device=device), model.sample_style("a", 2)
        result = model(*inputs)
        torch.testing.assert_close(result, model._translate_batch(*inputs), atol=0.02, rtol=0)
        return result

    results = [check(model) for _ in range(4)]
    assert len(model._replays._recordings) == 1
    assert not torch.equal(results[2], results[3])
    check(model, side=30)
    check(copy.deepcopy(model))

    weight = model.generator.decoder.to_rgb.weight
    weight.neg_()
    check(model)
    seen = []
    with model.generator.decoder.register_forward_hook(lambda *_: seen.append(True)):
        check(model)
    assert len(seen) == 2
    weight.data = -weight.data
    check(model)
    with torch.enable_grad():
        assert all(check(model).requires_grad for _ in range(4))


@torch.no_grad()
def test_a_graph_that_misses_a_dependency_is_not_used(monkeypatch):
    pretend_cuda(monkeypatch)
    monkeypatch.setattr(replay, "_on_one_gpu", lambda *_: True)
    monkeypatch.setattr(overlap, "written_by", lambda *_: [])
    replays, x = replay.Replays(), torch.ones(4)

    def function(x):
        y = x + 1
        before = y * y
        y.mul_(5)
        return before + y

    with pytest.warns(ops.FallbackWarning, match="other results"):
        results = [replays(torch.nn.Identity(), function, x).tolist() for _ in range(4)]
    assert results == [[14] * 4] * 4


@torch.no_grad()
def test_a_capture_waits_for_batches_that_are_being_decoded(monkeypatch):
    pretend_cuda(monkeypatch)
    monkeypatch.setattr(replay, "_on_one_gpu", lambda *_: True)
    released, replays, decoded = threading.Event(), replay.Replays(), []
    slow = SimpleNamespace(square=lambda _: released.wait() and torch.zeros(1, 1, 3, dtype=torch.uint8))
    with closing(Decoder(1, torch.device("cpu"))) as decoder:
        batch = decoder.submit([slow])
        for call in range(3):
            if call == 2:
                threading.Timer(0.3, released.set).start()
            replays(torch.nn.Identity(), lambda x: decoded.append(batch.done()) or x + 1, torch.ones(1))
    assert decoded == [False, False, True, True]
