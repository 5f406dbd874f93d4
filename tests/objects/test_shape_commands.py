import json

import numpy as np
import pytest
from PIL import Image

import hitfast
from tests.cli.test_commands import hitfast_command  # noqa: F401 (a fixture)
from tests.objects import small, toy_outlines
from tests.objects.test_shape_method import DIRECTION, trainer


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    trainer(toy_outlines.write_set(folder / "data", 2), folder / "run").fit(steps=1, progress=False)
    return folder


@pytest.fixture
def translate(hitfast_command, project, tmp_path):  # noqa: F811
    common = project / "data/ellipse/images", "--from", "ellipse", "--to", "triangle", "--out", tmp_path / "out"
    return lambda *options, run=project / "run": hitfast_command("translate", run, *common, *options)


def test_outlines_are_written_in_pixels_and_not_over_earlier_ones(translate, project, tmp_path):
    assert translate("--outlines")[0] == 0
    assert sorted(file.name for file in (tmp_path / "out").iterdir()) == ["0_triangle.json", "1_triangle.json"]
    written = json.loads((tmp_path / "out/1_triangle.json").read_text())
    files = (project / "data/ellipse" / part / "1.png" for part in ("images", "masks"))
    (expected,) = hitfast.load(project / "run").outlines(*files, **DIRECTION)
    assert (written["format"], written["class"], written["size"]) == ("hitfast-outlines", "triangle", [128, 128])
    np.testing.assert_allclose(written["outlines"], [expected.pixels], atol=0.01)
    code, _, message = translate("--outlines")
    assert code
    assert "already exists" in message
    assert translate("--outlines", "--overwrite")[0] == 0


def test_the_last_stage_is_the_translation(translate, tmp_path):
    assert (translate("--stages")[0], translate()[0]) == (0, 0)
    stages, result = (np.asarray(Image.open(tmp_path / f"out/0_triangle{end}.png")) for end in ("_stages", ""))
    np.testing.assert_array_equal(stages[-128:, -128:], result)


def test_other_methods_have_no_outlines(translate, tmp_path):
    small.Copying().save(tmp_path / "split.safetensors")
    code, _, message = translate("--outlines", run=tmp_path / "split.safetensors")
    assert code
    assert "only the method 'shape'" in message
