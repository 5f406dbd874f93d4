"""Forward plus backward of each op against eager PyTorch, on shapes that no kernel was tuned for."""

import pytest
import torch

from hitfast.bench import op_cases
from hitfast.bench.op_cases import Format
from hitfast.bench.timing import synchronize

SHAPES = [(1, 3, 512), (1, 64, 257), (2, 37, 91), (5, 96, 33), (64, 32, 14), (16, 512, 7), (1, 2048, 8), (64, 256, 64)]
IMAGE_OPS = {"adain": 1, "resblock": 1, "upsample_conv": 1, "grouped_conv": 8, "bottlenext": 32}  # channels' divisor
TREES = [(2, 1), (3, 4), (7, 31), (32, 64)]
VARIANTS = pytest.mark.parametrize("variant", ["hitfast", "eager"])
CPU_FLOP, CPU_BYTES = 2e10, 2e8  # beyond these, a CPU takes seconds for a call


def timed(benchmark, case, function, device):
    work = case.forward_and_backward(function)

    def finished():
        results = work()
        synchronize(device)
        return results

    finished()
    assert all(result.isfinite().all() for result in benchmark(finished))
    return finished


def compare(benchmark, case, variant, device):
    if device.type == "cpu" and ((case.flop or 0) > CPU_FLOP or (case.bytes or 0) > CPU_BYTES):
        pytest.skip("too large for a CPU")
    benchmark.group, benchmark.extra_info["variant"] = case.name, variant
    timed(benchmark, case, case.ours if variant == "hitfast" else case.baselines()[""], device)


@VARIANTS
@pytest.mark.parametrize("channels_last", [True, False], ids=["nhwc", "nchw"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize(
    ("op", "shape"),
    [(op, shape) for op, divisor in IMAGE_OPS.items() for shape in SHAPES if shape[1] % divisor == 0],
    ids=str,
)
def test_image_op(benchmark, device, op, shape, dtype, channels_last, variant):
    if device.type == "cpu" and dtype != "float32" and op != "adain":
        pytest.skip("most CPUs only emulate half-precision convolutions")
    compare(
        benchmark, getattr(op_cases, op)(Format(device, getattr(torch, dtype), channels_last), *shape), variant, device
    )


@VARIANTS
@pytest.mark.parametrize("tree", TREES, ids=str)
def test_divergence(benchmark, device, tree, variant):
    compare(benchmark, op_cases.divergence(device, *tree, 13), variant, device)


@VARIANTS
@pytest.mark.parametrize("batch", [1, 64])
@pytest.mark.parametrize("tree", TREES, ids=str)
def test_entropy(benchmark, device, tree, batch, variant):
    compare(benchmark, op_cases.entropy(Format(device, torch.float32), batch, 5, *tree), variant, device)


def peak_bytes(work, device):
    """The most that the work has allocated at once."""
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    events = [event for event in events if event.device_type().name.lower() == device.type]
    return torch.tensor([event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())]).cumsum(0).max().item()


@pytest.mark.parametrize("variant", ["small", "large"])
@pytest.mark.parametrize("op", [*IMAGE_OPS, "divergence", "entropy"])
def test_scaling(benchmark, device, op, variant):
    scale = (1 if variant == "small" else 10) * (8 if device.type == "cuda" else 1)
    f = Format(device, torch.bfloat16 if device.type == "cuda" else torch.float32)
    if op == "divergence":
        case = op_cases.divergence(device, 10, round(20 * scale**0.5), 16)  # the work is the pairs
    elif op == "entropy":
        case = op_cases.entropy(f, 32 * scale, 5, 10, 20)
    else:
        case = getattr(op_cases, op)(f, scale, 64, 48)
    benchmark.group, benchmark.extra_info["variant"] = op, variant
    benchmark.extra_info["peak"] = peak_bytes(timed(benchmark, case, case.ours, device), device)
