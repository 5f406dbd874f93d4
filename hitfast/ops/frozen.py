"""The layers of a frozen ResNet, each in one pass. They have a gradient for their input, and none for their weights."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hitfast.ops.convolution import conv2d_gradients
from hitfast.ops.dispatch import Op, runs_eagerly
from hitfast.ops.launch import KERNEL_DTYPES, dense_image, launch, on_gpu
from hitfast.ops.library import define_operator, reference_gradients
from hitfast.ops.selfcheck import Sample

_FUSED_DTYPES = torch.bfloat16, torch.float32


def conv_relu(x: Tensor, weight: Tensor, bias: Tensor, stride: Sequence[int], residual: Tensor | None = None) -> Tensor:
    """`relu(conv(x) + bias + residual)` for an odd kernel, zero-padded. cuDNN does all of it in the convolution."""
    padding = [side // 2 for side in weight.shape[2:]]
    dtypes = {operand.dtype for operand in (x, weight, bias, residual) if operand is not None}
    covered = x.is_cuda and len(dtypes) == 1 and x.dtype in _FUSED_DTYPES and runs_eagerly(x)
    allowed = torch.backends.cudnn.enabled and not torch.are_deterministic_algorithms_enabled()
    if covered and allowed and _CONV_OP.use_kernel(x):
        return _ConvRelu.apply(x, residual, weight, bias, stride, padding)
    y = F.conv2d(x, weight, bias, stride, padding)
    return (y if residual is None else y.add_(residual)).relu_()


class _ConvRelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor, *geometry: Any) -> Tensor:
        stride, padding = ctx.geometry = geometry
        addend = residual
        if addend is None:  # cudnn_convolution_relu would add zero times unwritten memory, which may hold a NaN
            shape = x.shape[0], weight.shape[0], *((x.shape[2 + i] - 1) // stride[i] + 1 for i in range(2))
            addend = x if x.shape == shape else x.new_zeros(shape[:1] + shape[2:] + shape[1:2]).permute(0, 3, 1, 2)
        share = float(residual is not None)
        y = torch.cudnn_convolution_add_relu(x, weight, addend, share, bias, stride, padding, (1, 1), 1)
        ctx.save_for_backward(x, weight, y)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, y), (stride, padding), needed = ctx.saved_tensors, ctx.geometry, ctx.needs_input_grad
        grad = torch.ops.aten.threshold_backward(grad, y, 0)
        of_x = conv2d_gradients(grad, x, weight, stride, padding, (True, False))[0]
        return of_x, grad if needed[1] else None, None, None, None, None


def relu_pool(x: Tensor, bias: Tensor) -> Tensor:
    """`max_pool2d(relu(x + bias), 3, stride=2, padding=1)`."""
    covered = x.dtype in KERNEL_DTYPES and x.shape[1] * x.itemsize % 16 == 0 and 0 < x.numel() < 2**31
    if on_gpu(x) and covered and _OP.use_kernel(x):
        return _forward(x, bias.to(x.dtype))
    return _relu_pool_reference(x, bias)


def _relu_pool_reference(x: Tensor, bias: Tensor) -> Tensor:
    return (F.max_pool2d(x, 3, 2, 1) + bias.to(x.dtype)[:, None, None]).relu_()


def _allocate(x: Tensor, _bias: Tensor) -> tuple[Tensor, Tensor]:
    shape = *x.shape[:2], (x.shape[2] + 1) // 2, (x.shape[3] + 1) // 2
    empty = partial(torch.empty, shape, device=x.device, memory_format=torch.channels_last)
    return empty(dtype=x.dtype), empty(dtype=torch.uint8)


def _run(x: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    y, winners = _allocate(x, bias)
    launch("relu_pool", dense_image(x), y, winners, bias.clone() if bias.data_ptr() % 16 else bias)
    return y, winners


def _allocate_gradient(grad: Tensor, _winners: Tensor, shape: Sequence[int]) -> Tensor:
    return torch.empty(shape, dtype=grad.dtype, device=grad.device, memory_format=torch.channels_last)


def _run_backward(grad: Tensor, winners: Tensor, shape: Sequence[int]) -> Tensor:
    of_x = _allocate_gradient(grad, winners, shape)
    launch("relu_pool", of_x, dense_image(grad), dense_image(winners), None)
    return of_x


def _save(ctx: Any, inputs: Sequence[Tensor], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs, output[1])


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None]:
    x, bias, winners = ctx.saved_tensors
    if _OP.use_backward_kernel(grad):
        return _backward(grad, winners, x.shape), None
    return reference_gradients(partial(_relu_pool_reference, bias=bias), [x], [True], grad)[0], None


def _conv_samples(generator: torch.Generator) -> Iterator[Sample]:
    """Whole numbers, so that rounding cannot flip a sign."""

    def call(weight: Tensor, bias: Tensor, stride: int, adds: bool, x: Tensor) -> Tensor:
        return conv_relu(x, weight.to(x), bias.flatten().to(x), (stride, stride), x if adds else None)

    for dtype, (side, stride, adds) in product(_FUSED_DTYPES, [(3, 1, True), (3, 2, False), (1, 1, False)]):
        shapes = (2, 16, 8, 8), (16, 16, side, side), (1, 16, 1, 1)
        drawn = (torch.randint(-1, 2, shape, generator=generator) for shape in shapes)
        x, weight, bias = (tensor.to(dtype, memory_format=torch.channels_last) for tensor in drawn)
        yield Sample(partial(call, weight, bias, stride, adds), [x])


def _samples(generator: torch.Generator) -> Iterator[Sample]:
    bias = torch.randint(-12, 4, (16,), generator=generator) / 8
    for dtype, size in zip(KERNEL_DTYPES, ((7, 10), (8, 9), (1, 6)), strict=True):
        x = torch.randn(2, 16, *size, generator=generator).to(dtype, memory_format=torch.channels_last)
        yield Sample(lambda x: relu_pool(x, bias.to(x.device)), [x])


_CONV_OP = Op("conv_relu", {"cuda": "cuda"}, _conv_samples)
_OP = Op("relu_pool", {"cuda": "cuda"}, _samples)
_forward = define_operator(
    "relu_pool(Tensor x, Tensor bias) -> (Tensor, Tensor)",
    _run,
    _allocate,
    save=_save,
    backward=_differentiate,
    scratch=True,
)
_backward = define_operator(
    "relu_pool_backward(Tensor grad, Tensor winners, SymInt[] shape) -> Tensor", _run_backward, _allocate_gradient
)
