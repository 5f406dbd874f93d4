from functools import partial

import pytest
import torch
import torch.nn.functional as F

from hitfast.ops.frozen import conv_relu, relu_pool
from tests.conftest import ON_GPU
from tests.ops import operator_contract as contract


@pytest.mark.parametrize("dtype", contract.FLOAT_DTYPES)
@pytest.mark.parametrize("size", [(1, 1), (2, 5), (9, 8)])
def test_relu_pool_matches_torch_even_in_its_ties(kernel_device, size, dtype):
    x = torch.randint(-3, 4, (3, 24, *size), generator=contract.seeded()).to(kernel_device, dtype)
    bias = torch.randint(-4, 2, (24,), generator=contract.seeded(1)).to(x)
    expected = contract.results(lambda x: F.max_pool2d((x + bias[:, None, None]).relu(), 3, 2, 1), [x])
    torch.testing.assert_close(contract.results(partial(relu_pool, bias=bias), [x]), expected, rtol=0, atol=0)


@pytest.mark.parametrize("device", ["cpu", ON_GPU])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("side", "stride"), [(3, 1), (3, 2), (1, 1)])
def test_conv_relu(device, dtype, side, stride):
    """Small whole numbers keep every sum exact."""
    shapes = (2, 8, 10, 10), (2, 16, 10 // stride, 10 // stride), (16, 8, side, side)
    drawn = (torch.randint(-1, 2, shape, generator=contract.seeded()) for shape in shapes)
    x, residual, weight = (tensor.to(device, dtype, memory_format=torch.channels_last) for tensor in drawn)
    bias = torch.arange(-8, 8).to(x)

    def plain(x, residual=0):
        return (F.conv2d(x, weight.to(x), bias.to(x), stride, side // 2) + residual).relu()

    for inputs in [x], [x, residual]:
        found = contract.results(lambda x, *rest: conv_relu(x, weight, bias, (stride, stride), *rest), inputs)
        contract.assert_close(found, contract.results(plain, contract.in_float64(inputs)))
