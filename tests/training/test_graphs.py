"""The whole step as one graph: on a GPU for real, and elsewhere with a recorder that has a graph's restrictions."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hitfast import ops
from tests import tiny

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
        if func.namespace == "aten" and not func.is_view and torch.Tag.inplace_view not in func.tags:
            self.calls.append((func, args, kwargs or {}, result))
        return result

    def register_generator_state(self, rng):
        self.rng = rng

    def pool(self):
        return None

    @torch.no_grad()
    def replay(self):
        for func, args, kwargs, result in self.calls:
            assert torch.Tag.nondeterministic_seeded not in func.tags or kwargs["generator"].initial_seed() == 11
            for old, new in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def pretend_cuda_graphs(monkeypatch, trainer):
    @contextmanager
    def capture(graph, **_):
        """A real capture executes nothing, so this one undoes what it did."""
        state = {name: tensor.clone() for name, tensor in trainer.state.state_dict().items()}
        random_state = graph.rng.get_state()
        with graph:
            yield
        trainer.state.load_state_dict(state)
        graph.rng.set_state(random_state)

    trainer._runner._stream = stream = SimpleNamespace(wait_stream=lambda _: None)
    stand_ins = {"CUDAGraph": RecordedGraph, "graph": capture, "stream": nullcontext, "device": nullcontext}
    for name, stand_in in (stand_ins | {"current_stream": lambda: stream}).items():
        monkeypatch.setattr(torch.cuda, name, stand_in)


@pytest.fixture(params=["fast", "paper"])
def recipe(request, tmp_path):
    if request.param == "paper":
        return tiny.PAPER | {"lr_halving_steps": 4}
    tiny.write_backbone(tmp_path / "net")
    return tiny.FAST | {"backbone": tmp_path / "net", "r1_every": 2, "layout_size": 32}


def test_replayed_steps_equal_eager_ones(tmp_path, monkeypatch, recipe):
    eager, replayed = (tiny.trainer(tmp_path / name, recipe, seed=11) for name in "ab")
    with ops.reference_only():  # the recorder sees only what goes through torch's dispatcher
        expected = [eager.step() for _ in range(8)]
        pretend_cuda_graphs(monkeypatch, replayed)
        actual = [replayed.step() for _ in range(8)]
    assert len(replayed._runner._graphs) == (2 if eager.config.r1_gamma else 1)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    torch.testing.assert_close(replayed.state.state_dict(), eager.state.state_dict(), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("compile", [None, True])
def test_on_a_gpu_the_step_is_a_graph_of_our_kernels_with_no_sync(tmp_path, recipe, compile):
    trainer = tiny.trainer(tmp_path / "run", recipe, device="cuda", compile=compile)
    assert trainer.dtype == torch.bfloat16
    with ops.record_paths() as taken:
        for _ in range(6):
            trainer.step()
    assert {step.path for step in taken} == ({"cuda", "triton"} if trainer.config.recipe == "paper" else {"cuda"})
    torch.cuda.set_sync_debug_mode("error")
    try:
        with ops.record_paths() as taken:
            losses = [trainer.step()["generator/image"] for _ in range(4)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not taken
    assert len({loss.item() for loss in losses if loss.isfinite()}) == 4
    assert trainer.fit(steps=12, progress=False).translate(tiny.picture(size=(50, 70)), to="dog")[0].size == (50, 70)
