"""Real processes under torchrun, on the loopback interface."""

import json
import os
import signal
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from hitfast import HITTrainer, InputError
from hitfast.training.distributed import GradientPool, World
from hitfast.training.graphs import StepRunner
from tests import tiny
from tests.training.test_graphs import pretend_cuda_graphs


def torchrun(processes, *arguments):
    place = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    command = [sys.executable, "-m", "torch.distributed.run", *place, f"--nproc-per-node={processes}", "-m"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    return subprocess.Popen([*command, *map(str, arguments)], env=environment, stderr=subprocess.PIPE, text=True)


def finish(process):
    try:
        said = process.communicate(timeout=180)[1]
    finally:
        process.terminate()
    return process.returncode, said


def test_two_processes_train_one_run(tmp_path):
    tiny.trainer(tmp_path / "grown", data=tiny.write_tree(tmp_path / "data")).fit(steps=1, progress=False)
    code, said = finish(torchrun(2, "tests.training.two_ranks", tmp_path))
    assert code == 0, said
    first, second = (load_file(tmp_path / f"rank-{rank}.safetensors") for rank in (0, 1))
    assert not torch.equal(first.pop("batch"), second.pop("batch"))
    assert not torch.equal(first.pop("rng"), second.pop("rng"))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert "processes, from 1 to 2" in said
    alone = HITTrainer(out=tmp_path / "whole", resume=True, device="cpu")
    torch.testing.assert_close(dict(alone.state.state_dict()), first, rtol=0, atol=0)
    alone.fit(steps=6, progress=False)


def test_sigterm_to_torchrun_saves_the_run(tmp_path):
    (tmp_path / "tiny.json").write_text(json.dumps(tiny.FAST))
    options = "--out", tmp_path / "run", "--config", tmp_path / "tiny.json", "--device", "cpu", "--stream"
    process = torchrun(2, "hitfast", "train", tiny.write_tree(tmp_path / "data"), *options)
    try:
        start = [process.stderr.readline()]
        while start[-1] and "images/s" not in start[-1]:
            start.append(process.stderr.readline())
        process.send_signal(signal.SIGTERM)
    finally:
        finish(process)
    assert sum("in each of 2 processes" in line for line in start) == 1, start
    assert len(list((tmp_path / "run").glob("events.out.*"))) == 1
    assert HITTrainer(out=tmp_path / "run", resume=True, device="cpu").steps >= 1


@pytest.mark.gpu
def test_nccl_runs_inside_the_graphs_and_shuts_down(tmp_path):
    (tmp_path / "tiny.json").write_text(json.dumps(tiny.FAST))
    options = "--config", tmp_path / "tiny.json", "--no-compile", "--stream", "--accumulate", 2, "--steps", 14
    code, said = finish(
        torchrun(1, "hitfast", "train", tiny.write_tree(tmp_path / "d"), "--out", tmp_path / "r", *options)
    )
    assert code == 0, said
    assert "destroy_process_group" not in said
    state = load_file(tmp_path / "r/checkpoint.safetensors")
    assert state["average.updates"] == 14
    assert all(tensor.isfinite().all() for tensor in state.values())


@pytest.mark.gpu
def test_a_replayed_graph_follows_a_new_seed():
    """Processes are seeded afresh for each step."""
    rng, noise = torch.Generator("cuda"), torch.empty(8, device="cuda")
    runner, draws = StepRunner(lambda _: noise.normal_(generator=rng), rng), []
    for seed in (1, 2, 3, 1, 2):
        rng.manual_seed(seed)
        runner(None)
        draws.append(noise.tolist())
    assert runner.is_warm(None)
    assert draws[3:] == draws[:2] != draws[1:3]


@pytest.fixture
def own_group(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def test_a_step_with_collectives_passes_its_check(tmp_path, monkeypatch, own_group):
    trainer = tiny.trainer(tmp_path / "run", r1_gamma=0.0)
    pretend_cuda_graphs(monkeypatch, trainer)
    for _ in range(2):
        trainer.step()
    (graph,) = trainer._runner._graphs.values()
    assert trainer._runner._overlap
    assert sum(op.namespace == "c10d" for op, *_ in graph.calls) == 2


def test_a_gpu_refuses_a_group_that_cannot_be_captured(own_group):
    with pytest.raises(InputError, match="NCCL"):
        World.join(torch.device("cuda:0"))


def test_a_pool_gives_the_mean_in_any_layout_and_forgets_a_bad_step():
    pool = GradientPool(batches=2)
    for poison in (torch.nan, 0):
        first, last = ([torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last), torch.randn(7)] for _ in "ab")
        first[1] += poison
        expected = [(a + b) / 2 for a, b in zip(first, last, strict=True)]
        pool.holding = True
        assert not pool.combine(first)
        pool.holding = False
        assert pool.combine(last)
        torch.testing.assert_close(last, expected, equal_nan=True)
