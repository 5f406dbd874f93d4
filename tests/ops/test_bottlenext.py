from functools import partial

import pytest
import torch
from torch import nn

from hitfast import ops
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
    assert [step.op for step in taken[:4]] == ["instance_norm", "grouped_conv2d", "instance_norm", "instance_norm"]
    assert [step.path for step in taken] == ["cuda"] * 8


def test_compiles_as_one_graph(kernel_device):
    inputs = draw(kernel_device)
    compiled = torch.compile(ops.bottlenext, fullgraph=True, backend="aot_eager")
    contract.assert_close(results(compiled, inputs), results(ops.bottlenext, inputs), slack=4)


def test_wrong_weights():
    x, w_reduce, w_grouped, w_expand = draw()
    with pytest.raises(ValueError, match=r"not \[2, 64, 9, 18\], \[64, 32, 1, 1\], \[32, 4, 3, 3\], \[32, 64, 1, 1\]"):
        ops.bottlenext(x, w_expand, w_grouped, w_reduce)
