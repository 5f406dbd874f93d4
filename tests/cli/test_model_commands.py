"""The commands that take a trained run."""

import json
import zipfile
from pathlib import Path

import pytest
from PIL import Image

import hitfast
from tests import tiny, tiny_networks
from tests.cli.test_commands import hitfast_command  # noqa: F401

pytestmark = pytest.mark.usefixtures("in_project")


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    data = tiny.write_tree(folder / "data", ["cat/white", "dog/white", "dog/$[red]$\x1b[0m"], each=4)
    tiny.trainer(folder / "run", data=data).fit(steps=2, progress=False)
    tiny.picture(size=(900, 600)).save(folder / "photo.jpg")
    tiny_networks.write_dino(folder / "dino")
    return folder


@pytest.fixture
def in_project(project, monkeypatch):
    monkeypatch.chdir(project)
    monkeypatch.setenv("XDG_CACHE_HOME", str(project / "cache"))


@pytest.fixture
def command(request):
    def run(line):
        code, printed, said = request.getfixturevalue("hitfast_command")(*line.split())
        assert code == 0, said
        assert "\x1b" not in printed + said
        return printed

    return run


def test_evaluate_prints_what_the_method_returns(command):
    line = "evaluate run data --samples 12 --dino dino --skip fid,diversity --skip like"
    report = hitfast.load("run").evaluate("data", samples=12, dino="dino", skip=["fid", "diversity", "like"])
    assert command(line) == f"{report}\n"
    scores = json.loads(command(f"{line.replace('run data', 'run')} --json"))["scores"]
    assert scores == pytest.approx(report.scores, rel=1e-6)


def test_saved_styles_give_the_translations_of_their_seed(command):
    command("style run --to dog -n 2 --seed 5 --out dogs.json")
    files = command("translate run photo.jpg --like dogs.json --out out").split()
    expected = hitfast.load("run").translate("photo.jpg", "dog", n=2, seed=5)
    assert [Image.open(file).tobytes() for file in files] == [picture.tobytes() for picture in expected]


def test_interpolate_writes_a_strip_an_animation_or_frames(command):
    line = "interpolate run photo.jpg --to cat --like photo.jpg --to dog --steps 2 --seed 1"
    assert command(line) == "photo_interpolated.png\n"
    assert Image.open("photo_interpolated.png").width == 5 * 258 - 2
    command(f"{line} --loop --out a.gif")
    assert Image.open("a.gif").n_frames == 6
    command(f"{line} --out frames")
    expected = hitfast.load("run").interpolate("photo.jpg", ["cat", "photo.jpg", "dog"], 2, seed=1)
    for file, frame in zip(sorted(Path("frames").iterdir()), expected, strict=True):
        assert Image.open(file).size == frame.size == (900, 600)


def test_plot_finds_a_photograph_in_the_runs_data(command):
    files = command("plot run").split()
    assert [Path(file).stem for file in files] == ["gaussians", "divergences", "losses", "levels"]
    assert all(Image.open(file).width > 300 for file in files)


@pytest.mark.parametrize("recipe", ["fast", "paper"])
def test_a_run_of_format_1_can_be_extended(command, recipe):
    with zipfile.ZipFile(Path(__file__).parents[1] / f"fixtures/format-1/{recipe}-run.zip") as archive:
        archive.extractall(recipe)
    run = next(Path(recipe).rglob("checkpoint.safetensors")).parent
    data = tiny.write_tree(Path(f"{recipe}-data"), [*json.loads((run / "config.json").read_text())["leaves"], "fox"])
    command(f"extend {run} {data} --out {recipe}-more --steps 1")
    assert "fox" in hitfast.load(f"{recipe}-more").tree.leaf_paths


def test_training_scores_and_keeps_the_best(command):
    command("train data --out scored --config run/config.json --steps 2 --score-every 60 --dino dino")
    assert "score/source_match" in Path("scored/log.jsonl").read_text()
    assert hitfast.load("scored/best.safetensors").tree == hitfast.load("run").tree
