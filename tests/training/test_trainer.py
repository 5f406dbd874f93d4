import json
import os
import signal
import time

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils._python_dispatch import TorchDispatchMode

import hitfast
from hitfast import HITTrainer, InputError, ops
from hitfast.errors import TrainingDiverged
from hitfast.training import trainer as engine
from tests import tiny

RECIPES = pytest.mark.parametrize("recipe", [tiny.FAST, tiny.PAPER], ids=["fast", "paper"])


def logged(folder):
    return [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()[1:]]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def assert_same_state(a, b):
    torch.testing.assert_close(a.state.state_dict(), b.state.state_dict(), rtol=0, atol=0)


def test_a_run_folder_has_all_its_parts(tmp_path):
    tiny.trainer(tmp_path).fit(steps=3, progress=False)
    assert json.loads((tmp_path / "config.json").read_text())["version"] == 1
    assert [path.name for path in (tmp_path / "samples").iterdir()] == ["step-0000003.png"]
    last, event = logged(tmp_path)[-1], EventAccumulator(str(tmp_path)).Reload().Scalars("generator/image")[-1]
    assert {line["data_wait"] for line in logged(tmp_path)} == {0}
    assert last["step"] == event.step == 3
    assert last["generator/image"] == pytest.approx(event.value, rel=1e-4)


@RECIPES
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, recipe):
    data = tiny.write_tree(tmp_path / "data")
    whole = tiny.trainer(tmp_path / "whole", recipe, data, lr_halving_steps=2)
    whole.fit(steps=6, progress=False)
    tiny.trainer(tmp_path / "parts", recipe, data, lr_halving_steps=2).fit(steps=3, progress=False)
    resumed = HITTrainer(out=tmp_path / "parts", resume=True, device="cpu", stream=True)
    resumed.fit(steps=6, progress=False)
    assert_same_state(resumed, whole)


def test_the_log_shows_the_wait_for_a_streamed_batch(tmp_path):
    class Slow(list):
        def __getitem__(self, i):
            time.sleep(0.005)
            return super().__getitem__(i)

    trainer = tiny.trainer(tmp_path, data=Slow(tiny.dataset()), stream=True)
    trainer.fit(steps=1, progress=False)
    assert 0 < logged(tmp_path)[0]["data_wait"] < 1


def test_the_seed_alone_decides_a_run(tmp_path):
    outside = torch.get_rng_state()
    a, b, other = (tiny.trainer(tmp_path / name, seed=seed) for name, seed in [("a", 1), ("b", 1), ("c", 2)])
    losses = [trainer.step()["generator/image"] for trainer in (a, b, other)]
    assert losses[0] == losses[1] != losses[2]
    assert_same_state(a, b)
    assert torch.equal(outside, torch.get_rng_state())


def test_training_learns_to_rebuild_its_images(tmp_path):
    trainer = tiny.trainer(tmp_path, lr=2e-3, image_weight=20)
    losses = torch.stack([trainer.step()["generator/image"] for _ in range(60)])
    assert losses[-10:].mean() < 0.7 * losses[:3].mean()


def test_minutes_count_training_time_and_sheets_come_on_the_way(tmp_path, monkeypatch):
    trainer = tiny.trainer(tmp_path)
    clock = iter(range(0, 10**6, 10))  # each burst of steps takes ten seconds
    monkeypatch.setattr(engine, "perf_counter", lambda: next(clock))
    seen = []
    trainer.fit(minutes=1, callbacks=[seen.append], progress=False)
    assert [status.seconds for status in seen] == [0, 0, 10, 20, 30, 40, 50, 60]  # the first step of each kind is free
    assert [(status.fraction, status.seconds_left) for status in seen[4::3]] == [(0.5, 30), (1, 0)]
    assert seen[-1].images_per_second == 0.4
    assert min(path.name for path in (tmp_path / "samples").iterdir()) == "step-0000004.png"


@pytest.mark.parametrize("ending", [StopIteration, ZeroDivisionError, KeyboardInterrupt])
def test_a_run_that_ends_early_is_saved(tmp_path, ending):
    def stop(_status):
        if ending is not KeyboardInterrupt:
            raise ending
        os.kill(os.getpid(), signal.SIGINT)

    trainer, usual = tiny.trainer(tmp_path), signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        if ending is StopIteration:
            trainer.fit(callbacks=[stop], progress=False)
        else:
            with pytest.raises(ending):
                trainer.fit(callbacks=[stop], progress=False)
    finally:
        signal.signal(signal.SIGINT, usual)
    assert tiny.trainer(tmp_path, resume=True).steps == 1


def test_non_finite_steps_change_no_weight_and_end_the_run(tmp_path):
    trainer = tiny.trainer(tmp_path, ema_rate=1)
    trainer.fit(steps=1, progress=False)
    checkpoint, before = (
        trainer.run.checkpoint.read_bytes(),
        {k: v.clone() for k, v in trainer.state.state_dict().items()},
    )
    trainer.state["model"].generator.decoder.register_forward_hook(lambda *call: call[2] * torch.nan)
    with pytest.raises(TrainingDiverged, match="generator/image"):
        trainer.fit(steps=1000, progress=False)
    torch.testing.assert_close(trainer.state.state_dict(), before, rtol=0, atol=0)
    assert trainer.run.checkpoint.read_bytes() == checkpoint


def test_a_run_is_replaced_only_on_request_and_only_by_one_that_can_start(tmp_path):
    tiny.trainer(tmp_path).fit(steps=2, progress=False)
    (tmp_path / "notes.txt").write_text("mine")
    before = contents(tmp_path)
    for settings, message in [
        ({}, "already holds a run.*--resume.*--overwrite"),
        ({"overwrite": True, "data": "no/such/folder"}, "does not exist"),
        ({"overwrite": True, "resume": True}, "not both"),
        ({"resume": True, "size": 64}, "size is 32, not 64"),
        ({"resume": True, "data": tiny.dataset([*tiny.RAGGED, "fox"])}, "added or removed: fox"),
    ]:
        with pytest.raises(InputError, match=message):
            tiny.trainer(tmp_path, **settings)
    doomed = tiny.trainer(tmp_path, overwrite=True)
    doomed.state["model"].generator.decoder.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        doomed.fit(progress=False)
    assert contents(tmp_path) == before
    tiny.trainer(tmp_path, overwrite=True, seed=5).fit(steps=1, progress=False)
    assert hitfast.load(tmp_path).config.seed == 5
    assert [line["step"] for line in logged(tmp_path)] == [1]
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_folder_of_other_things_is_never_taken(tmp_path):
    for name in ("config.json", "model.safetensors", "checkpoint.safetensors"):
        (tmp_path / name).write_text("another program's")
    with pytest.raises(InputError, match="not a hitfast run"):
        tiny.trainer(tmp_path, overwrite=True)


def test_two_trainers_cannot_write_one_run(tmp_path):
    def intrude(_status):
        with pytest.raises(InputError, match="being written"):
            tiny.trainer(tmp_path, overwrite=True)

    first = tiny.trainer(tmp_path)
    first.fit(steps=1, callbacks=[intrude], progress=False)
    tiny.trainer(tmp_path, resume=True).fit(steps=2, progress=False)
    with pytest.raises(InputError, match="changed by another trainer"):
        first.save()


def test_a_resumed_run_reports_what_changed_and_remembers_it(tmp_path, caplog):
    tiny.trainer(tmp_path / "run", data=tiny.write_tree(tmp_path / "data")).fit(steps=1, progress=False)
    moved = (tmp_path / "data").rename(tmp_path / "moved")
    (moved / "bird/0.png").rename(moved / "bird/7.png")
    tiny.trainer(tmp_path / "run", data=moved, resume=True, batch_size=2, accumulate=2).fit(steps=2, progress=False)
    for change in (f"to {moved}", "batch_size, from 4 to 2", "accumulate, from 1 to 2", "renamed"):
        assert change in caplog.text
    caplog.clear()
    assert HITTrainer(out=tmp_path / "run", resume=True, device="cpu").config.accumulate == 2
    assert not caplog.text


@pytest.mark.parametrize(("limit", "last_step"), [({"steps": 7}, 7), ({"minutes": 1}, 10)])
def test_a_stopped_run_goes_on_to_its_limit_with_its_options(tmp_path, monkeypatch, limit, last_step):
    clock = iter(range(0, 10**6, 10))  # ten seconds a step, except the first of each kind in each trainer
    monkeypatch.setattr(engine, "perf_counter", lambda: next(clock))
    monkeypatch.setattr(HITTrainer, "default_minutes", 0.1)
    first = tiny.trainer(tmp_path, stream=True)
    first.option("score_every", 60, None)
    with pytest.raises(ZeroDivisionError):
        first.fit(**limit, callbacks=[lambda status: 1 / (status.step - 3)], progress=False)
    resumed = tiny.trainer(tmp_path, resume=True)
    assert (resumed.batches.streams, resumed.option("score_every", None, None)) == (True, 60)
    resumed.fit(progress=False)
    assert resumed.steps == last_step
    finished = tiny.trainer(tmp_path, resume=True, stream=False)
    finished.fit(progress=False)
    assert (finished.batches.streams, finished.seconds - resumed.seconds) == (False, 10)


def test_an_accumulated_step_is_one_update_on_the_mean_of_its_batches(tmp_path):
    trainer, gradients = tiny.trainer(tmp_path, accumulate=3, beta1=0, r1_gamma=0), []
    adam = trainer.state["critic_adam"]
    combine = adam.pool.combine
    adam.pool.combine = lambda found: gradients.append(found[0].float().clone()) or combine(found)
    trainer.step()
    assert len({gradient.sum().item() for gradient in gradients}) == 3
    state = trainer.state.state_dict()
    moment = next(tensor for name, tensor in state.items() if name.startswith("critic_adam") and name.endswith("avg"))
    torch.testing.assert_close(moment, sum(gradients) / 3)
    assert {tensor.item() for name, tensor in state.items() if name.endswith(("/step", "updates"))} == {1}


def test_no_padded_pool_is_channels_last(tmp_path):
    """Its gradient would be silently wrong on CUDA in torch 2.11 (pytorch/pytorch#188344)."""
    trainer, pools = tiny.trainer(tmp_path, tiny.PAPER), []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, _types, args=(), kwargs=None):
            if func is torch.ops.aten.avg_pool2d_backward.default:
                pools.append(args)
            return func(*args, **kwargs or {})

    with Watch():
        trainer.step()
    assert {x.is_contiguous() for _, x, _, _, padding, *_ in pools if any(padding)} == {True}


@RECIPES
def test_bfloat16_starts_as_float32_does(tmp_path, recipe):
    full, half = (
        tiny.trainer(tmp_path / precision, recipe, precision=precision).step() for precision in ("fp32", "bf16")
    )
    assert full != half
    torch.testing.assert_close(half, full, rtol=0.1, atol=0.03)


@RECIPES
def test_the_losses_follow_the_same_curves_with_the_kernels_on_and_off(tmp_path, recipe, kernel_device):
    def curves(name):
        trainer = tiny.trainer(tmp_path / name, recipe, device=kernel_device, precision="fp32", compile=False)
        return [trainer.step() for _ in range(4)]

    with ops.record_paths() as taken:
        with_kernels = curves("on")
    with ops.reference_only():
        torch.testing.assert_close(with_kernels, curves("off"), rtol=0.03, atol=0.01)
    assert {step.path for step in taken} == {"cuda", "triton"}
