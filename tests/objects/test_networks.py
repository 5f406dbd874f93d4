import pytest
import torch

from hitfast.bench import plain_ops, suites
from hitfast.bench.plain_objects import PlainObjectLosses
from hitfast.objects.generators import Pix2PixHD
from hitfast.objects.inpainting import practice_holes
from hitfast.training.devices import placed
from tests.objects import small


@pytest.mark.parametrize(("efficient", "count"), [(False, 182_857_059), (True, 23_544_867)])
def test_pix2pixhd_has_the_thesiss_parameter_counts(efficient, count):
    with torch.device("meta"):
        assert sum(weight.numel() for weight in Pix2PixHD(efficient=efficient).parameters()) == count


@pytest.mark.parametrize("efficient", [False, True])
def test_pix2pixhd_uses_every_weight(efficient):
    network = Pix2PixHD(2, 3, 8, halvings=2, blocks=1, local_blocks=1, efficient=efficient, groups=None)
    result = placed(network, torch.device("cpu"))(torch.randn(1, 24, 32, 2).permute(0, 3, 1, 2))
    result.square().sum().backward()
    assert result.shape == (1, 3, 24, 32)
    assert all(weight.grad.any() for weight in network.parameters() if weight.ndim == 4)


@pytest.mark.parametrize("settings", [{"method": "split"}, {"method": "pyramid"}, {"method": "pyramid", "branches": 3}])
def test_the_paper_step_has_the_losses_of_the_plain_baseline(tmp_path, settings):
    trainer = small.trainer(tmp_path / "run", small.PAPER, lr=0, **settings)
    start = trainer.rng.get_state()
    found = trainer.step()
    trainer.rng.set_state(start)
    crops = trainer.batches.current(trainer.rng, torch.float32)
    plain = PlainObjectLosses(trainer.state, trainer.config, plain_ops.builtin_norm)
    *drawn, own = plain.draw(crops, practice_holes(crops.masks, trainer.rng))
    of_critics = sum(loss for name, loss in found.items() if name.startswith("discriminator"))
    torch.testing.assert_close(of_critics, plain.critics(crops.cutouts(), *drawn), rtol=1e-4, atol=0)
    torch.testing.assert_close(sum(found.values()) - of_critics, own + plain.fooling(*drawn), rtol=1e-4, atol=0)


def test_the_benchmark_runs_its_variants():
    cases = list(suites.object_suite(torch.device("cpu"), "none", **small.PAPER, r1_every=2))
    timed = [list(suites.run(case, ["eager"]).timings) for case in cases[2:]]
    assert timed == [["hitfast", "eager"], ["hitfast"], ["hitfast"], ["hitfast", "eager"], ["hitfast", "eager"]]
