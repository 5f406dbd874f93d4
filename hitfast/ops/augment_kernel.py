"""The Triton kernel of the augmentation, one program an image. Importing this module imports Triton.

The map is affine, and its colour matrix is symmetric. So its transpose, which is the gradient, is the same kernel with
the shift reversed and the blanking applied first.

    x        [N, 3, side, side], any strides
    draws    [DRAWS, N]
    out      [N, side, side, 3]
"""

import triton
import triton.language as tl

from hitfast.ops import augment

SHIFT, CUT_OUT = tl.constexpr(augment.SHIFT), tl.constexpr(augment.CUT_OUT)


@triton.jit
def _shift(draw: tl.tensor, side: tl.tensor) -> tl.tensor:
    return tl.floor((2 * draw - 1) * SHIFT * side + 0.5).to(tl.int32)


@triton.jit
def _colours(at: tl.tensor, channel_stride: tl.tensor, wanted: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    red, green = tl.load(at, wanted, other=0), tl.load(at + channel_stride, wanted, other=0)
    blue = tl.load(at + 2 * channel_stride, wanted, other=0)
    return red.to(tl.float32), green.to(tl.float32), blue.to(tl.float32)


@triton.jit
def _route(
    pixels: tl.tensor, side: tl.tensor, moves: tl.tuple, TRANSPOSED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The row and column that each of these output pixels reads, and whether it is not blanked."""
    down, across, cut_row, cut_column = moves
    row, column = pixels // side, pixels % side
    if TRANSPOSED:
        from_row, from_column = row - down, column - across
        row, column = from_row, from_column
    else:
        from_row, from_column = row + down, column + across
    inside = (pixels < side * side) & (from_row >= 0) & (from_row < side) & (from_column >= 0) & (from_column < side)
    reach = CUT_OUT * side / 2
    return from_row, from_column, inside & ((tl.abs(row - cut_row) > reach) | (tl.abs(column - cut_column) > reach))


@triton.jit
def apply(
    x: tl.tensor,
    draws: tl.tensor,
    out: tl.tensor,
    side: tl.tensor,
    sample_stride: tl.tensor,
    channel_stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    TRANSPOSED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    image, n = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    x, out, draws = x + image * sample_stride, out + image * side * side * 3, draws + image
    saturation, contrast = tl.load(draws + n) + 0.5, tl.load(draws + 2 * n) * 0.6 + 0.7
    down, across = _shift(tl.load(draws + 3 * n), side), _shift(tl.load(draws + 4 * n), side)
    moves = down, across, tl.load(draws + 5 * n) * side, tl.load(draws + 6 * n) * side

    total, start = tl.zeros((BLOCK,), tl.float32), 0
    while start < side * side:
        pixels = start + tl.arange(0, BLOCK)
        if TRANSPOSED:
            row, column, kept = _route(pixels, side, moves, TRANSPOSED)
        else:
            row, column, kept = pixels // side, pixels % side, pixels < side * side
        red, green, blue = _colours(x + row * row_stride + column * column_stride, channel_stride, kept)
        total += red + green + blue
        start += BLOCK
    offset = (1 - contrast) * tl.sum(total) / (3 * side * side)
    if not TRANSPOSED:
        offset += (tl.load(draws) - 0.5) / 2

    start = 0
    while start < side * side:
        pixels = start + tl.arange(0, BLOCK)
        row, column, kept = _route(pixels, side, moves, TRANSPOSED)
        colours = _colours(x + row * row_stride + column * column_stride, channel_stride, kept)
        shared = contrast * (1 - saturation) * (colours[0] + colours[1] + colours[2]) / 3 + offset
        for channel in tl.static_range(3):
            value = contrast * saturation * colours[channel] + shared
            value = value if TRANSPOSED else tl.where(kept, value, 0)
            tl.store(out + 3 * pixels + channel, value, pixels < side * side)
        start += BLOCK
