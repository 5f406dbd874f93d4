"""All that lies between two convolutions with no norm between them: bias, activation and padding, in one pass."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from hitfast.ops.arguments import PADDING_MODES, activation_slope, check_bias, check_padding
from hitfast.ops.autocast import convolution_dtype
from hitfast.ops.bias_act_kernel import BesideItsInput, bias_act_kernel, unsupported
from hitfast.ops.bias_act_reference import Epilogue, bias_act_reference, packed_bias
from hitfast.ops.convolution import conv2d
from hitfast.ops.dispatch import Op
from hitfast.ops.launch import KERNEL_DTYPES, on_gpu
from hitfast.ops.selfcheck import Sample


def bias_act(
    x: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    negative_slope: float = 0.2,
    pad: int = 0,
    padding_mode: str = "reflect",
) -> Tensor:
    """`pad(activation(x + bias))`. The kernel takes channels-last, and also serves derivatives of every order.

    Args:
        x: [N, C, H, W]. The result has its dtype and layout.
        bias: [C], of any float dtype.
        activation: None, "relu" or "leaky_relu" (with `negative_slope`).
        pad: pixels added to each side, by `padding_mode` as in `nn.Conv2d`.
    """
    if x.ndim != 4 or not x.is_floating_point():
        raise ValueError(f"bias_act takes a float [N, C, H, W], not {x.dtype} {list(x.shape)}")
    check_bias("bias_act", bias, x.shape[1])
    check_padding("bias_act", x.shape, pad, padding_mode)
    epilogue = Epilogue(activation_slope(activation, negative_slope), pad, padding_mode)
    if _OP.use_kernel(x, unsupported(x, bias, epilogue)):
        return bias_act_kernel(x, bias, epilogue)
    return bias_act_reference(x, bias, epilogue)


def conv2d_act(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | tuple[int, ...] = 1,
    padding: int | tuple[int, ...] = 0,
    *,
    activation: str | None = None,
    negative_slope: float = 0.2,
    pad: int = 0,
    padding_mode: str = "reflect",
) -> Tensor:
    """`bias_act(F.conv2d(x, weight, None, stride, padding), bias, ...)`, with the bias added where it costs least."""
    if x.ndim != 4 or weight.ndim != 4:
        raise ValueError(f"conv2d_act takes a 4-D input and weight, not {list(x.shape)} and {list(weight.shape)}")
    check_bias("conv2d_act", bias, weight.shape[0])
    epilogue = Epilogue(activation_slope(activation, negative_slope), pad, padding_mode)
    return convolve_then("conv2d_act", lambda bias: conv2d(x, weight, bias, stride, padding), x, bias, epilogue)


def convolve_then(
    op: str, convolve: Callable[[Tensor | None], Tensor], x: Tensor, bias: Tensor | None, epilogue: Epilogue
) -> Tensor:
    """The epilogue of `convolve(bias)`, a convolution of x.

    cuDNN's bias is a pass of its own, so the kernel takes it over. On a CPU the convolution adds it for nothing.
    """
    block = epilogue.input_block
    if bias is not None and not fuses(x, bias, epilogue):
        y, bias = convolve(packed_bias(bias.to(convolution_dtype(x)), block)), None
    else:
        y = convolve(None)
    check_padding(op, (*y.shape[:2], y.shape[2] * block, y.shape[3] * block), epilogue.pad, epilogue.padding_mode)
    return apply_epilogue(y, bias, epilogue, overwrite=True)


def apply_epilogue(x: Tensor, bias: Tensor | None, epilogue: Epilogue, *, overwrite: bool = False) -> Tensor:
    """For use inside other ops. Where the kernel does not apply, PyTorch's own ops are no fallback of theirs."""
    if fuses(x, bias, epilogue) and _OP.use_kernel(x):
        return bias_act_kernel(x, bias, epilogue)
    return bias_act_reference(x, bias, epilogue, overwrite=overwrite)


def pad_image(x: Tensor, pad: int, padding_mode: str) -> Tensor:
    """`pad2d`, by the kernel where it applies: on a GPU, `F.pad` copies channels-last to NCHW before it pads."""
    return apply_epilogue(x, None, Epilogue(pad=pad, padding_mode=padding_mode)) if pad else x


def fuses(x: Tensor, bias: Tensor | None, epilogue: Epilogue) -> bool:
    return on_gpu(x) and (bias is not None or not epilogue.is_empty) and not unsupported(x, bias, epilogue)


def _samples(generator: torch.Generator) -> Iterator[Sample]:
    """Each compiled kernel with each padding mode, packed and not, and with an addend. Then a second derivative."""

    def call(epilogue: Epilogue, x: Tensor, bias: Tensor) -> Tensor:
        return apply_epilogue(x, bias, epilogue)

    def beside_its_input(x: Tensor, bias: Tensor) -> Tensor:
        epilogue = Epilogue(0.2, 1, "reflect")
        if fuses(x, bias, epilogue) and _OP.use_kernel(x):
            both = BesideItsInput.apply(x, bias, epilogue)
        else:
            both = bias_act_reference(x, bias, epilogue), x
        return torch.cat([y.flatten(2) for y in both], 2)

    cases = (16, 1, 1), (3, 4, 1), (8, 2, 4), (5, 1, 2)  # channels, and the blocks of the input and the output
    for turn, dtype in enumerate(KERNEL_DTYPES):
        for index, (channels, block, output_block) in enumerate(cases):
            shapes = (2, channels * block**2, 8 // block, 12 // block), (channels,)
            x, bias = (torch.randn(shape, generator=generator).to(dtype) for shape in shapes)
            epilogue = Epilogue(0.2, 2, PADDING_MODES[(index + turn) % 4], block, output_block)
            yield Sample(partial(call, epilogue), (x.contiguous(memory_format=torch.channels_last), bias))
        for channels in 16, 3, 5:
            x, bias = (
                torch.randn(shape, generator=generator).to(dtype) for shape in ((2, channels, 4, 5), (channels,))
            )
            yield Sample(beside_its_input, (x.contiguous(memory_format=torch.channels_last), bias))

    def slope_of_square(x: Tensor, bias: Tensor) -> Tensor:
        y = bias_act(x, bias, activation="leaky_relu", pad=1)
        return torch.autograd.grad(y.square().sum(), x, create_graph=True)[0]

    x, bias = (torch.randn(shape, generator=generator, dtype=torch.float32) for shape in ((2, 5, 6, 8), (8,)))
    yield Sample(slope_of_square, (x.permute(0, 3, 1, 2), bias))


_OP = Op("bias_act", {"cuda": "cuda"}, _samples)
