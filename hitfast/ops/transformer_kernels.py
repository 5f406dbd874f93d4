"""The shape transformer's encoder or decoder in Triton, one program an outline. This module imports Triton.

An outline's tokens, [K, W], stay in registers through all the blocks. The loops over heads, and over halves of the
feed-forward layer, are not unrolled: Triton then copies their weights to shared memory ahead of use.

    blocks       for each: the weight and bias of qkv, mix, widen and narrow
    inputs       for each block: the tapes of what went into those four layers
    gradients    for each block: the tapes of their outputs' gradients
    saved        for each block: qkv's output, [N K, 3 W], and its two norms' scales, [N K, 2]
    end          the encoder's embedding or the decoder's last layer, with its own tapes
"""

import triton
import triton.language as tl

from hitfast.ops import transformer
from hitfast.ops.linear_kernels import at

EPS, HEAD = tl.constexpr(transformer.EPS), tl.constexpr(transformer.HEAD_WIDTH)
SHARPNESS = tl.constexpr(transformer.HEAD_WIDTH**-0.5)


@triton.jit
def _norm(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    centred = x - (tl.sum(x, 1) / x.shape[1])[:, None]
    scale = tl.rsqrt(tl.sum(centred * centred, 1) / x.shape[1] + EPS)
    return centred * scale[:, None], scale


@triton.jit
def _norm_gradient(gradient: tl.tensor, normed: tl.tensor, scale: tl.tensor) -> tl.tensor:
    normed = normed.to(tl.float32)
    along = tl.sum(gradient, 1)[:, None] + normed * tl.sum(gradient * normed, 1)[:, None]
    return (gradient - along / gradient.shape[1]) * scale[:, None]


@triton.jit
def _attention(queries: tl.tensor, keys: tl.tensor) -> tl.tensor:
    scores = tl.dot(queries, tl.trans(keys)) * SHARPNESS
    odds = tl.exp(scores - tl.max(scores, 1)[:, None])
    return odds * (1 / tl.sum(odds, 1))[:, None]


@triton.jit
def _linear(x: tl.tensor, weight: tl.tensor, bias: tl.tensor) -> tl.tensor:
    return tl.dot(x, tl.trans(weight.to(x.dtype))) + bias[None, :]


@triton.jit
def _block(x: tl.tensor, rows: tl.tensor, weights: tl.tuple, inputs: tl.tuple, saved: tl.tuple) -> tl.tensor:
    qkv, qkv_bias, mix, mix_bias, widen, widen_bias, narrow, narrow_bias = weights
    W: tl.constexpr = x.shape[1]
    OPERAND: tl.constexpr = inputs[0].dtype.element_ty
    columns = tl.arange(0, W)

    mix_bias, narrow_bias = tl.load(mix_bias + columns), tl.load(narrow_bias + columns)
    normed, scale = _norm(x)
    normed = normed.to(OPERAND)
    tl.store(at(inputs[0], rows, columns, W), normed)
    tl.store(saved[1] + 2 * rows, scale)
    for start in range(0, W, HEAD):
        head = start + tl.arange(0, HEAD)
        for_q, q_bias = tl.load(at(qkv, head, columns, W)), tl.load(qkv_bias + head)
        for_k, k_bias = tl.load(at(qkv, head + W, columns, W)), tl.load(qkv_bias + head + W)
        for_v, v_bias = tl.load(at(qkv, head + 2 * W, columns, W)), tl.load(qkv_bias + head + 2 * W)
        mixing = tl.load(at(mix, columns, head, W)).to(OPERAND)
        q = _linear(normed, for_q, q_bias).to(OPERAND)
        k = _linear(normed, for_k, k_bias).to(OPERAND)
        v = _linear(normed, for_v, v_bias).to(OPERAND)
        attended = tl.dot(_attention(q, k).to(OPERAND), v).to(OPERAND)
        x = tl.dot(attended, tl.trans(mixing), x)
        tl.store(at(saved[0], rows, head, 3 * W), q)
        tl.store(at(saved[0], rows, head + W, 3 * W), k)
        tl.store(at(saved[0], rows, head + 2 * W, 3 * W), v)
        tl.store(at(inputs[1], rows, head, W), attended)
    x += mix_bias[None, :]

    normed, scale = _norm(x)
    normed = normed.to(OPERAND)
    tl.store(at(inputs[2], rows, columns, W), normed)
    tl.store(saved[1] + 2 * rows + 1, scale)
    for start in range(0, 2 * W, W):
        half = start + columns
        widening, bias = tl.load(at(widen, half, columns, W)), tl.load(widen_bias + half)
        narrowing = tl.load(at(narrow, columns, half, 2 * W)).to(OPERAND)
        hidden = tl.maximum(_linear(normed, widening, bias), 0.0, tl.PropagateNan.ALL).to(OPERAND)
        x = tl.dot(hidden, tl.trans(narrowing), x)
        tl.store(at(inputs[3], rows, half, 2 * W), hidden)
    return x + narrow_bias[None, :]


@triton.jit
def _block_gradient(
    dx: tl.tensor, rows: tl.tensor, weights: tl.tuple, inputs: tl.tuple, saved: tl.tuple, gradients: tl.tuple
) -> tl.tensor:
    qkv, mix, widen, narrow = weights[0], weights[2], weights[4], weights[6]
    W: tl.constexpr = dx.shape[1]
    OPERAND: tl.constexpr = inputs[0].dtype.element_ty
    columns = tl.arange(0, W)

    normed, scale = tl.load(at(inputs[2], rows, columns, W)), tl.load(saved[1] + 2 * rows + 1)
    d_out, d_normed = dx.to(OPERAND), tl.zeros_like(dx)
    tl.store(at(gradients[3], rows, columns, W), d_out)
    for start in range(0, 2 * W, W):
        half = start + columns
        narrowing = tl.load(at(narrow, columns, half, 2 * W)).to(OPERAND)
        widening = tl.load(at(widen, half, columns, W)).to(OPERAND)
        hidden = tl.load(at(inputs[3], rows, half, 2 * W))
        d_wide = tl.where(hidden.to(tl.float32) > 0, tl.dot(d_out, narrowing), 0.0).to(OPERAND)
        d_normed = tl.dot(d_wide, widening, d_normed)
        tl.store(at(gradients[2], rows, half, 2 * W), d_wide)
    dx += _norm_gradient(d_normed, normed, scale)

    normed, scale = tl.load(at(inputs[0], rows, columns, W)), tl.load(saved[1] + 2 * rows)
    d_out, d_normed = dx.to(OPERAND), tl.zeros_like(dx)
    tl.store(at(gradients[1], rows, columns, W), d_out)
    for start in range(0, W, HEAD):
        head = start + tl.arange(0, HEAD)
        q, for_q = tl.load(at(saved[0], rows, head, 3 * W)), tl.load(at(qkv, head, columns, W))
        k, for_k = tl.load(at(saved[0], rows, head + W, 3 * W)), tl.load(at(qkv, head + W, columns, W))
        v, for_v = tl.load(at(saved[0], rows, head + 2 * W, 3 * W)), tl.load(at(qkv, head + 2 * W, columns, W))
        d_attended = tl.dot(d_out, tl.load(at(mix, columns, head, W)).to(OPERAND)).to(OPERAND)
        shares, d_shares = _attention(q, k), tl.dot(d_attended, tl.trans(v))
        d_scores = (shares * (d_shares - tl.sum(shares * d_shares, 1)[:, None]) * SHARPNESS).to(OPERAND)
        dq, dk = tl.dot(d_scores, k).to(OPERAND), tl.dot(tl.trans(d_scores), q).to(OPERAND)
        dv = tl.dot(tl.trans(shares.to(OPERAND)), d_attended).to(OPERAND)
        d_normed = tl.dot(dq, for_q.to(OPERAND), d_normed)
        d_normed = tl.dot(dk, for_k.to(OPERAND), d_normed)
        d_normed = tl.dot(dv, for_v.to(OPERAND), d_normed)
        tl.store(at(gradients[0], rows, head, 3 * W), dq)
        tl.store(at(gradients[0], rows, head + W, 3 * W), dk)
        tl.store(at(gradients[0], rows, head + 2 * W, 3 * W), dv)
    return dx + _norm_gradient(d_normed, normed, scale)


@triton.jit
def forward(
    source: tl.tensor,
    blanked: tl.tensor,
    out: tl.tensor,
    end: tl.tuple,
    end_inputs: tl.tensor,
    blocks: tl.tuple,
    inputs: tl.tuple,
    saved: tl.tuple,
    K: tl.constexpr,
    W: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """With `blanked`, the encoder: from points to tokens. Without, the decoder: from tokens to points."""
    rows, columns = tl.program_id(0).to(tl.int64) * K + tl.arange(0, K), tl.arange(0, W)
    if blanked is not None:
        weight, bias, blank, ids = end
        x = tl.load(bias + columns)[None, :] + tl.zeros((K, W), tl.float32)
        for axis in tl.static_range(2):
            place = tl.load(source + 2 * rows + axis)
            x += place[:, None] * tl.load(weight + 2 * columns + axis)[None, :]
            tl.store(end_inputs + 2 * rows + axis, place)
        x = tl.where(tl.load(blanked + rows)[:, None], tl.load(blank + columns)[None, :], x)
        x += tl.load(at(ids, tl.arange(0, K), columns, W))
    else:
        x = tl.load(at(source, rows, columns, W))
    for i in tl.static_range(BLOCKS):
        x = _block(x, rows, blocks[i], inputs[i], saved[i])
    if blanked is not None:
        tl.store(at(out, rows, columns, W), x)
    else:
        tl.store(at(end_inputs, rows, columns, W), x)
        for axis in tl.static_range(2):
            place = tl.sum(x * tl.load(end[0] + axis * W + columns)[None, :], 1)
            tl.store(out + 2 * rows + axis, place + tl.load(end[1] + axis))


@triton.jit
def backward(
    d_out: tl.tensor,
    blanked: tl.tensor,
    d_tokens: tl.tensor,
    end: tl.tuple,
    end_gradients: tl.tuple,
    blocks: tl.tuple,
    inputs: tl.tuple,
    saved: tl.tuple,
    gradients: tl.tuple,
    K: tl.constexpr,
    W: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """`d_tokens` is the gradient of the first block's input."""
    rows, columns = tl.program_id(0).to(tl.int64) * K + tl.arange(0, K), tl.arange(0, W)
    if blanked is not None:
        dx = tl.load(at(d_out, rows, columns, W))
    else:
        dx = tl.zeros((K, W), tl.float32)
        for axis in tl.static_range(2):
            d_place = tl.load(d_out + 2 * rows + axis)
            dx += d_place[:, None] * tl.load(end[0] + axis * W + columns)[None, :]
            tl.store(end_gradients[0] + 2 * rows + axis, d_place)
    for i in tl.static_range(BLOCKS - 1, -1, -1):
        dx = _block_gradient(dx, rows, blocks[i], inputs[i], saved[i], gradients[i])
    tl.store(at(d_tokens, rows, columns, W), dx)
    if blanked is not None:
        withheld = tl.load(blanked + rows)[:, None]
        tl.store(at(end_gradients[0], rows, columns, W), tl.where(withheld, 0.0, dx))
        tl.store(at(end_gradients[1], rows, columns, W), tl.where(withheld, dx, 0.0))
