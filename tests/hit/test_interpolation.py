import json
import weakref

import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence

from hitfast import HIT, InputError
from hitfast.data.tree import CategoryTree
from hitfast.hit.config import HITConfig
from hitfast.hit.interpolation import route
from hitfast.hit.styles import load_styles, save_styles
from hitfast.training.animation import check_destination, write_frames
from tests import tiny

PHOTO = tiny.picture(size=(48, 32))


def apart_model(shift=0):
    """Each node's Gaussian has an axis of its own."""
    model = HIT(HITConfig(size=32, width=8), CategoryTree(tiny.RAGGED))
    model.gaussians.mean.data = 30 * torch.eye(16).roll(shift, 0)[: len(model.tree)]
    model.gaussians.logvar.data.zero_()
    return model


@pytest.fixture(scope="module")
def model():
    return apart_model()


def test_the_route_runs_straight_through_every_kind_of_stop(model, tmp_path):
    saved, code = model.sample_style("dog", 2), torch.arange(16.0)
    save_styles(model, saved, tmp_path / "two.json")
    tiny.picture(1).save(reference := tmp_path / "husky.png")
    styles, labels = route(model, PHOTO, ["persian", str(reference), tmp_path / "two.json", code, PHOTO], 4, 3, False)
    stops = [model.sample_style("persian", seed=3), model.style_of(reference), saved, code[None], model.style_of(PHOTO)]
    assert torch.equal(styles[::4], torch.cat(stops))
    torch.testing.assert_close(styles[1], 0.75 * styles[0] + 0.25 * styles[4])
    assert labels[:5] == ["persian", "25%", "50%", "75%", "husky"]
    assert labels[8::4] == ["two 1", "two 2", "style", "reference"]


def test_one_stop_starts_from_the_image_and_a_repeated_node_changes_style(model):
    assert torch.equal(route(model, PHOTO, "dog", 2, 0, False).styles[:1], model.style_of(PHOTO))
    styles = route(model, PHOTO, ["bird", "bird"], 2, 0, True).styles
    assert len(styles) == 4
    assert not torch.equal(styles[0], styles[2])
    torch.testing.assert_close(styles[1], styles[3])


@pytest.mark.parametrize(
    ("stops", "steps", "message"),
    [
        (["brid"], 2, "did you mean 'bird'"),
        (["gone.jpg"], 2, "cannot read gone.jpg"),
        (["gone.json"], 2, "does not exist"),
        ([], 2, "at least one stop"),
        (["cat"], 0, "steps"),
        (["cat"], 10**9, "the limit is"),
        ([torch.zeros(3)], 2, r"shape \[N, 16\]"),
    ],
)
def test_bad_routes(model, stops, steps, message):
    with pytest.raises(InputError, match=message):
        route(model, PHOTO, stops, steps, None, False)


def test_saved_styles_come_back_exactly_and_warn_in_another_model(model, tmp_path, caplog):
    styles, file = model.sample_style("beagle", 3), tmp_path / "new/beagles.json"
    save_styles(model, styles, file)
    assert [entry["leaf"] for entry in json.loads(file.read_text())["styles"]] == ["dog/hound/beagle"] * 3
    assert torch.equal(load_styles(model, file), styles)
    assert not caplog.text
    load_styles(apart_model(shift=-1), file)
    assert "may be from another model" in caplog.text
    with pytest.raises(InputError, match="already exists"):
        save_styles(model, styles, file)


@pytest.mark.parametrize(
    "styles", [None, [], [[1]], [{"code": [1, 2]}], [{"code": ["a"] * 16}], [{"code": [1e39] * 16}]]
)
def test_a_wrong_style_file_is_named(model, tmp_path, styles):
    (tmp_path / "s.json").write_text(json.dumps({"format": "hitfast-styles", "version": 1, "styles": styles}))
    with pytest.raises(InputError, match=r"s\.json"):
        load_styles(model, tmp_path / "s.json")


def test_a_gif_has_every_frame_and_is_written_without_keeping_them(tmp_path):
    alive, most = weakref.WeakValueDictionary(), []

    def frames():
        for seed in range(12):
            most.append(len(alive))
            alive[seed] = frame = tiny.picture(seed)
            yield frame

    write_frames(frames(), [], tmp_path / "a.gif", fps=25)
    assert max(most) <= 2
    with Image.open(tmp_path / "a.gif") as gif:
        assert (gif.n_frames, gif.info["duration"], gif.info["loop"]) == (12, 40, 0)
        for seed, frame in enumerate(ImageSequence.Iterator(gif)):
            assert np.abs(np.asarray(frame.convert("RGB"), int) - np.asarray(tiny.picture(seed))).mean() < 8


def test_a_failure_leaves_the_earlier_file_whole(tmp_path):
    def frames():
        yield PHOTO
        raise KeyboardInterrupt

    (tmp_path / "a.gif").write_text("earlier")
    with pytest.raises(KeyboardInterrupt):
        write_frames(frames(), [], tmp_path / "a.gif", fps=25)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.parametrize(
    ("name", "frames", "message"),
    [("in.png", 2, "is an input"), ("a.mp4", 2, "must end in"), ("a.png", 65, "a strip holds"), ("", 2, "in use")],
)
def test_bad_destinations(tmp_path, name, frames, message):
    (tmp_path / "in.png").touch()
    with pytest.raises(InputError, match=message):
        check_destination(tmp_path / name, frames, 20, True, [tmp_path / "in.png"])
