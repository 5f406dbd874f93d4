import dataclasses
import json

import pytest
import torch

import hitfast
from hitfast.hit.scoring import Scoring
from tests import tiny, tiny_networks
from tests.conftest import ON_GPU


@pytest.fixture
def dino(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tiny_networks.write_dino(tmp_path / "dino")


@pytest.mark.parametrize("device", ["cpu", ON_GPU])
def test_the_end_is_scored_and_logged(tmp_path, dino, device):
    trainer = tiny.trainer(tmp_path / "run", device=device)
    scoring = Scoring(trainer, every=1e6, dino=dino, samples=24)
    model = trainer.fit(steps=8, callbacks=[scoring], progress=False)
    (line,) = (json.loads(line) for line in trainer.run.log.read_text().splitlines() if "score/" in line)
    assert line["step"] == 8
    assert line["score/fd_dinov2"] == pytest.approx(scoring.latest["fd_dinov2"], rel=1e-5)
    torch.testing.assert_close(hitfast.load(trainer.run.best, device).state_dict(), model.state_dict())


def test_scoring_changes_nothing_in_training(tmp_path, dino):
    trainer = tiny.trainer(tmp_path / "scored")
    scored = trainer.fit(steps=4, callbacks=[Scoring(trainer, 1e-9, dino=dino, samples=8)], progress=False)
    plain = tiny.trainer(tmp_path / "plain").fit(steps=4, progress=False)
    torch.testing.assert_close(scored.state_dict(), plain.state_dict(), atol=0, rtol=0)


def test_the_best_model_outlives_worse_ones_faulty_ones_and_a_resume(tmp_path, dino, caplog):
    script = [(9, ["collapse"]), (5, []), (7, []), (1, ["ignores_source"]), (1, ["ignores_source"]), (6, [])]
    versions = []

    def fit(trainer, steps):
        scoring = Scoring(trainer, dino=dino, samples=8)
        real = scoring._evaluate(trainer.model())

        def scripted(model):
            weight = next(model.generator.parameters())
            if not any(torch.equal(weight, earlier) for earlier in versions):
                versions.append(weight)
            distance, faults = next(row for row, w in zip(script, versions, strict=False) if torch.equal(weight, w))
            scores, warnings = real.scores | {"fd_dinov2": distance}, dict(zip(faults, faults, strict=True))
            return dataclasses.replace(real, scores=scores, warnings=warnings)

        scoring._evaluate = scripted
        for _ in range(steps):
            trainer.fit(
                steps=trainer.steps + 1,
                callbacks=[lambda s: scoring(dataclasses.replace(s, seconds=100 * s.step, fraction=0.5))],
                progress=False,
            )

    fit(tiny.trainer(tmp_path / "run"), 5)
    assert [record.getMessage() for record in caplog.records] == ["Warning: ignores_source."]  # only what lasted
    fit(tiny.trainer(tmp_path / "run", resume=True), 1)
    assert torch.equal(next(hitfast.load(tmp_path / "run/best.safetensors", "cpu").generator.parameters()), versions[1])
