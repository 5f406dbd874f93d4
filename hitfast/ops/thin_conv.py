"""The 7x7 convolutions that read or write an image: too few channels on one side to fill a matrix unit."""

import torch.nn.functional as F
from torch import Tensor

from hitfast.ops import thin_kernel, tiled_conv
from hitfast.ops.arguments import activation_slope, check_padding
from hitfast.ops.bias_act import apply_epilogue, convolve_then, pad_image
from hitfast.ops.bias_act_reference import Epilogue
from hitfast.ops.factors import MOST_THIN
from hitfast.ops.launch import on_gpu
from hitfast.ops.same_conv import check_same_conv, in_layout_of, same_conv2d

THIN_HALO = 4
"""The side of a block, and so the padding of an input that comes padded."""


def thin_conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    padding_mode: str = "zeros",
    padded_input: bool = False,
    activation: str | None = None,
    negative_slope: float = 0.2,
    pad: int = 0,
) -> Tensor:
    """A same-size convolution, exact in every padding mode. Fast on a GPU for 7x7 with at most 4 inputs or outputs.

    In half precision and with up to 64 channels on the other side, that has kernels of its own. Otherwise it runs as a
    3x3 convolution on 4x4 blocks: three times the arithmetic on sixteen times the channels, which fills tensor cores.

    Args:
        padded_input: `x` carries `THIN_HALO` pixels of padding, such as a norm's `pad` writes. Ignored for "zeros".
        activation, negative_slope, pad: for the result, as in `conv2d_act`.
    """
    groups = check_same_conv("thin_conv2d", x, weight, bias, padding_mode)
    epilogue = Epilogue(activation_slope(activation, negative_slope), pad, padding_mode)
    padded_input = padded_input and padding_mode != "zeros"
    spare = THIN_HALO - weight.shape[-1] // 2
    if padded_input and spare < 0:
        raise ValueError(f"thin_conv2d's padded input is too narrow for a kernel of side {weight.shape[-1]}")
    is_thin = groups == 1 and weight.shape[-1] == 7 and min(weight.shape[:2]) <= MOST_THIN
    # A thin input is cheap to pad, and a wide one usually comes padded.
    halo, padding = (0, -spare) if padded_input else (0, 3) if padding_mode == "zeros" else (3, 0)
    if is_thin and thin_kernel.serves(x, weight, 1, padding + halo):
        y = thin_kernel.thin_conv_kernel(pad_image(x, halo, padding_mode), weight, 1, padding)
        check_padding("thin_conv2d", y.shape, pad, padding_mode)
        return in_layout_of(x, apply_epilogue(y, bias, epilogue, overwrite=True))
    if on_gpu(x) and is_thin and min(x.shape[2:]) > THIN_HALO:
        return in_layout_of(x, conv_by_blocks(x, weight, bias, epilogue, padded_input))

    def convolve(bias: Tensor | None) -> Tensor:
        if not padded_input:
            return same_conv2d(x, weight, bias, padding_mode)
        if is_thin and tiled_conv.serves(x, weight, 1, -spare):
            return in_layout_of(x, tiled_conv.convolve(x, weight, bias, 1, -spare))
        return in_layout_of(x, F.pad(F.conv2d(x, weight, bias, groups=groups), (-spare,) * 4))

    return convolve_then("thin_conv2d", convolve, x, bias, epilogue)


def conv_by_blocks(x: Tensor, weight: Tensor, bias: Tensor | None, epilogue: Epilogue, padded_input: bool) -> Tensor:
    """The input is padded while it is packed, and the epilogue applied while the result is unpacked."""
    mode = epilogue.padding_mode
    halo = 0 if padded_input or mode == "zeros" else THIN_HALO
    short_down, short_across = (-side % THIN_HALO for side in x.shape[2:])
    if short_down or short_across:
        x, halo = F.pad(pad_image(x, halo, mode), (0, short_across, 0, short_down)), 0
    blocks = apply_epilogue(x, None, Epilogue(pad=halo, padding_mode=mode, output_block=THIN_HALO))

    def convolve(bias: Tensor | None) -> Tensor:
        return F.conv2d(blocks, _block_weight(weight), bias, padding=int(mode == "zeros"))

    if not (short_down or short_across):
        return convolve_then("thin_conv2d", convolve, blocks, bias, epilogue._replace(input_block=THIN_HALO))
    y = convolve_then("thin_conv2d", convolve, blocks, bias, Epilogue(epilogue.slope, input_block=THIN_HALO))
    y = y[..., : y.shape[2] - short_down, : y.shape[3] - short_across]
    check_padding("thin_conv2d", y.shape, epilogue.pad, mode)
    return pad_image(y, epilogue.pad, mode)


def _block_weight(weight: Tensor) -> Tensor:
    """[16 O, 16 C, 3, 3]: for each pixel of a block, the kernel at its place in the 12x12 of the nine blocks around."""
    outputs, inputs = weight.shape[:2]
    span = 3 * THIN_HALO
    windows = F.pad(weight, (THIN_HALO,) * 4).unfold(2, span, 1).unfold(3, span, 1).flip(2, 3)
    windows = windows.unflatten(5, (3, THIN_HALO)).unflatten(4, (3, THIN_HALO))
    taps = windows.permute(2, 3, 0, 4, 6, 5, 7, 1).reshape(THIN_HALO**2 * outputs, 3, 3, THIN_HALO**2 * inputs)
    return taps.permute(0, 3, 1, 2)
