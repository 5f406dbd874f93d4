from functools import partial

import pytest
import torch
from torch import nn

from hitfast import ops
from hitfast.ops.arguments import PADDING_MODES
from hitfast.ops.bottlenext import norm_then_grouped_conv
from tests.conftest import ON_GPU
from tests.ops import operator_contract as contract
from tests.ops.operator_contract import results, seeded


def draw(device="cpu", dtype=torch.float16):
    generator = seeded()
    shapes = (2, 64, 9, 18), (32, 64, 1, 1), (32, 4, 3, 3), (64, 32, 1, 1)
    drawn = [torch.randn(shape, generator=generator) for shape in shapes]
    return [x.to(device, dtype, memory_format=torch.channels_last) for x in drawn]


@pytest.mark.parametrize("padding_mode", ["reflect", "zeros"])
def test_reference_is_the_block_of_torch_modules(padding_mode):
    grouped = nn.Conv2d(32, 32, 3, padding=1, groups=8, padding_mode=padding_mode)
    convs = nn.Conv2d(64, 32, 1), grouped, nn.Conv2d(32, 64, 1)
    layers = [layer for conv in convs for layer in (conv, nn.InstanceNorm2d(conv.out_channels), nn.ReLU())]
    branch, x = nn.Sequential(*layers[:-1]).double(), draw(dtype=torch.float64)[0]
    found = ops.bottlenext(x, *(conv.weight for conv in convs), padding_mode=padding_mode)
    torch.testing.assert_close(found, x + branch(x))


def test_kernels_match_float64(kernel_device):
    inputs = draw(kernel_device)
    # Without the activation first: the few signs that float16 flips under it cost the gradients a digit.
    contract.assert_matches_float64(partial(ops.bottlenext, activation=None), inputs, slack=4)
    contract.assert_matches_float64(ops.bottlenext, inputs, slack=100)


def test_under_autocast_every_step_is_a_kernel(kernel_device):
    with torch.autocast(kernel_device.type, torch.bfloat16), ops.record_paths() as taken:
        y, *_ = results(ops.bottlenext, draw(kernel_device, torch.float32))
    assert y.dtype == torch.bfloat16
    assert y.is_contiguous(memory_format=torch.channels_last)
    assert [step.op for step in taken[:3]] == ["bottlenext", "instance_norm", "instance_norm"]
    assert [step.path for step in taken] == ["cuda"] * 6


def test_compiles_as_one_graph(kernel_device):
    inputs = draw(kernel_device)
    compiled = torch.compile(ops.bottlenext, fullgraph=True, backend="aot_eager")
    contract.assert_close(results(compiled, inputs), results(ops.bottlenext, inputs), slack=4)


def test_wrong_weights():
    x, w_reduce, w_grouped, w_expand = draw()
    with pytest.raises(ValueError, match=r"not \[2, 64, 9, 18\], \[64, 32, 1, 1\], \[32, 4, 3, 3\], \[32, 64, 1, 1\]"):
        ops.bottlenext(x, w_expand, w_grouped, w_reduce)


def draw_stage(shape, group_width, device, dtype=torch.float16, mean=1.0):
    generator = seeded()
    x = torch.randn(shape, generator=generator) + mean * torch.randn(*shape[:2], 1, 1, generator=generator)
    weight = torch.randn(shape[1], group_width, 3, 3, generator=generator)
    return [x.to(device, dtype, memory_format=torch.channels_last), weight.to(device, dtype)]


def assert_fusing_changes_no_bit(inputs, padding_mode):
    def apart(x, weight):
        return ops.grouped_conv2d(ops.instance_norm(x, activation="relu"), weight, padding_mode=padding_mode)

    fused = partial(norm_then_grouped_conv, padding_mode=padding_mode, slope=0.0, eps=1e-5)
    torch.testing.assert_close(results(fused, inputs), results(apart, inputs), rtol=0, atol=0)


@pytest.mark.parametrize("group_width", [4, 32])
@pytest.mark.parametrize("padding_mode", PADDING_MODES)
def test_the_fused_norm_equals_a_separate_one(kernel_device, padding_mode, group_width):
    assert_fusing_changes_no_bit(draw_stage((2, 96, 9, 17), group_width, kernel_device), padding_mode)


@pytest.mark.parametrize("kernel_device", ["one_sm", ON_GPU], indirect=True)
def test_a_block_changes_statistics_with_the_sample(kernel_device):
    samples = 500 if kernel_device.type == "cuda" else 7
    assert_fusing_changes_no_bit(draw_stage((samples, 16, 9, 17), 8, kernel_device, torch.bfloat16), "zeros")


@pytest.mark.parametrize("kernel_device", ["a100", ON_GPU], indirect=True)
def test_statistics_from_two_launches_under_a_large_mean(kernel_device):
    side = 200 if kernel_device.type == "cuda" else 48
    stage = partial(norm_then_grouped_conv, padding_mode="reflect", slope=0.2, eps=1e-5)
    contract.assert_matches_float64(stage, draw_stage((2, 16, side, side), 4, kernel_device, mean=100.0), slack=2)


def test_the_fused_stage_under_torch_features(kernel_device):
    def stage(x, weight):
        return norm_then_grouped_conv(x, weight, "reflect", 0.2, 1e-5)

    inputs = draw_stage((2, 16, 5, 6), 4, kernel_device, torch.bfloat16)
    contract.assert_same_under_torch_features(stage, inputs)
    contract.assert_second_derivatives(stage, inputs, slack=10)
    torch.library.opcheck(torch.ops.hitfast.grouped_conv2d, (*contract.leaves(inputs), None, "reflect", 1e-5, 0.2))


@pytest.mark.gpu
def test_cuda_graph():
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        contract.assert_replays_in_a_graph(ops.bottlenext, draw("cuda"))
