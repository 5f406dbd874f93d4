"""The whole step as one graph: on a GPU for real, and elsewhere with a recorder that has a graph's restrictions."""

from contextlib import contextmanager

import pytest
import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from hitfast import ops
from hitfast.training import graphs, overlap
from hitfast.training.journal import Journal
from hitfast.training.schedule import Schedule
from tests import tiny
from tests.training.recorded_graph import RecordedGraph, pretend_cuda

pytestmark = pytest.mark.filterwarnings("error:hitfast trains without overlapped streams")


def pretend_for(monkeypatch, runner):
    @contextmanager
    def capture(graph):
        """A real capture executes nothing, so this one undoes what it did."""
        journal, random_state = Journal(), runner._rng.get_state()
        try:
            with journal, graph:
                yield
        finally:
            graph.forget_results()
            journal.write(journal.before)
            runner._rng.set_state(random_state)

    runner._on_gpu = runner._checks = runner._overlap = True
    pretend_cuda(monkeypatch, capture)


def pretend_cuda_graphs(monkeypatch, trainer):
    pretend_for(monkeypatch, trainer._runner)


@pytest.fixture(params=["fast", "paper"])
def recipe(request, tmp_path):
    if request.param == "paper":
        return tiny.PAPER | {"lr_halving_steps": 4}
    tiny.write_backbone(tmp_path / "net")
    return tiny.FAST | {"backbone": tmp_path / "net", "r1_every": 2, "discriminator_sees": "same_translations"}


def test_replayed_steps_equal_eager_ones(tmp_path, monkeypatch, recipe):
    eager, replayed = (tiny.trainer(tmp_path / name, recipe, seed=11) for name in "ab")
    expected = [eager.step() for _ in range(8)]
    pretend_cuda_graphs(monkeypatch, replayed)
    actual = [replayed.step() for _ in range(8)]
    assert len(replayed._runner._graphs) == (2 if eager.config.r1_gamma else 1)
    assert all(list(graph.order()) != sorted(graph.order()) for graph in replayed._runner._graphs.values())
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    torch.testing.assert_close(replayed.state.state_dict(), eager.state.state_dict(), rtol=0, atol=0)


def test_on_the_gpu_kernels_too(tmp_path, monkeypatch, triton_device):
    """Every kernel of the step is seen by the streams, with all that it writes."""
    if triton_device.type == "cuda":
        pytest.skip("the first replay checks itself")
    recipe = tiny.FAST | {"batch_size": 2, "precision": "bf16", "padding": "reflect", "augment": False}
    recipe |= {"r1_every": 1, "gaussian_fit_steps": 0}
    eager, replayed = (tiny.trainer(tmp_path / name, recipe) for name in "ab")
    expected = [eager.step() for _ in range(3)]
    pretend_cuda_graphs(monkeypatch, replayed)
    torch.testing.assert_close([replayed.step() for _ in range(3)], expected, rtol=0, atol=0)
    torch.testing.assert_close(replayed.state.state_dict(), eager.state.state_dict(), rtol=0, atol=0)


def assert_falls_back(tmp_path, monkeypatch, reason):
    eager, replayed = (tiny.trainer(tmp_path / name, r1_gamma=0.0) for name in "ab")
    expected = [eager.step() for _ in range(3)]
    pretend_cuda_graphs(monkeypatch, replayed)
    with pytest.warns(ops.FallbackWarning, match=reason):
        actual = [replayed.step() for _ in range(3)]
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    torch.testing.assert_close(replayed.state.state_dict(), eager.state.state_dict(), rtol=0, atol=0)


def test_a_graph_that_misses_its_waits_is_replaced_and_does_no_harm(tmp_path, monkeypatch):
    append = Schedule.append
    monkeypatch.setattr(Schedule, "append", lambda *arguments: (append(*arguments)[0], []))
    assert_falls_back(tmp_path, monkeypatch, "other results")


def test_a_step_that_fits_only_on_one_stream_runs_on_one(tmp_path, monkeypatch):
    run = overlap.Overlap._run

    def run_until_there_are_gradients(mode, op, *arguments):
        if op.overloadpacket is torch.ops.aten._foreach_norm:
            raise torch.OutOfMemoryError
        return run(mode, op, *arguments)

    monkeypatch.setattr(overlap.Overlap, "_run", run_until_there_are_gradients)
    assert_falls_back(tmp_path, monkeypatch, "more memory")


def test_no_graph_holds_memory_beside_an_eager_run(monkeypatch):
    count, beside = torch.zeros(()), []

    def step(_kind):
        count.add_(1)
        if not any(isinstance(mode, RecordedGraph) for mode in _get_current_dispatch_mode_stack()):
            beside.append(len(runner._graphs))

    runner = graphs.StepRunner(step, torch.Generator())
    pretend_for(monkeypatch, runner)
    for kind in ["usual"] * 3 + ["rare", "usual"] * 3:
        runner(kind)
    assert (count, beside) == (9, [0] * 4)
    assert all(map(runner.is_warm, ["usual", "rare"]))


@pytest.mark.parametrize(("size", "wrong", "holds"), [(4096, 0, True), (4096, 4096, False), (8, 8, True)])
def test_the_check_forgives_rounding_and_a_small_tensor_of_noise(size, wrong, holds):
    state = [torch.zeros(size), torch.zeros(100_000), torch.zeros(1000)]
    with Journal() as journal:
        torch._foreach_add_(state, [torch.ones_like(x).mul_(2) for x in state])
    results = journal.read()
    assert len(results) == len(state)
    torch._foreach_add_(state, [0.1 * torch.randn_like(x) for x in state])
    state[0][:wrong] = torch.nan
    assert journal.holds(results) == holds


@pytest.mark.gpu
@pytest.mark.parametrize("compile", [None, True])
def test_on_a_gpu_the_step_is_a_graph_of_our_kernels_with_no_sync(tmp_path, recipe, compile):
    trainer = tiny.trainer(tmp_path / "run", recipe, device="cuda", compile=compile)
    assert trainer.dtype == torch.bfloat16
    with ops.record_paths() as taken:
        for _ in range(6):
            trainer.step()
    assert {step.path for step in taken} == {"cuda", "triton"}
    torch.cuda.set_sync_debug_mode("error")
    try:
        with ops.record_paths() as taken:
            losses = [trainer.step()["generator/image"] for _ in range(4)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not taken
    assert len({loss.item() for loss in losses if loss.isfinite()}) == 4
    assert trainer.fit(steps=12, progress=False).translate(tiny.picture(size=(50, 70)), to="dog")[0].size == (50, 70)


@pytest.mark.gpu
def test_a_gpu_computes_the_gradients_that_the_cpu_does(tmp_path, recipe):
    """This also covers torch's own kernels, in the layouts that the networks give them."""
    alike = {"content_size": 8, "layout_size": 32, "feature_width": 8, "gaussian_fit_steps": 0, "augment": False}
    alike |= {"class_weight": 0.2, "image_weight": 4.0, "layout_weight": 2.0, "edge_weight": 0.7}  # a CPU has others
    images, styles = torch.rand(2, 64, 64, 3).permute(0, 3, 1, 2) * 2 - 1, torch.randn(4, 8)

    def gradients(device):
        trainer = tiny.trainer(
            tmp_path / device, recipe | alike, device=device, size=64, style_dim=8, precision="fp32", compile=False
        )
        objective, leaves = trainer._step.objective, torch.tensor(trainer.tree.leaves[:2], device=device)
        made = objective.generate(images.to(device), leaves.flip(0), styles.to(device))
        seen = objective.observe(made.translations, made.targets)
        terms = objective.judged_terms(made, seen) | objective.own_terms(made, leaves)
        weights = [weight for weight in trainer.state["model"].parameters() if weight.ndim == 4]
        losses = terms["adversarial"], sum(terms.values())
        return [
            g.cpu() for loss in losses for g in torch.autograd.grad(loss, weights, None, True, materialize_grads=True)
        ]

    with ops.strict(False), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for found, expected in zip(gradients("cuda"), gradients("cpu"), strict=True):
            assert (found - expected).norm() <= 0.05 * expected.norm()
