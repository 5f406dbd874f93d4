"""Nearest-neighbour doubling followed by a convolution, computed on the small map."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hitfast.ops import upsample_kernel
from hitfast.ops.autocast import convolution_dtype
from hitfast.ops.bias_act import apply_epilogue, convolve_then, pad_image
from hitfast.ops.bias_act_reference import Epilogue, packed_bias
from hitfast.ops.blocks import space_to_depth
from hitfast.ops.dispatch import Op, runs_eagerly
from hitfast.ops.launch import KERNEL_DTYPES
from hitfast.ops.same_conv import check_same_conv, in_layout_of, same_conv2d
from hitfast.ops.selfcheck import Sample


def upsample_conv2d(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, padding_mode: str = "zeros", packed: bool = False
) -> Tensor:
    """Double `x` by nearest neighbour, then convolve it at the same size. Exact in every padding mode.

    Args:
        x: [N, C, H, W].
        weight: [O, C / groups, k, k] with k odd.
        packed: return [N, 4 O, H, W], each 2x2 block of the result in channels numbered (row, column, O).
    """
    groups = check_same_conv("upsample_conv2d", x, weight, bias, padding_mode)
    k = weight.shape[-1]
    # The mending of a reflected ring exports with guards on the batch size, and to wrong ONNX.
    exported_ring = padding_mode == "reflect" and torch.compiler.is_exporting()
    if exported_ring or groups > 1 or k not in (3, 5) or min(x.shape[2:]) < 2:
        y = upsample_conv2d_reference(x, weight, None if bias is None else bias.to(weight.dtype), padding_mode)
    elif k == 3:
        y = _as_transposed(x, weight, bias, padding_mode)
    elif upsample_kernel.serves(x, weight, padding_mode):
        plain = partial(_by_phase, bias=None, padding_mode=padding_mode, packed=True)
        y = upsample_kernel.PackedUpsample.apply(x.to(convolution_dtype(x)), weight, padding_mode == "reflect", plain)
        if packed:
            return apply_epilogue(y, None if bias is None else packed_bias(bias, 2), Epilogue())
        return apply_epilogue(y, bias, Epilogue(input_block=2))
    else:
        return in_layout_of(x, _by_phase(x, weight, bias, padding_mode, packed))
    return in_layout_of(x, space_to_depth(y, 2) if packed else y)


def upsample_conv2d_reference(x: Tensor, weight: Tensor, bias: Tensor | None, padding_mode: str) -> Tensor:
    return same_conv2d(F.interpolate(x, scale_factor=2), weight, bias, padding_mode)


def pair_sums(weight: Tensor) -> Tensor:
    """[O, C, k + 1, k + 1]: on a doubled image, neighbouring taps that fall on one pixel add up."""
    wide = weight.to(torch.promote_types(weight.dtype, torch.float32))
    # Not the pool's own padding, whose channels-last gradient is wrong on CUDA in torch 2.11 (pytorch/pytorch#188344).
    return F.avg_pool2d(F.pad(wide, (1, 1, 1, 1)), 2, stride=1, divisor_override=1)


def _small_map_mode(padding_mode: str) -> str:
    """The first reflected pixel of a doubled image is the edge pixel's twin. Other modes commute with doubling."""
    return "replicate" if padding_mode == "reflect" else padding_mode


def _as_transposed(x: Tensor, weight: Tensor, bias: Tensor | None, padding_mode: str) -> Tensor:
    """3x3: each output pixel sees 2x2 of the small map, which is a stride-2 transposed convolution."""
    dtype = convolution_dtype(x)
    taps = pair_sums(weight).flip(2, 3).transpose(0, 1).to(dtype)
    crop = 1
    if padding_mode != "zeros":
        x, crop = pad_image(x, 1, _small_map_mode(padding_mode)), 3
    return F.conv_transpose2d(x, taps, None if bias is None else bias.to(dtype), stride=2, padding=crop)


def _by_phase(x: Tensor, weight: Tensor, bias: Tensor | None, padding_mode: str, packed: bool) -> Tensor:
    """5x5: each of the four pixels of an output block is a 3x3 convolution of the small map."""
    dtype = convolution_dtype(x)
    outputs, inputs = weight.shape[:2]
    # Odd pair sums serve a block's first row or column, even ones its second.
    taps = pair_sums(weight).to(dtype).reshape(outputs, inputs, 3, 2, 3, 2).flip(3, 5)
    taps = taps.permute(3, 5, 0, 2, 4, 1).reshape(4 * outputs, 3, 3, inputs).permute(0, 3, 1, 2)

    def convolve(bias: Tensor | None) -> Tensor:
        if padding_mode != "reflect":
            return same_conv2d(x, taps, bias, padding_mode)
        # A compiler fuses the plain slices' gradients, and torch.func needs them.
        whole, rows, columns = _WithEdgeLines.apply(x) if runs_eagerly(x) else (x, *_edge_lines(x))
        y = same_conv2d(whole, taps, bias, _small_map_mode(padding_mode))
        return _mend_reflected_ring(y, rows, columns.transpose(2, 3), weight)

    if packed:
        return convolve(None if bias is None else packed_bias(bias.to(dtype), 2))
    return convolve_then("upsample_conv2d", convolve, x, bias, Epilogue(input_block=2))


def _edge_lines(x: Tensor) -> tuple[Tensor, Tensor]:
    """The first two and last two rows, [N, C, 4, W], and those columns, [N, C, H, 4]."""
    return torch.cat([x[:, :, :2], x[:, :, -2:]], 2), torch.cat([x[..., :2], x[..., -2:]], 3)


class _WithEdgeLines(torch.autograd.Function):
    """x and its `_edge_lines`. Plain autograd would spread each line's gradient over a whole map of zeros to add it."""

    @staticmethod
    def forward(_ctx: Any, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return x.view_as(x), *_edge_lines(x)

    @staticmethod
    def backward(_ctx: Any, grad: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        # `grad` comes new from the padding's backward, the one user of x, so nothing else sees it change.
        for axis, lines in ((2, rows), (3, columns)):
            for end in (0, -2):
                grad.narrow(axis, end, 2).add_(lines.narrow(axis, end, 2))
        return grad


def _mend_reflected_ring(y: Tensor, rows: Tensor, columns: Tensor, weight: Tensor) -> Tensor:
    """Turn packed `y`, computed with replicated edges, into the result for reflected ones.

    Padded by two, the doubled image differs between the modes only on its outermost ring, which only the kernel's
    outermost taps reach, and only from the result's outermost pixels. `rows` and `columns` are the input's
    `_edge_lines`, as [N, C, 4, length].
    """
    weight = weight.to(y.dtype)

    def padded(lines: Tensor, mode: str) -> Tensor:
        return F.pad(lines.repeat_interleave(2, 3), (2, 2, 0, 0), mode)

    # The corners of the ring count once, with the rows.
    row_gap = padded(rows[:, :, 1:3], "reflect") - padded(rows[:, :, ::3], "replicate")
    column_gap = F.pad(padded(columns[:, :, 1:3] - columns[:, :, ::3], "replicate")[..., 1:-1], (1, 1))
    for axis, gap, taps in ((2, row_gap, weight[:, :, ::4]), (3, column_gap, weight[..., ::4].transpose(2, 3))):
        # One group for each of the two opposite sides. [N, side, O, line, pixel of the block along the line]
        change = F.conv1d(gap.transpose(1, 2).flatten(1, 2), taps.movedim(2, 0).flatten(0, 1), groups=2)
        change = change.unflatten(1, (2, -1)).unflatten(3, (-1, 2))
        # The first side is the first pixel across its blocks, the last side the second: the diagonal of (side, pixel).
        change = torch.diag_embed(change.movedim(1, -1))
        order = (0, 4, 3, 1, 5, 2) if axis == 2 else (0, 3, 4, 1, 2, 5)
        ends = torch.arange(2, device=y.device) * (y.shape[axis] - 1)
        y.index_add_(axis, ends, change.permute(order).flatten(1, 3).to(y.dtype))
    return y


def _samples(generator: torch.Generator) -> Iterator[Sample]:
    for dtype in KERNEL_DTYPES:
        maps = (torch.randn(shape, generator=generator) for shape in ((2, 16, 5, 7), (8, 16, 5, 5)))
        inputs = [x.to(dtype, memory_format=torch.channels_last) for x in maps]
        tolerance = 5e-3 if dtype == torch.float32 else None  # cuDNN may use TF32
        yield Sample(partial(upsample_conv2d, padding_mode="reflect"), inputs, tolerance)


Op("upsample_conv2d", {"cuda": "cuda"}, _samples)
