import json
import signal
import subprocess
import sys

import pytest
from PIL import Image

import hitfast
from hitfast.cli import main
from tests import tiny
from tests.real_data import real_data


@pytest.fixture
def hitfast_command(monkeypatch, capsys):
    """Runs the command in this process, and returns its exit code, output and messages."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["hitfast", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code, *capsys.readouterr()

    return run


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    data = tiny.write_tree(folder / "data", ["cat/white", "dog/white", "dog/[red]:smile:\x1b[0m"])
    tiny.trainer(folder / "run", data=data).fit(steps=1, progress=False)
    (folder / "tiny.toml").write_text("\n".join(f"{name} = {value!r}" for name, value in tiny.FAST.items()))
    tiny.picture(size=(70, 45)).save(folder / "photo.jpg")
    return folder


def test_help_does_not_wait_for_torch():
    result = subprocess.run([sys.executable, "-X", "importtime", "-m", "hitfast", "--help"], capture_output=True)
    assert b"translate" in result.stdout
    assert b"typer" in result.stderr
    assert b"torch" not in result.stderr


def test_train_then_resume(hitfast_command, project, tmp_path):
    code, _, said = hitfast_command(
        "train", project / "data", "--out", tmp_path, "--config", project / "tiny.toml", "--steps", 2
    )
    assert code == 0
    assert "images/s" in said
    assert "left" in said
    code, _, said = hitfast_command("train", "--out", tmp_path, "--resume", "--steps", 3)
    assert code == 0
    assert "Saved at step 3" in said
    assert "it has 3 already" in hitfast_command("train", "--out", tmp_path, "--resume", "--steps", 2)[2]


def test_inspect_prints_the_counts_and_every_problem(hitfast_command, tmp_path):
    tiny.write_tree(tmp_path, ["train/cat/柴", "train/\x1b[2J", "val/cat/柴"], each=8)
    (tmp_path / "train/\x1b[2J/0.png").write_text("broken")
    (tmp_path / "train/cat/柴/raw.cr2").touch()
    code, printed, _ = hitfast_command("inspect", tmp_path)
    assert code == 0
    assert printed.splitlines()[1:5] == [
        "root                15          8",
        "├── \\x1b[2J          7          0",
        "└── cat              8          8",
        "    └── 柴           8          8",
    ]
    assert "\x1b" not in printed
    assert all(problem in printed for problem in ("0.png: it is not an image", "raw.cr2", "has 7"))
    report = json.loads(hitfast_command("inspect", tmp_path, "--json")[1])
    assert report["nodes"][-1] == {"path": "/cat/柴", "leaf": True, "train": 8, "held_out": 8}
    assert (report["split"], len(report["problems"]), len(report["other_files"])) == ("given", 2, 1)


def test_inspect_lists_the_problems_of_a_set_that_cannot_train(hitfast_command, tmp_path):
    (tiny.write_tree(tmp_path, ["cat", "dog"], each=1) / "dog/0.png").write_text("broken")
    code, printed, said = hitfast_command("inspect", tmp_path, "--json")
    report = json.loads(printed)
    assert code == 1
    assert "at least two categories" in report["error"] in said
    assert "0.png" in report["problems"][0]


def test_sigterm_saves_the_run(project, tmp_path):
    arguments = ["train", project / "data", "--out", tmp_path, "--config", project / "tiny.toml"]
    with subprocess.Popen([sys.executable, "-m", "hitfast", *arguments], stderr=subprocess.PIPE) as process:
        assert any(b"images/s" in line for line in process.stderr)
        process.terminate()
        assert process.wait(60) == -signal.SIGTERM
        assert b"--resume goes on" in process.stderr.read()
    assert hitfast.HITTrainer(out=tmp_path, resume=True).steps >= 1


def test_translate_gives_what_the_python_call_gives(hitfast_command, project, tmp_path):
    photo, reference, model = project / "photo.jpg", project / "data/cat/white/0.png", hitfast.load(project / "run")
    start = ["translate", project / "run", photo, "--out", tmp_path]
    _, written, _ = hitfast_command(*start, project / "data", "--to", "dog", "-n", 2, "--seed", 7)
    assert len(written.splitlines()) == 14
    assert (tmp_path / "cat/white/0_dog_2.png").exists()
    results = [Image.open(tmp_path / f"photo_dog_{k}.png").tobytes() for k in (1, 2)]
    assert results == [image.tobytes() for image in model.translate(photo, to="dog", n=2, seed=7)]
    assert hitfast_command(*start, "--like", reference, "--native")[0] == 0
    (expected,) = model.translate(photo, like=reference, native=True)
    assert Image.open(tmp_path / "photo_like-0.png").tobytes() == expected.tobytes()


def test_one_bad_file_does_not_stop_the_others(hitfast_command, project, tmp_path):
    (tmp_path / "bad.jpg").touch()
    inputs = tmp_path / "bad.jpg", project / "photo.jpg"
    code, _, said = hitfast_command("translate", project / "run", *inputs, "--to", "cat", "--out", tmp_path / "out")
    assert code == 1
    assert "bad.jpg" in said
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["photo_cat.png"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("translate run photo.jpg --to fox --out o", "choose from root, cat, dog, white, [red]:smile:\\x1b[0m"),
        ("translate run photo.jpg --to white --out o", "ambiguous; choose from cat/white, dog/white"),
        ("translate run photo.jpg --out o", "either --to CATEGORY or --like IMAGE"),
        ("translate run gone.jpg --to cat --out o", "gone.jpg does not exist"),
        ("translate run photo.jpg --like gone.jpg --out o", "no file gone.jpg; a category goes in --to"),
        ("translate photo.jpg run --to cat --out o", "give the folder of a training run"),
        ("translate data photo.jpg --to cat --out o", "data has no model.safetensors"),
        ("translate run photo.jpg --to cat --out photo.jpg", "takes a folder"),
        ("translate run photo.jpg --to cat --out photo.jpg/o", "photo.jpg is a file, not a folder"),
        ("train gone --out photo.jpg/o", "photo.jpg is a file, not a folder"),
        ("translate run photo.jpg --to cat --out o --device tpu", "no device 'tpu' here; choose from cpu"),
        ("translate run photo.jpg --to cat --out o --device 99", "no device 'cuda:99' here"),
        ("train gone --out o", "gone does not exist"),
        ("train --out o", "give the data"),
        ("train data/cat --out o", "at least two categories"),
        ("train data --out run", "already holds a run"),
        ("train data --out data --overwrite", "not a hitfast run"),
        ("train data --out o --resume", "no checkpoint"),
        ("train data --out o --recipe slow", "one of fast, paper"),
        ("train data --out run --overwrite --minutes 0", "minutes must be"),
        ("train data --out o --backbone ./gone", "--backbone none"),
        ("train data --out o --loader fast", "one of auto, dali, pillow"),
        ("train photo.jpg --out o", "is one image"),
        ("inspect data --held-out 10", "from 0 to 0.9"),
        ("inspect run/model.safetensors", "not text"),
        ("demo --out data", "new or empty folder"),
        ("bench everything", "choose from ops, step, translate, data"),
        ("bench --chart photo.jpg", "a new .png or .svg file"),
    ],
)
def test_a_mistake_gets_one_line(hitfast_command, project, monkeypatch, arguments, message):
    monkeypatch.chdir(project)
    code, _, said = hitfast_command(*arguments.split())
    assert code == 1
    assert message in said
    assert said.count("\n") == 1
    assert not (project / "o").exists()


def test_demo_never_reuses_a_folder(hitfast_command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs/demo").mkdir(parents=True)
    code, written, _ = hitfast_command("demo", "--minutes", 0.001)
    assert code == 0
    assert "runs/demo-2/sheet.png" in written
    assert Image.open("runs/demo-2/sheet.png").width > 900


def test_defaults_on_real_photographs(hitfast_command, tmp_path):
    """Downloads the default backbone."""
    pets = real_data("pets-heads")
    photo = next((pets / "test/cat/siamese").iterdir())
    assert hitfast_command("train", pets, "--out", tmp_path / "run", "--steps", 2)[0] == 0
    code, written, _ = hitfast_command("translate", tmp_path / "run", photo, "--to", "samoyed", "--out", tmp_path)
    assert code == 0
    assert Image.open(written.strip()).size == (128, 128)


def test_doctor_lists_every_op_and_fails_on_a_wrong_one(hitfast_command, monkeypatch):
    code, report, _ = hitfast_command("doctor")
    assert code == 0
    assert all(f"\n{name} " in report for name in ("torch", "adain", "divergence_loss", "entropy_loss"))
    monkeypatch.setattr("hitfast.ops.diagnose", lambda _: [hitfast.ops.Diagnosis("adain", "cuda", "", 0.5, False)])
    code, report, said = hitfast_command("doctor")
    assert code == 1
    assert "FAILED" in report
    assert "adain" in said


def test_doctor_explains_a_torchvision_that_does_not_match_torch(hitfast_command, monkeypatch, tmp_path):
    (tmp_path / "timm.py").write_text("raise RuntimeError('operator torchvision::nms does not exist')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "timm", raising=False)
    monkeypatch.setattr("hitfast.ops.diagnose", lambda _: [])
    code, _, said = hitfast_command("doctor")
    assert code == 1
    assert "install torch and torchvision together" in said


def test_bench_prints_json(hitfast_command):
    code, printed, _ = hitfast_command("bench", "translate", "--case", "1x128", "--against", "eager", "--json")
    assert code == 0
    (result,) = json.loads(printed)["results"]
    assert (result["case"], list(result["timings"])) == ("translate 1x128", ["hitfast", "eager"])
