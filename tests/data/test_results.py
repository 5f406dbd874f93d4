from pathlib import Path

import pytest

from hitfast import InputError
from hitfast.data.results import plan_results, write_png
from tests.tiny import picture


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def plan(files, inputs=None, out="out", label="dog", n=1, overwrite=False, protected=()):
    for file in map(Path, files):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    jobs = plan_results([*map(Path, inputs or files)], Path(out), label, n, protected=protected, overwrite=overwrite)
    return [str(path.relative_to(out)) for job in jobs for path in job.results]


def test_inputs_that_share_a_name_get_results_of_their_own():
    assert plan(["x/a.jpg", "y/a.jpg", "y/b.jpg"]) == ["x/a_dog.png", "y/a_dog.png", "b_dog.png"]
    assert plan(["a.jpg", "A.png"]) == ["a.jpg_dog.png", "A.png_dog.png"]
    assert plan([], ["x", "y", "x/../x/a.jpg"]) == ["x/a_dog.png", "y/a_dog.png", "b_dog.png"]
    with pytest.raises(InputError, match="same name"):
        plan(["c.jpg", "C.jpg"])


def test_a_folder_keeps_its_shape_and_its_results_are_not_inputs():
    files = ["in/a.jpg", "in/deep/a.jpg", "in/out/a_cat.png"]
    assert plan(files, ["in"], out="in/out") == ["a_dog.png", "deep/a_dog.png"]


def test_a_label_is_never_a_path():
    assert plan(["a.jpg"], label="../../x\n", n=10)[0] == "a_.._.._x__01.png"


def test_earlier_results_are_replaced_only_on_request():
    with pytest.raises(InputError, match=r"a_dog.png already exists.*--overwrite"):
        plan(["a.jpg", "out/a_dog.png"], ["a.jpg"])
    assert plan(["a.jpg"], overwrite=True) == ["a_dog.png"]
    with pytest.raises(FileExistsError):
        write_png(picture(), Path("out/a_dog.png"), replace=False)


def test_an_input_is_never_replaced():
    with pytest.raises(InputError, match="is an input"):
        plan(["in/a.jpg", "in/a_dog.png"], ["in"], out="in", overwrite=True)
    with pytest.raises(InputError, match="is an input"):
        plan([], ["in/a.jpg"], out="in", overwrite=True, protected=[Path("in/a_dog.png")])
