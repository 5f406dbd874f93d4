"""A run meets real faults: a killed process, a full disk, damaged files, vanishing data, too little memory."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import hitfast
from hitfast import HITTrainer, InputError
from hitfast.errors import TrainingDiverged
from hitfast.training import trainer as engine
from hitfast.training.interrupts import deferred_interrupts
from tests import tiny

KILLED_WHILE_SAVING = """
import os, signal, sys
from tests import tiny

trainer = tiny.trainer(sys.argv[1], resume=True)
os.fsync = lambda file: (os.ftruncate(file, 5000), os.kill(os.getpid(), signal.SIGKILL))
trainer.run.begin = lambda: None
trainer.step()
trainer.save()
"""


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    tiny.trainer(folder := tmp_path_factory.mktemp("run")).fit(steps=1, progress=False)
    return folder


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def test_a_kill_during_a_save_leaves_the_previous_checkpoint_and_no_lock(run):
    assert subprocess.run([sys.executable, "-c", KILLED_WHILE_SAVING, run]).returncode == -signal.SIGKILL
    assert (run / ".checkpoint.safetensors.partial").stat().st_size == 5000
    trainer = tiny.trainer(run, resume=True)
    assert trainer.steps == 1
    trainer.fit(steps=2, progress=False)
    assert not list(run.glob("*.partial"))


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_leaves_the_previous_checkpoint(run):
    trainer = tiny.trainer(run, resume=True)
    (run / ".checkpoint.safetensors.partial").symlink_to("/dev/full")
    with pytest.raises(OSError, match=r"No space left.*/checkpoint\.safetensors"):
        trainer.fit(steps=2, progress=False)
    assert tiny.trainer(run, resume=True).steps == 1
    trainer.save()
    assert tiny.trainer(run, resume=True).steps == 2


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("checkpoint.safetensors", lambda b: b[:-1000], "damaged"),
        ("checkpoint.safetensors", lambda b: b"", "damaged"),
        ("checkpoint.safetensors", lambda b: b[:-90000] + bytes([b[-90000] ^ 1]) + b[-89999:], "checksum"),
        ("checkpoint.safetensors", lambda b: b.replace(b'version\\": 1', b'version\\": 2'), "upgrade hitfast"),
        ("model.safetensors", lambda b: b[:-4096] + bytes(4096), "checksum"),
        ("config.json", lambda b: b[:100], "damaged"),
        ("config.json", lambda b: b.replace(b'"leaves":', b'"leafs":'), "damaged: it has no 'leaves'"),
    ],
)
def test_a_damaged_or_newer_file_is_named(run, name, damage, message):
    (run / name).write_bytes(damage((run / name).read_bytes()))
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        hitfast.load(run) if name.startswith("model") else tiny.trainer(run, resume=True)


def test_resuming_drops_log_lines_that_the_checkpoint_does_not_cover(run):
    with (run / "log.jsonl").open("a") as log:
        log.write('{"step": 7}\n\0\0\0\n{"step": 8, "sec')
    tiny.trainer(run, resume=True).fit(steps=2, progress=False)
    assert [json.loads(line).get("step") for line in (run / "log.jsonl").read_text().splitlines()] == [None, 1, 2]


@pytest.mark.parametrize("recipe", ["fast", "paper"])
def test_runs_of_format_1_resume_whole(tmp_path, recipe, caplog):
    """The fixtures must never be written again: they stand for the files that users have."""
    shutil.unpack_archive(Path(__file__).parents[1] / f"fixtures/format-1/{recipe}-run.zip", tmp_path)
    stored = {name: tensor.clone() for name, tensor in load_file(tmp_path / "checkpoint.safetensors").items()}
    trainer = HITTrainer(tiny.dataset(), tmp_path, resume=True, device="cpu")
    assert (trainer.steps, trainer.config.held_out, caplog.text) == (4, 0, "")
    restored = {name: value for name, value in trainer.state.state_dict().items() if "structure_gain" not in name}
    torch.testing.assert_close(restored | {"rng.cpu": trainer.rng.get_state()}, stored, rtol=0, atol=0)
    trainer.fit(steps=5, progress=False)
    assert not trainer._skipped


def test_a_run_whose_data_vanishes_is_saved_and_stops(tmp_path):
    trainer = tiny.trainer(tmp_path / "run", data=tiny.write_tree(tmp_path / "data"), stream=True, batch_size=64)
    trainer.step()
    (tmp_path / "data").rename(tmp_path / "moved")
    with pytest.raises(InputError, match=r"no longer be read.*--resume"):
        trainer.fit(steps=100, progress=False)
    assert 1 < tiny.trainer(tmp_path / "run", data=tmp_path / "moved", resume=True, batch_size=64).steps < 100


@pytest.mark.parametrize("steps", [100, 5])
def test_no_checkpoint_is_written_while_steps_are_being_skipped(run, monkeypatch, steps):
    monkeypatch.setattr(engine, "_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(engine, "_REPORT_SECONDS", 0)
    trainer = tiny.trainer(run, resume=True)

    def spoil(status):
        if status.step == 2:
            with torch.no_grad():
                next(trainer.state["model"].generator.parameters()).fill_(torch.inf)

    with pytest.raises(TrainingDiverged):
        trainer.fit(steps=steps, callbacks=[spoil], progress=False)
    assert tiny.trainer(run, resume=True).steps == 2


def test_a_lone_best_model_is_not_replaced_unasked(run):
    (run / "model.safetensors").rename(run / "best.safetensors")
    (run / "checkpoint.safetensors").unlink()
    with pytest.raises(InputError, match="already holds a run"):
        tiny.trainer(run)


def test_running_out_of_memory_names_the_remedy_and_writes_nothing(tmp_path):
    trainer = tiny.trainer(tmp_path)
    trainer.state["model"].generator.decoder.register_forward_hook(lambda *_: torch.empty(2**58))
    with pytest.raises(torch.OutOfMemoryError, match="--batch-size 2 --accumulate 2"):
        trainer.fit(progress=False)
    assert not list(tmp_path.glob("[!.]*"))


def test_a_repeated_sigterm_waits_but_a_second_ctrl_c_does_not():
    handled = []
    usual = {n: signal.signal(n, lambda n, _: handled.append(n)) for n in (signal.SIGTERM, signal.SIGINT)}
    try:
        with deferred_interrupts() as interrupted:
            for number in (signal.SIGTERM, signal.SIGTERM, signal.SIGINT, signal.SIGINT):
                signal.raise_signal(number)
            assert interrupted()
            assert handled == [signal.SIGINT]
        assert handled == [signal.SIGINT, signal.SIGTERM]
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)
