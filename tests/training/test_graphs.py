"""The whole step as one graph: on a GPU for real, and elsewhere with a recorder that has a graph's restrictions."""

from contextlib import contextmanager

import pytest
import torch

from hitfast import ops
from tests import tiny
from tests.training.recorded_graph import Stream, pretend_cuda


def pretend_cuda_graphs(monkeypatch, trainer):
    @contextmanager
    def capture(graph, **_):
        """A real capture executes nothing, so this one undoes what it did."""
        state = {name: tensor.clone() for name, tensor in trainer.state.state_dict().items()}
        random_state = trainer.rng.get_state()
        with graph:
            yield
        trainer.state.load_state_dict(state)
        trainer.rng.set_state(random_state)

    trainer._runner._stream, trainer._runner._overlap = Stream(), True
    pretend_cuda(monkeypatch, capture)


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
