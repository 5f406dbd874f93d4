"""The kernels of `bias_act` as two operators. Each is the other's derivative, so R1 and WGAN-GP stay on them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hitfast.ops.arguments import PADDING_MODES
from hitfast.ops.bias_act_reference import Epilogue, bias_act_reference
from hitfast.ops.dispatch import OPS
from hitfast.ops.launch import KERNEL_DTYPES, launch
from hitfast.ops.library import define_operator, needs_dispatcher, reference_gradients

_EPILOGUE = "float slope, int pad, str padding_mode, int input_block, int output_block"


def unsupported(x: Tensor, bias: Tensor | None, epilogue: Epilogue) -> str:
    """What the kernel does not cover about these operands, if anything."""
    for operand in (x, bias):
        if operand is not None and operand.dtype not in KERNEL_DTYPES:
            return f"there is no kernel for {operand.dtype}"
    samples, channels, height, width = x.shape
    if x.stride(1) != 1 and channels != 1:
        return "the input is not channels-last"
    if x.numel() == 0:
        return "the input is empty"
    if not torch.compiler.is_compiling():  # asking would bound a traced size
        block, halo = epilogue.input_block, 2 * epilogue.pad
        pixels = samples * (height * block + halo) * (width * block + halo)
        if channels > 2**16 or max(pixels, channels * (width + halo) * epilogue.output_block**2) >= 2**31:
            return "the input has too many channels or pixels"
    return ""


def bias_act_kernel(x: Tensor, bias: Tensor | None, epilogue: Epilogue) -> Tensor:
    return _forward(x, bias, None, *epilogue)


def _vector(channels: int, dtype: torch.dtype) -> int:
    """Channels in one access, and so sign bits in one byte."""
    wide = 16 // dtype.itemsize
    return 3 if channels == 3 else 1 if channels % wide else wide


def _arranged(image: Tensor, block: int) -> Tensor:
    """The image as it is if the kernel can read it so, which includes most slices of a larger one. Else a copy."""
    sample, channel, row, pixel = image.stride()
    vector = _vector(image.shape[1] // block**2, image.dtype)
    aligned = vector == 3 or (sample | row | pixel | image.data_ptr() // image.itemsize) % vector == 0
    if (channel == 1 or image.shape[1] == 1) and aligned:
        return image
    return image.clone(memory_format=torch.channels_last)


def _repacked(image: Tensor, block: int, pad: int, new_block: int) -> Tensor:
    """An empty image for this one's pixels, with `pad` more on each side and in blocks of another side."""
    samples, channels, height, width = image.shape
    sides = ((side * block + 2 * pad) // new_block for side in (height, width))
    shape = samples, channels // block**2 * new_block**2, *sides
    return torch.empty(shape, dtype=image.dtype, device=image.device, memory_format=torch.channels_last)


def _kernel_arguments(epilogue: Epilogue) -> tuple[float, ...]:
    slope, pad, padding_mode, *blocks = epilogue
    return slope, pad, PADDING_MODES.index(padding_mode), *blocks


def _allocate(x: Tensor, _bias: Tensor | None, signs: Tensor | None, *options: Any) -> tuple[Tensor, Tensor]:
    """The result, and room for the signs if there is an activation and they are not given."""
    slope, pad, _, block, output_block = options
    samples, channels, height, width = x.shape
    channels = channels // block**2
    shape = samples, height * block, width * block, channels // _vector(channels, x.dtype)
    new_signs = x.new_empty(shape if slope != 1 and signs is None else 0, dtype=torch.uint8)
    return _repacked(x, block, pad, output_block), new_signs


def _run(x: Tensor, bias: Tensor | None, signs: Tensor | None, *options: Any) -> tuple[Tensor, Tensor]:
    epilogue = Epilogue(*options)
    y, new_signs = _allocate(x, bias, signs, *options)
    used = None if epilogue.slope == 1 else new_signs if signs is None else signs
    x = _arranged(x, epilogue.input_block)
    launch("bias_act", x, y, bias, used, signs is not None, *_kernel_arguments(epilogue))
    return y, new_signs


def _allocate_gradients(
    grad: Tensor, _addend: Tensor | None, _signs: Tensor, for_bias: bool, *options: Any
) -> tuple[Tensor, Tensor]:
    _, pad, _, input_block, block = options
    grad_bias = grad.new_empty(grad.shape[1] // block**2 if for_bias else 0, dtype=torch.float32)
    return _repacked(grad, block, -pad, input_block), grad_bias


def _run_backward(
    grad: Tensor, addend: Tensor | None, signs: Tensor, for_bias: bool, *options: Any
) -> tuple[Tensor, Tensor]:
    epilogue = Epilogue(*options)
    grad_x, grad_bias = _allocate_gradients(grad, addend, signs, for_bias, *options)
    addend = None if addend is None else _arranged(addend, epilogue.input_block)
    operands = _arranged(grad, epilogue.output_block), grad_bias if for_bias else None, addend
    launch("bias_act_backward", grad_x, *operands, None if epilogue.slope == 1 else signs, *_kernel_arguments(epilogue))
    return grad_x, grad_bias


def _save(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, Tensor]) -> None:
    # Neither the input nor the output is kept, so the first may be freed and the second overwritten.
    x, bias, signs, *options = inputs
    ctx.epilogue, ctx.shape, ctx.biased = Epilogue(*options), x.shape, bias is not None
    ctx.save_for_backward(output[1] if signs is None else signs)


def _differentiate(ctx: Any, grad: Tensor, addend: Tensor | None = None) -> tuple[Tensor | None, ...]:
    (signs,), for_bias = ctx.saved_tensors, ctx.biased and ctx.needs_input_grad[1]
    if OPS["bias_act"].use_backward_kernel(grad, *[] if addend is None else [addend], differentiable=True):
        of_x, of_bias = _backward(grad, addend, signs, for_bias, *ctx.epilogue)  # autograd casts the bias's
        return of_x, of_bias if for_bias else None, None
    sizes = ctx.shape, ctx.shape[1] // ctx.epilogue.input_block**2
    stand_ins = [signs.new_zeros(size, dtype=grad.dtype, requires_grad=True) for size in sizes]
    of_x, of_bias = reference_gradients(
        lambda x, bias: _reference_given_signs(x, bias, signs, ctx.epilogue), stand_ins, (True, for_bias), grad
    )
    return of_x if addend is None or of_x is None else of_x + addend, of_bias, None


class BesideItsInput(torch.autograd.Function):
    """`bias_act_kernel`'s result and x itself, whose two gradients then meet in one pass. For eager calls."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, epilogue: Epilogue) -> tuple[Tensor, Tensor]:
        inputs = x, bias, None, *epilogue
        output = (torch.ops.hitfast.bias_act if needs_dispatcher() else _run)(*inputs)
        _save(ctx, inputs, output)
        return output[0], x.view_as(x)

    backward = staticmethod(_differentiate)


def _save_for_transpose(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, Tensor]) -> None:
    _, addend, signs, ctx.for_bias, *options = inputs
    ctx.epilogue, ctx.added = Epilogue(*options), addend is not None
    ctx.save_for_backward(signs)


def _transpose(ctx: Any, x: Tensor, bias: Tensor) -> tuple[Tensor | None, ...]:
    """The gradients of the two gradients stand where x and the bias stood."""
    operands = x, bias if ctx.for_bias else None, ctx.saved_tensors[0]
    others = x if ctx.added else None, None
    if OPS["bias_act"].use_backward_kernel(x, bias, differentiable=True):
        return _forward(*operands, *ctx.epilogue), *others
    return _reference_given_signs(*operands, ctx.epilogue), *others


def _reference_given_signs(x: Tensor, bias: Tensor | None, signs: Tensor, epilogue: Epilogue) -> Tensor:
    """The linear map that the op is around one input, for gradients that vmap has batched."""
    slope, block = epilogue.slope, epilogue.input_block
    x = bias_act_reference(x, bias, Epilogue(input_block=block))
    if slope != 1:
        places = torch.arange(x.shape[1] // signs.shape[3], device=signs.device)
        positive = (signs[..., None] >> places & 1).flatten(3).permute(0, 3, 1, 2).bool()
        x = torch.where(positive, x, x * slope)
    return bias_act_reference(x, None, epilogue._replace(slope=1.0, input_block=1))


_forward = define_operator(
    f"bias_act(Tensor x, Tensor? bias, Tensor? signs, {_EPILOGUE}) -> (Tensor, Tensor)",
    _run,
    _allocate,
    save=_save,
    backward=_differentiate,
    scratch=True,
)
_backward = define_operator(
    f"bias_act_backward(Tensor grad, Tensor? addend, Tensor signs, bool for_bias, {_EPILOGUE}) -> (Tensor, Tensor)",
    _run_backward,
    _allocate_gradients,
    save=_save_for_transpose,
    backward=_transpose,
)
