"""Triton kernels of the entropy loss. Importing this module imports Triton.

With f(p) = p log p, one target costs sum_c below_c (f(mean_s p_sc) - mean_s f(p_sc)). Levels share nothing, so a
program takes one level of one target and walks it in tiles of TILE_S samples by TILE_C classes. Probabilities are
recomputed from two numbers for each softmax and never stored.

ENDS, the class at which each level ends, is a compile-time constant: no table is copied to the device, and the
compiler sees when the levels are aligned for wide loads. Integers are not annotated `int`, which to Triton means
"always a 32-bit variable": a stride of 1 would no longer be a constant, and a stride past 2^31 would not fit.

    logits    [B, S, C], any strides
    below     [B, C], any strides
    losses    [B, LEVELS]: each program's share of the loss
    saved     [B, C + LEVELS * S * 2]: f' of the pooled probabilities, then each softmax's peak and log-sum
"""

import math

import triton
import triton.language as tl

from hitfast.ops.entropy import SMALLEST_PROBABILITY

LOG_FLOOR = tl.constexpr(math.log(SMALLEST_PROBABILITY))
LOWEST = tl.constexpr(-3.4028234e38)  # finite, so that a tile of nothing but -inf never subtracts infinities


@triton.jit
def _level_range(level: tl.tensor, ENDS: tl.constexpr, LEVELS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    start = tl.full((), 0, tl.int32)
    end = tl.full((), ENDS[0], tl.int32)
    for deeper in tl.static_range(1, LEVELS):
        start = tl.where(level == deeper, ENDS[deeper - 1], start)
        end = tl.where(level == deeper, ENDS[deeper], end)
    return start, end


@triton.jit
def _load_logits(
    rows: tl.tensor, has_row: tl.tensor, classes: tl.tensor, end: tl.tensor, stride: tl.tensor
) -> tl.tensor:
    """A float32 tile; -inf, and so probability 0, outside the level and past the last sample."""
    inside = has_row[:, None] & (classes < end)[None, :]
    tile = tl.load(rows[:, None] + classes[None, :].to(tl.int64) * stride, inside, other=float("-inf"))
    return tile.to(tl.float32)


@triton.jit
def _log_softmax(tile: tl.tensor, statistics: tl.tensor, has_row: tl.tensor) -> tl.tensor:
    # Kept apart, because peak + log_sum would round log_sum away under a large peak.
    peak = tl.load(statistics, has_row, other=0.0)
    log_sum = tl.load(statistics + 1, has_row, other=0.0)
    return (tile - peak[:, None]) - log_sum[:, None]


@triton.jit
def _slope(log_p: tl.tensor) -> tl.tensor:
    """The derivative of p log max(p, floor)."""
    return tl.where(log_p < LOG_FLOOR, LOG_FLOOR, log_p + 1.0)


@triton.jit
def forward(
    logits: tl.tensor,
    below: tl.tensor,
    losses: tl.tensor,
    saved: tl.tensor,
    samples: tl.tensor,
    stride_b: tl.tensor,
    stride_s: tl.tensor,
    stride_c: tl.tensor,
    below_stride_b: tl.tensor,
    below_stride_c: tl.tensor,
    ENDS: tl.constexpr,
    LEVELS: tl.constexpr,
    TILE_S: tl.constexpr,
    TILE_C: tl.constexpr,
) -> None:
    """Grid: (B, LEVELS)."""
    target, level = tl.program_id(0).to(tl.int64), tl.program_id(1)
    start, end = _level_range(level, ENDS, LEVELS)
    logits += target * stride_b
    below += target * below_stride_b
    saved += target * (ENDS[LEVELS - 1] + LEVELS * samples * 2)
    statistics = saved + ENDS[LEVELS - 1] + level * samples * 2

    for first_sample in range(0, samples, TILE_S):
        sample = first_sample + tl.arange(0, TILE_S)
        has_row = sample < samples
        rows = logits + sample.to(tl.int64) * stride_s
        peak = tl.full((TILE_S,), LOWEST, tl.float32)
        total = tl.zeros((TILE_S,), tl.float32)
        for first_class in range(start, end, TILE_C):
            tile = _load_logits(rows, has_row, first_class + tl.arange(0, TILE_C), end, stride_c)
            new_peak = tl.maximum(peak, tl.max(tile, 1))
            total = total * tl.exp(peak - new_peak) + tl.sum(tl.exp(tile - new_peak[:, None]), 1)
            peak = new_peak
        tl.store(statistics + sample * 2, peak, has_row)
        tl.store(statistics + sample * 2 + 1, tl.log(tl.where(has_row, total, 1.0)), has_row)
    tl.debug_barrier()  # other threads of this program read the statistics back

    loss = tl.zeros((TILE_C,), tl.float32)
    for first_class in range(start, end, TILE_C):
        classes = first_class + tl.arange(0, TILE_C)
        sum_p = tl.zeros((TILE_C,), tl.float32)
        sum_p_log_p = tl.zeros((TILE_C,), tl.float32)
        for first_sample in range(0, samples, TILE_S):
            sample = first_sample + tl.arange(0, TILE_S)
            has_row = sample < samples
            tile = _load_logits(logits + sample.to(tl.int64) * stride_s, has_row, classes, end, stride_c)
            log_p = _log_softmax(tile, statistics + sample * 2, has_row)
            p = tl.exp(log_p)
            sum_p += tl.sum(p, 0)
            sum_p_log_p += tl.sum(p * tl.maximum(log_p, LOG_FLOOR), 0)
        log_pooled = tl.log(tl.maximum(sum_p / samples, 1e-30))
        counted = tl.load(below + classes.to(tl.int64) * below_stride_c, classes < end, other=0).to(tl.float32)
        loss += counted * (sum_p * tl.maximum(log_pooled, LOG_FLOOR) - sum_p_log_p)
        tl.store(saved + classes, _slope(log_pooled), classes < end)
    tl.store(losses + target * LEVELS + level, tl.sum(loss) / samples / tl.num_programs(0))


@triton.jit
def backward(
    logits: tl.tensor,
    below: tl.tensor,
    saved: tl.tensor,
    grad_loss: tl.tensor,
    grad_logits: tl.tensor,
    targets: tl.tensor,
    samples: tl.tensor,
    stride_b: tl.tensor,
    stride_s: tl.tensor,
    stride_c: tl.tensor,
    below_stride_b: tl.tensor,
    below_stride_c: tl.tensor,
    ENDS: tl.constexpr,
    LEVELS: tl.constexpr,
    TILE_S: tl.constexpr,
    TILE_C: tl.constexpr,
) -> None:
    """Grid: (B * tiles of samples, LEVELS), as the saved slopes are all that ties the samples together.

    With g = d loss / d p, a softmax's gradient is p (g - sum p g): one sweep takes the sum, the next one stores.
    """
    sample_tiles = tl.cdiv(samples, TILE_S)
    target, level = (tl.program_id(0) // sample_tiles).to(tl.int64), tl.program_id(1)
    sample = tl.program_id(0) % sample_tiles * TILE_S + tl.arange(0, TILE_S)
    has_row = sample < samples
    start, end = _level_range(level, ENDS, LEVELS)
    rows = logits + target * stride_b + sample.to(tl.int64) * stride_s
    grad_rows = grad_logits + (target * samples + sample) * ENDS[LEVELS - 1]
    below += target * below_stride_b
    saved += target * (ENDS[LEVELS - 1] + LEVELS * samples * 2)
    statistics = saved + ENDS[LEVELS - 1] + (level * samples + sample) * 2
    scale = tl.load(grad_loss) / samples / targets

    expected_g = tl.zeros((TILE_S,), tl.float32)
    for sweep in tl.static_range(2):
        for first_class in range(start, end, TILE_C):
            classes = first_class + tl.arange(0, TILE_C)
            log_p = _log_softmax(_load_logits(rows, has_row, classes, end, stride_c), statistics, has_row)
            counted = tl.load(below + classes.to(tl.int64) * below_stride_c, classes < end, other=0).to(tl.float32)
            pooled_slope = tl.load(saved + classes, classes < end, other=0.0)
            g = counted[None, :] * (pooled_slope[None, :] - _slope(log_p))
            if sweep == 0:
                expected_g += tl.sum(tl.exp(log_p) * g, 1)
            else:
                grad = scale * tl.exp(log_p) * (g - expected_g[:, None])
                tl.store(grad_rows[:, None] + classes[None, :], grad, has_row[:, None] & (classes < end)[None, :])
