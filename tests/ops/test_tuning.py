"""The choice between the grouped convolution's kernel and cuDNN, on a clock that the test sets."""

from contextlib import nullcontext

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from hitfast import ops
from hitfast.ops import dispatch, tuning
from tests.ops import operator_contract as contract
from tests.ops.operator_contract import deterministic_algorithms
from tests.ops.test_bottlenext import draw as draw_block
from tests.ops.test_grouped_conv import REFLECTED, draw

SHAPE = 1, 16, 3, 4


class Clock(TorchDispatchMode):
    """Runs the work, and tells from its ops whose time to give."""

    def __init__(self):
        super().__init__()
        self.seconds, self.readings = {"kernel": [], "cudnn": []}, []

    def set(self, kernel, cudnn):
        """Each a list of readings, of which the last repeats."""
        self.seconds = {"kernel": kernel, "cudnn": cudnn}

    def __torch_dispatch__(self, func, _types, args=(), kwargs=None):
        self.readings[-1].add(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))

    def read(self, work, _device):
        self.readings.append(set())
        with self:
            work()
        left = self.seconds["cudnn" if "convolution" in self.readings[-1] else "kernel"]
        return left.pop(0) if len(left) > 1 else left[0]


@pytest.fixture
def clock(kernel_device, monkeypatch):
    clock = Clock()
    clock.set([2.0], [1.0])
    monkeypatch.setitem(tuning.CLOCKS, kernel_device.type, clock.read)
    monkeypatch.setattr(tuning, "_kernel_lost", {})
    with ops.strict(False):
        yield clock


def path_of(*inputs, call=REFLECTED):
    with ops.record_paths() as taken:
        call(*inputs)
    [step] = [step for step in taken if step.op == "grouped_conv2d"]
    return step.reason or step.path


LOST = "cuDNN was faster on this shape"


@pytest.mark.parametrize(
    ("kernel", "cudnn", "path"),
    [([1.0], [2.0], "cuda"), ([2.0], [1.0], LOST), ([1.01], [1.0], "cuda"), ([2.0], [50.0, 1.0], LOST)],
    ids=["faster", "slower", "level", "slower-once-cudnn-is-warm"],
)
def test_the_faster_one_runs_and_is_timed_once(kernel_device, clock, kernel, cudnn, path):
    clock.set(list(kernel), list(cudnn))
    inputs = draw(SHAPE, 4, kernel_device)
    assert path_of(*inputs) == path
    readings = len(clock.readings)
    assert path_of(*inputs) == path
    assert len(clock.readings) == readings
    contract.assert_matches_float64(REFLECTED, inputs, slack=2)


def test_each_shape_mode_and_set_of_gradients_is_timed_by_itself(kernel_device, clock):
    x, weight, _ = draw(SHAPE, 4, kernel_device)
    assert path_of(x, weight) == LOST
    assert not any("convolution_backward" in reading for reading in clock.readings)
    clock.set([1.0], [2.0])
    assert path_of(x[:, :, :2], weight) == path_of(x, weight, call=ops.grouped_conv2d) == "cuda"
    assert path_of(x, weight.requires_grad_()) == "cuda"
    assert "convolution_backward" in clock.readings[-1]
    assert "grouped_conv2d_backward" in clock.readings[-2]
    assert weight.grad is None
    with torch.no_grad():
        assert path_of(x, weight) == LOST


@pytest.mark.parametrize(
    "setting", [ops.strict, deterministic_algorithms, lambda: torch.backends.cudnn.flags(True, deterministic=True)]
)
def test_settings_under_which_no_timing_decides(kernel_device, clock, setting):
    inputs = draw(SHAPE, 4, kernel_device)
    with setting():
        assert path_of(*inputs) == "cuda"
    assert not clock.readings
    assert path_of(*inputs) == LOST
    with setting():
        assert path_of(*inputs) == "cuda"


@pytest.mark.parametrize("recorder", ["capture", "dispatch mode"])
def test_while_ops_are_recorded_only_an_earlier_timing_decides(kernel_device, clock, monkeypatch, recorder):
    inputs = draw(SHAPE, 4, kernel_device)
    dispatch.OPS["grouped_conv2d"].verdict(inputs[0].device)

    def recorded_path():
        with monkeypatch.context() as patch, nullcontext() if recorder == "capture" else FlopCounterMode(display=False):
            patch.setattr(tuning, "is_capturing", lambda _: recorder == "capture")
            return path_of(*inputs)

    assert recorded_path() == "cuda"
    assert not clock.readings
    assert path_of(*inputs) == recorded_path() == LOST


def test_the_compiler_and_diagnose_get_the_kernel(kernel_device, clock, monkeypatch):
    torch.compiler.reset()
    compiled = torch.compile(REFLECTED, fullgraph=True, backend="eager")
    assert path_of(*draw(SHAPE, 4, kernel_device), call=compiled) == "cuda"
    monkeypatch.setattr(dispatch, "OPS", {"grouped_conv2d": dispatch.OPS["grouped_conv2d"]})
    assert [row.path for row in ops.diagnose(kernel_device)] == ["cuda"]
    assert not clock.readings


def test_autocast_and_inference_mode_can_be_timed(kernel_device, clock):
    with torch.inference_mode(), torch.autocast(kernel_device.type, torch.bfloat16):
        assert path_of(*draw(SHAPE, 4, kernel_device, torch.float32)) == LOST


def test_running_out_of_memory_while_timing_keeps_the_kernel(kernel_device, clock, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setitem(tuning.CLOCKS, kernel_device.type, exhausted)
    assert path_of(*draw(SHAPE, 4, kernel_device)) == "cuda"


def test_bottlenext_follows_the_choice(kernel_device, clock):
    with ops.record_paths() as taken:
        contract.assert_matches_float64(ops.bottlenext, draw_block(kernel_device), slack=100)
    assert ("bottlenext", "reference", LOST) in taken


@pytest.mark.gpu
def test_on_the_real_clock_a_graph_replays_what_ran_before_it():
    with ops.strict(False):
        contract.assert_matches_float64(REFLECTED, inputs := draw((2, 64, 24, 24), 8, "cuda"), slack=2)
        before, graph = REFLECTED(*inputs), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            replayed = REFLECTED(*inputs)
    graph.replay()
    assert torch.equal(replayed, before)
