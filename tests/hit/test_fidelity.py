import math

import pytest
import torch

from hitfast.hit import fidelity
from hitfast.hit.fidelity import StructureGain
from tests import tiny


@pytest.fixture(autouse=True)
def _short_youth(monkeypatch):
    monkeypatch.setattr(fidelity, "_FREE_STEPS", 2)


def gains(gain, correlation, steps):
    return [float(gain(torch.tensor(correlation))) for _ in range(steps)]


def test_the_gain_rises_only_while_the_correlation_is_short_and_stays_within_bounds():
    gain = StructureGain(0.6, torch.device("cpu"))
    rising = gains(gain, 0.1, 400)
    assert rising[:2] == [1, 1]
    assert 1 < rising[2] < rising[3]
    assert rising[-1] == pytest.approx(8)
    assert gains(gain, math.nan, 1) == rising[-1:]
    assert gains(gain, 1.0, 400)[-1] == 1


def test_it_scales_the_structure_loss_and_resumes_with_the_run(tmp_path):
    steered, free = (tiny.trainer(tmp_path / str(value), fidelity=value) for value in (1.0, 0.0))
    ours, plain = ([trainer.step() for _ in range(3)][-1] for trainer in (steered, free))
    assert ours["structure/gain"] > 1
    torch.testing.assert_close(ours["generator/edge"], ours["structure/gain"] * plain["generator/edge"])
    steered.save()
    assert tiny.trainer(tmp_path / "1.0", resume=True).step()["structure/gain"] == steered.step()["structure/gain"]
