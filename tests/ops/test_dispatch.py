"""Seeing and steering the path, the first-use self-check, and the binding's guards."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from hitfast import ops
from hitfast.ops import dispatch, norm_plan
from hitfast.ops.launch import launch
from tests.conftest import kernels_on
from tests.host_shim.build import ROOT
from tests.ops.norm_cases import ALL_KERNELS, draw

NORMS = ("adain", "instance_norm", "sample_norm")


@pytest.fixture
def first_use(monkeypatch):
    """The norms, alone and as yet unused."""
    monkeypatch.setattr(dispatch, "_warned", set())
    for name in list(dispatch.OPS):
        if name in NORMS:
            monkeypatch.setattr(dispatch.OPS[name], "verdicts", {})
        else:
            monkeypatch.delitem(dispatch.OPS, name)


def test_paths_are_recorded_from_any_thread(kernel_device):
    x = draw(2, 4, 5, 5, device=kernel_device).requires_grad_()
    with ops.record_paths() as paths, ThreadPoolExecutor(1) as other:
        other.submit(ops.instance_norm(x).sum().backward).result()
        with ops.reference_only():
            ops.sample_norm(x)
    assert paths == [
        ("instance_norm", "cuda", ""),
        ("instance_norm backward", "cuda", ""),
        ("sample_norm", "reference", "kernels are switched off"),
    ]


def test_strict_names_the_op_and_the_reason():
    with ops.strict(), pytest.raises(ops.FallbackError, match=r"instance_norm .* no kernel for torch\.float64"):
        ops.instance_norm(torch.ones(1, 2, 3, dtype=torch.float64))


def test_other_devices_take_the_reference():
    with ops.record_paths() as paths:
        assert ops.instance_norm(torch.empty(1, 2, 4, 4, device="meta"), pad=1).shape == (1, 2, 6, 6)
    assert paths == [("instance_norm", "reference", "it has no kernel for meta tensors")]


@pytest.mark.usefixtures("first_use")
def test_the_self_check_leaves_no_trace(kernel_device):
    x = draw(2, 4, 5, 5, device=kernel_device)
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast(x.device.type, torch.bfloat16), ops.record_paths() as paths:
        ops.instance_norm(x)
    assert paths == [("instance_norm", "cuda", "")]
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.usefixtures("first_use")
@pytest.mark.parametrize("fault", ["forward", "backward", "launch"])
def test_a_faulty_kernel_is_set_aside(kernel_device, monkeypatch, fault):
    def faulty_launch(name, x, gamma, beta, residual, grad, out, *rest):
        if fault == "launch":
            raise RuntimeError("CUDA error: no kernel image")
        launch(name, x, gamma, beta, residual, grad, out, *rest)
        if (grad is None) == (fault == "forward"):
            out[:, :, -1] = 0

    monkeypatch.setattr(norm_plan, "launch", faulty_launch)
    x = draw(2, 4, 5, 5, device=kernel_device)
    with ops.strict(False), pytest.warns(ops.FallbackWarning, match="failed its self-check") as warned:
        outputs = [ops.instance_norm(x), ops.instance_norm(x)]
    assert len(warned) == 1
    assert_close(outputs, [F.instance_norm(x)] * 2)
    with pytest.raises(ops.FallbackError, match="failed its self-check"):
        ops.instance_norm(x)
    with pytest.warns(ops.FallbackWarning):
        assert {(row.path, row.ok) for row in ops.diagnose(kernel_device)} == {("reference", False)}


@pytest.mark.usefixtures("first_use")
@pytest.mark.parametrize(
    ("backend", "driver", "message"), [("h100", "12040", "supports CUDA 12.4"), ("t4", "13000", "sm_75")]
)
def test_an_old_driver_or_gpu_is_said_once(monkeypatch, backend, driver, message):
    monkeypatch.setenv("HITFAST_SHIM_DRIVER", driver)
    x = torch.randn(2, 4, 5, 5)
    with kernels_on(backend), ops.strict(False), pytest.warns(ops.FallbackWarning, match=message) as warned:
        outputs = [ops.instance_norm(x), ops.adain(x, None, None)]
    assert len(warned) == 1
    assert_close(outputs, [F.instance_norm(x)] * 2)


@pytest.mark.gpu
@pytest.mark.usefixtures("first_use")
def test_first_use_during_graph_capture_takes_the_reference_just_then():
    x, graph = torch.randn(2, 4, 5, 5, device="cuda"), torch.cuda.CUDAGraph()
    with ops.strict(False), ops.record_paths() as paths:
        with torch.cuda.graph(graph):
            captured = ops.instance_norm(x)
        graph.replay()
        assert_close(captured, ops.instance_norm(x))
    assert [step.path for step in paths] == ["reference", "cuda"]


@ALL_KERNELS
@pytest.mark.usefixtures("first_use")
def test_diagnose_measures_each_op(kernel_device, request):
    rows = ops.diagnose(kernel_device)
    path = "cpu" if request.node.callspec.params["kernel_device"] == "cpu" else "cuda"
    assert [(row.op, row.path, row.ok) for row in rows] == [(name, path, True) for name in NORMS]
    assert all(0 < row.error < 0.01 for row in rows)


@ALL_KERNELS
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"out": lambda t: t.half()}, "share a dtype"),
        ({"out": lambda t: t[:, :3]}, "wrong shape"),
        ({"out": lambda t: t.mT}, "share a layout"),
        ({"gamma": lambda t: t.long()}, "wrong dtype"),
        ({"gamma": lambda t: t.to("meta")}, "meta"),
        ({"statistics": lambda t: t.mT}, "not contiguous"),
        ({"statistics": lambda t: t.new_empty(33)[1:].view(2, 4, 4)}, "not aligned"),
    ],
)
def test_the_binding_refuses_a_tensor_it_cannot_use(kernel_device, change, message):
    shapes = {"x": (2, 4, 6, 6), "gamma": (4,), "out": (2, 4, 6, 6), "statistics": (2, 4, 4)}
    x, gamma, out, statistics = (
        change.get(name, torch.clone)(draw(*shapes[name], device=kernel_device)) for name in shapes
    )
    options = (False, False, 1e-5, False, 0, 0.0, 1.0, 0, True)
    with pytest.raises((ValueError, RuntimeError), match=message):
        launch("norm", x, gamma, None, None, None, out, statistics, None, None, None, *options)


def test_environment_switches_and_a_light_import():
    program = """
import sys, torch
before = set(sys.modules)
from hitfast import ops
ops.instance_norm(torch.ones(1, 2, 3))
print(*sorted({"triton", "torch._dynamo", "timm", "PIL", "sympy"} & set(sys.modules) - before), end="")
ops.instance_norm(torch.ones(1, 2, 3).double())
"""
    switches = {"HITFAST_STRICT": "1", "HITFAST_LOG_PATHS": "1"}
    run = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, env=os.environ | switches, capture_output=True, text=True
    )
    assert run.stdout == ""
    assert "hitfast: instance_norm -> cpu" in run.stderr
    assert "FallbackError: instance_norm would take its PyTorch reference" in run.stderr


def test_samples_are_right_under_a_default_of_float64():
    torch.set_default_dtype(torch.float64)
    try:
        assert all(row.ok for row in ops.diagnose("cpu"))
    finally:
        torch.set_default_dtype(torch.float32)
