import json
import math
import shutil
from pathlib import Path

import pytest
import torch

import hitfast
from hitfast.hit import fidelity
from hitfast.hit.fidelity import StructureGain
from tests import tiny


@pytest.fixture(autouse=True)
def _short_youth(monkeypatch):
    monkeypatch.setattr(fidelity, "_FREE_STEPS", 2)


def gains(gain, correlation, steps):
    return [float(gain(torch.tensor(correlation))) for _ in range(steps)]


def test_the_gain_follows_the_shortfall_either_way_and_stays_within_bounds():
    gain = StructureGain(0.6, torch.device("cpu"))
    rising = gains(gain, 0.1, 400)
    assert rising[:2] == [1, 1]
    assert 1 < rising[2] < rising[3]
    assert rising[-1] == pytest.approx(8)
    assert gains(gain, math.nan, 1) == rising[-1:]
    assert gains(gain, 1.0, 600)[-1] == pytest.approx(1 / 8)


@pytest.mark.parametrize("wanted", [0.55, 0.85])
def test_it_settles_on_a_generator_that_follows_slowly_and_noisily(wanted):
    gain, correlation, history = StructureGain(wanted, torch.device("cpu")), 0.75, []
    for noise in 0.05 * torch.randn(2500, generator=torch.Generator().manual_seed(0)):
        correlation += (1 - 0.25 / float(gain(correlation + noise)) ** 0.4 - correlation) / 100
        history.append(correlation)
    assert history[-500:] == pytest.approx([wanted] * 500, abs=0.01)


def test_it_scales_both_structure_losses_and_resumes_with_the_run(tmp_path):
    tiny.write_backbone(tmp_path / "net")
    steered, free = (tiny.trainer(tmp_path / str(x), fidelity=x, backbone=tmp_path / "net") for x in (1.0, 0.0))
    ours, plain = ([trainer.step() for _ in range(3)][-1] for trainer in (steered, free))
    assert ours["structure/gain"] > 1
    for name in ("generator/edge", "generator/layout"):
        torch.testing.assert_close(ours[name], ours["structure/gain"] * plain[name])
    torch.testing.assert_close(ours["structure/correlation"], 1 - plain["generator/edge"] / free.config.edge_weight)
    steered.save()
    resumed = tiny.trainer(tmp_path / "1.0", resume=True, backbone=tmp_path / "net")
    assert resumed.step()["structure/gain"] == steered.step()["structure/gain"]


def test_a_run_of_format_1_resumes_with_a_fidelity_that_it_did_not_have(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "fixtures/format-1/fast-run.zip", tmp_path)
    leaves = json.loads((tmp_path / "config.json").read_text())["leaves"]
    trainer = hitfast.HITTrainer(tiny.dataset(leaves), tmp_path, device="cpu", resume=True, fidelity=1.0)
    assert [trainer.step()["structure/gain"] > 1 for _ in range(3)] == [False, False, True]


def test_it_says_when_it_has_nothing_to_steer_by(tmp_path, caplog):
    assert "structure/gain" not in tiny.trainer(tmp_path, fidelity=0.7, edge_weight=0).step()
    assert "fidelity has no effect" in caplog.text
