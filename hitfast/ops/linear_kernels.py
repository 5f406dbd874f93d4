"""Linear layers inside a Triton program, and the kernel of their weights' gradients. This module imports Triton.

A fused network keeps a tape for each layer: the rows that went in, and the gradients of the rows that came out. Tapes
are 16-bit, and products take their operands in that dtype. Weights, sums and everything else are float32.

    weight    [OUTPUTS, INPUTS]
    tape      [rows, INPUTS] or [rows, OUTPUTS]
"""

import triton
import triton.language as tl

from hitfast.ops import linear_tapes

TILE, RUN = tl.constexpr(linear_tapes.TILE), tl.constexpr(linear_tapes.RUN)


@triton.jit
def at(matrix: tl.tensor, rows: tl.tensor, columns: tl.tensor, width: tl.tensor) -> tl.tensor:
    """Pointers to a tile of a dense matrix."""
    return matrix + rows[:, None] * width + columns[None, :]


@triton.jit
def tile(matrix: tl.tensor, rows: tl.tensor, columns: tl.tensor, height: tl.tensor, width: tl.tensor) -> tl.tensor:
    """With zeros beyond the matrix."""
    return tl.load(at(matrix, rows, columns, width), (rows < height)[:, None] & (columns < width)[None, :], other=0.0)


@triton.jit
def store_tile(
    matrix: tl.tensor, rows: tl.tensor, columns: tl.tensor, height: tl.tensor, width: tl.tensor, values: tl.tensor
) -> None:
    tl.store(at(matrix, rows, columns, width), values, (rows < height)[:, None] & (columns < width)[None, :])


@triton.jit
def _one_tile(tapes: tl.tuple, share: tl.tensor, height: tl.tensor, outputs: tl.tensor, inputs: tl.tensor) -> None:
    across = tl.cdiv(inputs, TILE)
    top, left = tl.program_id(0) // across * TILE, tl.program_id(0) % across * TILE
    if top < outputs:
        units, columns = top + tl.arange(0, TILE), left + tl.arange(0, TILE)
        of_weight, of_bias = tl.zeros((TILE, TILE), tl.float32), tl.zeros((TILE, TILE), tl.float32)
        for start in range(0, RUN, TILE):
            rows = tl.program_id(2).to(tl.int64) * RUN + start + tl.arange(0, TILE)
            gradient = tile(tapes[1], rows, units, height, outputs)
            of_weight = tl.dot(tl.trans(gradient), tile(tapes[0], rows, columns, height, inputs), of_weight)
            of_bias += gradient.to(tl.float32)
        store_tile(share, units, columns, outputs, inputs, of_weight)
        tl.store(share + outputs * inputs + units, tl.sum(of_bias, 0), (units < outputs) & (left == 0))


@triton.jit
def weight_gradients(
    input_tapes: tl.tuple,
    gradient_tapes: tl.tuple,
    shares: tl.tensor,
    height: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    STARTS: tl.constexpr,
    LAYERS: tl.constexpr,
) -> None:
    """Grid: (the most tiles of any weight, layers, runs of rows). A run's share is each weight and then its bias."""
    x, dy, outputs, inputs, start = input_tapes[0], gradient_tapes[0], 0, 0, 0
    for i in tl.static_range(LAYERS):
        if tl.program_id(1) == i:
            x, dy, outputs, inputs, start = input_tapes[i], gradient_tapes[i], OUTPUTS[i], INPUTS[i], STARTS[i]
    share = shares + tl.program_id(2).to(tl.int64) * STARTS[LAYERS] + start
    if (outputs | inputs) % 8 == 0:  # spelled out, so that the compiler copies 16 bytes at a time
        _one_tile((x, dy), share, height, outputs // 8 * 8, inputs // 8 * 8)
    else:
        _one_tile((x, dy), share, height, outputs, inputs)
