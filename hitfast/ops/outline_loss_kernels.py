"""Triton kernels that each give a loss together with its slopes. This module imports Triton."""

import triton
import triton.language as tl

from hitfast.ops import outline_losses
from hitfast.ops.linear_kernels import store_tile, tile

HIDDEN, LEAK = tl.constexpr(outline_losses.HIDDEN), tl.constexpr(outline_losses.LEAK)


@triton.jit
def distance(
    a: tl.tensor,
    b: tl.tensor,
    losses: tl.tensor,
    slopes: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    SQUARED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    gap = tl.load(a + places, places < count, other=0.0) - tl.load(b + places, places < count, other=0.0)
    if SQUARED:
        cost, slope = gap * gap, 2 * gap
    else:
        cost, slope = tl.abs(gap), tl.where(gap > 0, 1.0, tl.where(gap < 0, -1.0, gap))  # keeps a NaN
    tl.store(slopes + places, scale * slope, places < count)
    tl.store(losses + tl.program_id(0), scale * tl.sum(cost))


@triton.jit
def critic(
    x: tl.tensor,
    classes: tl.tensor,
    weights: tl.tuple,
    losses: tl.tensor,
    slopes: tl.tensor,
    inputs: tl.tuple,
    gradients: tl.tuple,
    height: tl.tensor,
    real: tl.tensor,
    scale: tl.tensor,
    INPUTS: tl.constexpr,
    CLASSES: tl.constexpr,
    INPUT_TILE: tl.constexpr,
    CLASS_TILE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Up through the three layers and back, for ROWS rows. `real` is None for the cross-entropy."""
    OPERAND: tl.constexpr = inputs[0].dtype.element_ty
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    features, units, kinds = tl.arange(0, INPUT_TILE), tl.arange(0, HIDDEN), tl.arange(0, CLASS_TILE)
    x, classes = tile(x, rows, features, height, INPUTS).to(OPERAND), tile(classes, rows, kinds, height, CLASSES)
    first, first_bias = tile(weights[0], units, features, HIDDEN, INPUTS).to(OPERAND), tl.load(weights[1] + units)
    second, second_bias = tile(weights[2], units, units, HIDDEN, HIDDEN).to(OPERAND), tl.load(weights[3] + units)
    last = tile(weights[4], kinds, units, CLASSES, HIDDEN).to(OPERAND)
    last_bias = tl.load(weights[5] + kinds, kinds < CLASSES, other=0.0)

    low = tl.dot(x, tl.trans(first)) + first_bias[None, :]
    low_slope = tl.where(low > 0, 1.0, LEAK)
    low = (low * low_slope).to(OPERAND)
    high = tl.dot(low, tl.trans(second)) + second_bias[None, :]
    high_slope = tl.where(high > 0, 1.0, LEAK)
    high = (high * high_slope).to(OPERAND)
    logits = tl.dot(high, tl.trans(last)) + last_bias[None, :]
    store_tile(inputs[0], rows, features, height, INPUTS, x)
    store_tile(inputs[1], rows, units, height, HIDDEN, low)
    store_tile(inputs[2], rows, units, height, HIDDEN, high)

    own = tl.sum(logits * classes, 1)
    if real is None:
        logits = tl.where((kinds < CLASSES)[None, :], logits, float("-inf"))
        peak = tl.max(logits, 1)
        odds = tl.exp(logits - peak[:, None])
        total = tl.sum(odds, 1)
        cost, d_logits = peak - own + tl.log(total), odds / total[:, None] - classes
    else:
        gap = own - tl.where(rows < real, 1.0, 0.0)
        cost, d_logits = gap * gap, 2 * gap[:, None] * classes
    tl.store(losses + tl.program_id(0), scale * tl.sum(tl.where(rows < height, cost, 0.0)))

    d_logits = (scale * d_logits).to(OPERAND)
    store_tile(gradients[2], rows, kinds, height, CLASSES, d_logits)
    # Loaded again: keeping each weight in two layouts would spill.
    second = tile(weights[2], units, units, HIDDEN, HIDDEN).to(OPERAND)
    d_high = (tl.dot(d_logits, last) * high_slope).to(OPERAND)
    d_low = (tl.dot(d_high, second) * low_slope).to(OPERAND)
    store_tile(gradients[1], rows, units, height, HIDDEN, d_high)
    store_tile(gradients[0], rows, units, height, HIDDEN, d_low)
    first = tile(weights[0], units, features, HIDDEN, INPUTS).to(OPERAND)
    store_tile(slopes, rows, features, height, INPUTS, tl.dot(d_low, first))
