import numpy as np
import pytest
import torch

from hitfast import ObjectEvaluator
from hitfast.data.instances import Box
from hitfast.metrics.detector import match
from hitfast.objects.shape.model import ShapeModel
from tests import tiny_networks
from tests.objects import small
from tests.objects.test_shape_method import TINY


@pytest.fixture
def setting(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    model = small.Copying(size=32)
    model.classes = ["circle", "triangle"]
    return model, small.shapes(tmp_path / "data", 12, 6), str(tiny_networks.write_dino(tmp_path / "dino"))


def test_a_model_that_copies_keeps_its_source_and_misses_its_target(setting):
    model, data, dino = setting
    report = model.evaluate(data, dino=dino, skip=["detector"])
    copied, real = report["circle to triangle"], report["real triangle"]
    assert copied["objects"] == 6
    assert copied["recognised"] < 0.5 < real["recognised"]
    assert copied["source_match"] > 0.6
    assert copied["background/change"] == 0
    assert "triangle to circle" in str(report)


def test_a_model_that_draws_nothing_is_never_recognised(setting):
    model, data, dino = setting
    model.forward = lambda cutouts, *_: cutouts * 0
    report = model.evaluate(data, dino=dino, skip=["detector"])
    assert report["circle to triangle"]["recognised"] == report["triangle to circle"]["recognised"] == 0
    assert report["circle to triangle"]["fd_dinov2"] > report["real triangle"]["fd_dinov2"]


def test_a_shape_model_is_scored_by_its_outlines_too(setting):
    _, data, dino = setting
    model = ShapeModel(ShapeModel.configure(TINY, "cpu"), ["circle", "triangle"], [0.75, 0.75])
    triangle = torch.tensor([[0.0, -1], [-1, 1], [1, 1]])
    model.transformer.forward = lambda outlines, _: triangle.expand(len(outlines), -1, -1)
    report = model.evaluate(data, dino=dino, skip=["detector"])
    assert report["circle to triangle"]["outline/back_iou"] == pytest.approx(0.52, abs=0.03)
    assert report["triangle to circle"]["outline/source_iou"] > 0.9


def test_the_detector_scores_the_classes_that_it_knows(setting, tmp_path):
    transformers = pytest.importorskip("transformers")
    layers = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.YolosConfig(**layers, image_size=[32, 32], id2label={0: "circle"})
    network = transformers.YolosForObjectDetection(config)
    for head, bias in (network.class_labels_classifier, [3.0, 3.0]), (network.bbox_predictor, [0, 0, 9.0, 9.0]):
        head.layers[-1].weight.data.zero_()  # so that it finds the whole picture, at a confidence of a half
        head.layers[-1].bias.data = head.layers[-1].bias.new_tensor(bias)
    network.save_pretrained(tmp_path / "detector")
    transformers.YolosImageProcessor(size={"height": 32, "width": 32}).save_pretrained(tmp_path / "detector")
    model, data, dino = setting
    report = ObjectEvaluator(model, data, dino=dino, detector=str(tmp_path / "detector"))(model)
    found = report["triangle to circle"]
    assert (found["detector/rate"], found["detector/confidence"]) == (1, 0.5)
    assert 0.15 < found["detector/miou"] < 0.5
    assert "detector/rate" not in report["circle to triangle"]
    assert "no class 'triangle'" in str(report)


def test_a_detection_serves_one_object():
    objects = [Box(0, 0, 10, 10), Box(0, 0, 10, 20), Box(50, 50, 60, 60)]
    found = match(objects, np.array([[0, 0, 10, 16.0], [90, 90, 99, 99]]), np.array([0.9, 0.4]))
    np.testing.assert_allclose(found, [[0, 0], [0.9, 0.8], [0, 0]])
    assert not match(objects, np.zeros((0, 4)), np.zeros(0)).any()
