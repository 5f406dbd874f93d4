import json
from pathlib import Path

import pytest
import torch

import hitfast
from hitfast.hit import export

FIXTURES = Path(__file__).parents[1] / "fixtures/format-1"


def stored(recipe):
    return hitfast.load(FIXTURES / f"{recipe}.safetensors", "cpu").requires_grad_(False)


def assert_same_at_any_size(run, model):
    for batch, height, width in ((1, 37, 90), (8, 16, 24), (16, 9, 9), (2, 5, 8)):  # 8 and 16 are channel counts too
        images = torch.rand(batch, 3, height, width, generator=torch.Generator().manual_seed(0)) * 2 - 1
        styles = model.sample_style("/", batch, seed=0)
        torch.testing.assert_close(run(images, styles), model(images, styles), atol=export.TOLERANCE, rtol=0)


def test_onnx_has_standard_ops_free_sizes_and_the_gaussians(tmp_path):
    onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    model, file = stored("fast"), tmp_path / "new/model.onnx"
    export.write_export(model, file)
    proto, session = onnx.load(file), onnxruntime.InferenceSession(file)
    onnx.checker.check_model(proto)
    assert {node.domain for node in proto.graph.node} == {""}
    assert [x.shape for x in session.get_inputs()] == [["batch", 3, "height", "width"], ["batch", 16]]
    assert str(Path(hitfast.__file__).parent).encode() not in file.read_bytes()

    def run(images, styles):
        return torch.from_numpy(session.run(["results"], {"images": images.numpy(), "styles": styles.numpy()})[0])

    assert_same_at_any_size(run, model)
    targets = json.loads(session.get_modelmeta().custom_metadata_map["hitfast"])["targets"]
    assert list(targets) == model.tree.leaf_paths
    leaf = model.tree.leaves[0]
    assert targets[model.tree.path(leaf)]["std"] == (model.gaussians.logvar[leaf] / 2).exp().tolist()


def test_the_program_has_standard_ops_and_free_sizes(tmp_path):
    model = stored("paper")
    export.write_export(model, tmp_path / "model.pt2")
    program = torch.export.load(tmp_path / "model.pt2")
    assert {node.target.namespace for node in program.graph.nodes if hasattr(node.target, "namespace")} == {"aten"}
    assert str(Path(hitfast.__file__).parent).encode() not in (tmp_path / "model.pt2").read_bytes()
    assert_same_at_any_size(program.module(), model)


@pytest.mark.parametrize("fault", [0.01, torch.nan])
def test_a_wrong_result_is_not_written(tmp_path, monkeypatch, fault):
    model = stored("fast")
    monkeypatch.setattr(export, "_trace", lambda _: None)
    monkeypatch.setattr(export, "_as_program", lambda *_: (b"", lambda images, styles: model(images, styles) + fault))
    with pytest.raises(hitfast.InputError, match="differs from PyTorch"):
        export.write_export(model, tmp_path / "model.pt2")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("name", "message"), [("earlier.pt2", "already exists"), ("model.pth", "must end in")])
def test_bad_destinations(tmp_path, name, message):
    (tmp_path / "earlier.pt2").touch()
    with pytest.raises(hitfast.InputError, match=message):
        export.write_export(stored("fast"), tmp_path / name)
