import copy

import pytest
import torch
from torch import nn

from hitfast.bench.outline_updates import plain_outline_updates
from hitfast.objects.shape.corpus import Corpus
from hitfast.objects.shape.outline_settings import OutlineSettings
from hitfast.objects.shape.outline_step import OutlineStep
from hitfast.objects.shape.warm_up import WarmedAdam
from hitfast.training.optimizer import Average
from tests.objects import toy_outlines

KINDS = ["ellipse", "triangle"]
SMALL = {"outline_width": 32, "outline_latent": 16, "outline_batch_size": 16, "outline_updates": 1}


@pytest.fixture(scope="module")
def held_out():
    return {kind: toy_outlines.outlines(kind, 60, seed=1) for kind in KINDS}


def new_step(count, **settings):
    torch.manual_seed(0)
    settings = OutlineSettings(**SMALL | settings)
    transformer = settings.transformer(len(KINDS))
    by_class = [toy_outlines.outlines(kind, count, seed=0) for kind in KINDS]
    return OutlineStep(settings, transformer, by_class, torch.Generator().manual_seed(0)), transformer


def test_it_learns_to_take_the_targets_shape_and_keep_the_sources_pose(held_out):
    step, transformer = new_step(150, outline_lr=6e-3, outline_warm_up=100)
    average = Average(copy.deepcopy(transformer), 0.01)
    for _ in range(1500):
        step()
        average.follow(transformer.parameters())
    scores = toy_outlines.scores(toy_outlines.translator(average.model, KINDS), held_out)
    assert scores["as_target"] >= 0.95
    assert scores["back_iou"] >= 0.85
    assert scores["elongation_correlation"] > 0.7
    assert scores["degrees_off"] < 15


def test_the_scores_catch_a_decoder_that_ignores_the_class(held_out):
    scores = toy_outlines.scores(lambda outlines, _: outlines, held_out)
    assert (scores["back_iou"], scores["as_target"]) == (1, 0)


def test_the_scores_catch_a_decoder_that_ignores_its_input(held_out):
    scores = toy_outlines.scores(lambda _, kind: held_out[kind].roll(1, 0), held_out)
    assert scores["as_target"] == 1
    assert scores["elongation_correlation"] < 0.3
    assert scores["degrees_off"] > 30


def test_an_update_translates_back_what_the_last_one_translated():
    step, trained = new_step(4, jitter=0, blanking=0)
    last = step.state["last_translations"]
    step()
    assert not torch.allclose(last.translations, last.originals, atol=0.1)
    assert not last.translations.requires_grad
    expected = (trained(last.translations, last.classes) - last.originals).abs().mean()
    torch.testing.assert_close(step()["outline/back_translation"], expected)


def test_classes_are_drawn_evenly_and_never_translated_to_themselves():
    corpus = Corpus([torch.full((count, 8, 2), float(count)) for count in (1, 2, 50)], torch.device("cpu"))
    outlines, own, other = corpus.draw(6000, torch.Generator().manual_seed(0))
    torch.testing.assert_close(outlines[:, 0, 1], own @ torch.tensor([1.0, 2, 50]))
    torch.testing.assert_close(own.T @ other / 1000, 1 - torch.eye(3), rtol=0.1, atol=0)


def test_the_rate_warms_up_and_falls_as_the_inverse_square_root():
    layer = nn.Linear(1, 1, bias=False)
    adam, moves = WarmedAdam(layer, 0.01, warm_up=4), []
    for update in range(1, 37):
        adam.scale_rates(0.5 if update == 36 else 1)
        before = layer.weight.item()
        adam.minimise({"slope": layer.weight.sum()})  # under a constant gradient, Adam moves by its rate
        moves.append(before - layer.weight.item())
    assert [moves[i - 1] for i in (1, 2, 4, 16, 36)] == pytest.approx([0.0025, 0.005, 0.01, 0.005, 0.005 / 3], rel=1e-3)


def test_the_benchmarks_baseline_makes_the_same_update():
    settings = OutlineSettings(**SMALL, outline_lr=1e-3, outline_warm_up=1)
    by_class, start = [toy_outlines.outlines(kind, 4, seed=0) for kind in KINDS], settings.transformer(2)
    ours, plain = copy.deepcopy(start), copy.deepcopy(start)
    OutlineStep(settings, ours, by_class, torch.manual_seed(0))()
    torch.manual_seed(0)
    plain_outline_updates(settings, plain, by_class, bf16=False, compiled=False)()
    assert not torch.equal(ours.ids, start.ids)
    torch.testing.assert_close(ours.state_dict(), plain.state_dict(), rtol=0, atol=1e-4)
