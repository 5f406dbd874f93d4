"""Dense convolutions on a CPU as matrix products between tiles, which csrc/conv_tiles_cpu.cpp cuts and joins.

3x3, and 4x4 of stride 2, use Winograd tiles, for 4/9 of the multiplications. A thin 7x7 uses plain ones.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hitfast.ops.autocast import convolution_dtype
from hitfast.ops.dispatch import Op, runs_eagerly
from hitfast.ops.factors import INPUT, MOST_THIN, OUTPUT, WEIGHT, define_convolution
from hitfast.ops.launch import launch, on_cpu_kernels
from hitfast.ops.library import needs_dispatcher
from hitfast.ops.selfcheck import Sample

_WINOGRAD_OUTPUTS = {(3, 1): 2, (4, 2): 3}  # along a tile's side, by the kernel's side and stride
_LANES = 8
# Below these, cutting the tiles or transforming the weight costs more than the product saves.
_FEWEST_CHANNELS, _FEWEST_PIXELS = 64, 256
_POINTS_PER_THREAD = 2**20  # in one band of tiles, which should stay in the cache
_SHORTEST_BAND = 512  # tiles, to repay reading the weights


class _Tiling(NamedTuple):
    """The last arguments of the kernel."""

    factor: int
    side: int
    phases: int
    step: int
    offset: int
    down: int
    across: int


def serves(x: Tensor, weight: Tensor, stride: int, padding: int) -> bool:
    """Whether `convolve` should compute this `F.conv2d`. The padding may be negative."""
    if not (on_cpu_kernels(x) and weight.is_cpu and x.dtype == weight.dtype == convolution_dtype(x) == torch.float32):
        return False
    if needs_dispatcher() or not (runs_eagerly(x) and runs_eagerly(weight)):
        return False
    (outputs, inputs, side, across), (samples, channels, height, width) = weight.shape, x.shape
    if side != across or inputs != channels or padding >= side or min(height, width) + 2 * padding < side:
        return False
    if min(outputs, inputs) <= MOST_THIN:
        suits = (side, stride) == (7, 1) and max(outputs, inputs) >= _FEWEST_CHANNELS
    else:
        wide = min(outputs, inputs) >= _FEWEST_CHANNELS and (outputs | inputs) % _LANES == 0
        suits = wide and (side, stride) in _WINOGRAD_OUTPUTS
    # A lower precision for matrix products is not meant for convolutions.
    suits = suits and torch.backends.mkldnn.matmul.fp32_precision in ("none", "ieee")  # type: ignore[attr-defined]
    return suits and weight.numel() > 0 and samples * height * width >= _FEWEST_PIXELS * stride**2 and _OP.use_kernel(x)


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int) -> Tensor:
    """The result is channels-last."""
    y = _convolve(x, weight, stride, padding)
    return y if bias is None else y.add_(bias[:, None, None])


def _tilings(factors: list[Tensor], stride: int, offset: int) -> tuple[list[_Tiling], int]:
    """How each factor is cut, and the planes of points that a tile has."""
    _, inputs, side, _ = factors[WEIGHT].shape
    outputs = 1 if inputs <= MOST_THIN else _WINOGRAD_OUTPUTS[side, stride]
    phases, planes = (1, 1) if outputs == 1 else (stride, 16)
    grid = [-(-size // outputs) for size in factors[OUTPUT].shape[2:]]
    return [
        _Tiling(INPUT, outputs + side // phases - 1, phases, outputs * stride, offset, *grid),
        _Tiling(OUTPUT, outputs, 1, outputs, 0, *grid),
        _Tiling(WEIGHT, side // phases, phases, side, 0, 1, 1),
    ], planes


def _fill(factors: list[Tensor], which: int, stride: int, offset: int) -> None:
    x, y, weight = factors = [factor.contiguous(memory_format=torch.channels_last) for factor in factors]
    tilings, planes = _tilings(factors, stride, offset)
    lengths = x.shape[1] * (weight.shape[2] if planes == 1 else stride) ** 2, y.shape[1]

    def move(factor: int, points: Tensor, first_row: int = 0) -> None:
        launch("conv_tiles", factors[factor], points, factor == which, first_row, *tilings[factor])

    taps = x.new_empty((planes, lengths[OUTPUT], lengths[INPUT]))
    if which != WEIGHT:
        move(WEIGHT, taps)
    if which == INPUT:
        x.zero_()
    rows, across = len(x) * tilings[INPUT].down, tilings[INPUT].across
    tiles = max(_POINTS_PER_THREAD * torch.get_num_threads() // (planes * sum(lengths)), _SHORTEST_BAND)
    band = -(-rows // max(1, rows * across // tiles))
    room = [x.new_empty(planes * band * across * length) for length in lengths]
    for first_row in range(0, rows, band):
        count = planes * min(band, rows - first_row) * across
        points = [memory[: count * n].view(planes, -1, n) for memory, n in zip(room, lengths, strict=True)]
        for factor in {INPUT, OUTPUT} - {which}:
            move(factor, points[factor], first_row)
        if which == WEIGHT:
            taps.baddbmm_(points[OUTPUT].mT, points[INPUT], beta=int(first_row > 0))
        else:
            torch.bmm(points[1 - which], taps if which == INPUT else taps.mT, out=points[which])
            move(which, points[which], first_row)
    if which == WEIGHT:
        move(WEIGHT, taps)


def _samples(generator: torch.Generator) -> Iterator[Sample]:
    def call(stride: int, x: Tensor, weight: Tensor) -> Tensor:
        if serves(x, weight, stride, 1):
            return convolve(x, weight, None, stride, 1)
        return F.conv2d(x, weight, stride=stride, padding=1)

    for inputs, side, stride in (64, 3, 1), (64, 4, 2), (3, 7, 1):
        shapes = (1, inputs, 31, 35), (64, inputs, side, side)
        drawn = [torch.randn(shape, generator=generator, dtype=torch.float32) for shape in shapes]
        yield Sample(partial(call, stride), drawn, tolerance=5e-3)  # cuDNN may use TF32


_OP = Op("tiled_conv2d", {"cpu": "cpu"}, _samples)
_convolve = define_convolution("tiled_factor", _OP, _fill)
