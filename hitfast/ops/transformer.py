"""The two halves of the shape transformer, each as one launch forward and one backward.

`blocks` is the weight and bias of each block's four layers: qkv, mix, widen and narrow. `dtype` is the narrowest in
which a kernel may take the operands of the blocks' products; the references compute in the dtype of their input.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from hitfast.ops.dispatch import Op
from hitfast.ops.library import define_operator
from hitfast.ops.linear_tapes import sample_weights, wants_kernel, weight_gradients
from hitfast.ops.selfcheck import TOLERANCES, Sample

EPS = 1e-5
HEAD_WIDTH = 32
_POINTS, _WIDTHS, _MOST_BLOCKS = (16, 32), (32, 64), 4  # that the kernels cover: larger tiles would spill
_STAGES = 3  # so that the weights of both heads, or both halves, are on their way at once


def encode_points(
    points: Tensor, blanked: Tensor, embedding: Sequence[Tensor], blocks: Sequence[Tensor], dtype: torch.dtype
) -> Tensor:
    """Points [N, K, 2] to tokens [N, K, W]. `blanked` [N, K, 1] marks those whose place is withheld.

    `embedding` is a weight and a bias for the places, the word that stands for a withheld one, and the ids [K, W].
    """
    weight, bias, blank, ids = embedding
    unsupported = "the points need a gradient" if points.requires_grad else _unsupported(ids.shape, blocks)
    if wants_kernel(points, dtype) and _OP.use_kernel(points, unsupported):
        return _Half.apply(points, blanked, dtype, *embedding, *blocks)
    return blocks_reference(torch.where(blanked, blank, F.linear(points, weight, bias)) + ids, blocks)


def decode_points(tokens: Tensor, place: Sequence[Tensor], blocks: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """Tokens [N, K, W] through the blocks, and then through the weight and bias `place` to points [N, K, 2]."""
    if wants_kernel(tokens, dtype) and _OP.use_kernel(tokens, _unsupported(tokens.shape[1:], blocks)):
        return _Half.apply(tokens, None, dtype, *place, *blocks)
    return F.linear(blocks_reference(tokens, blocks), *place)


def blocks_reference(x: Tensor, blocks: Sequence[Tensor]) -> Tensor:
    """Self-attention and a feed-forward layer, each after a layer norm with no scale or shift."""
    width = x.shape[-1]
    heads = math.gcd(width, max(1, width // HEAD_WIDTH))
    for qkv, mix, widen, narrow in _groups(_groups(blocks, 2), 4):
        parts = F.linear(F.layer_norm(x, [width], eps=EPS), *qkv).unflatten(2, (3, heads, -1)).unbind(2)
        queries, keys, values = (part.transpose(1, 2) for part in parts)
        x = x + F.linear(F.scaled_dot_product_attention(queries, keys, values).transpose(1, 2).flatten(2), *mix)
        x = x + F.linear(F.linear(F.layer_norm(x, [width], eps=EPS), *widen).relu(), *narrow)
    return x


def _groups(items: Sequence[Any], size: int) -> tuple[tuple[Any, ...], ...]:
    return tuple(tuple(items[start : start + size]) for start in range(0, len(items), size))


def _unsupported(shape: Sequence[int], blocks: Sequence[Tensor]) -> str:
    if shape[0] in _POINTS and shape[1] in _WIDTHS and len(blocks) <= 8 * _MOST_BLOCKS:
        return ""
    return f"the kernel takes 16 or 32 points, a width of 32 or 64, and up to {_MOST_BLOCKS} blocks"


class _Half(torch.autograd.Function):
    """The encoder if it is given `blanked`, and else the decoder. `weights` are its end's and then its blocks'."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, blanked: Tensor | None, dtype: torch.dtype, *weights: Tensor) -> Tensor:
        split = 2 if blanked is None else 4
        blanked = None if blanked is None else blanked.expand(*source.shape[:2], 1).contiguous()
        dense = [weight.contiguous() for weight in weights]
        out, inputs, saved = _forward(source.contiguous(), blanked, dense[:split], dense[split:], dtype)
        ctx.save_for_backward(blanked, *dense)
        ctx.split, ctx.inputs, ctx.saved = split, inputs, saved
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        blanked, *weights = ctx.saved_tensors
        end, blocks, inputs = weights[: ctx.split], weights[ctx.split :], ctx.inputs
        d_tokens, gradients = _backward(grad.contiguous(), blanked, end, blocks, inputs, ctx.saved)
        if blanked is None:
            return d_tokens, None, None, *weight_gradients(inputs, gradients)
        # The blank word is the bias of a second embedding, which only the withheld points reach.
        weight, bias, _, blank, *of_blocks = weight_gradients([inputs[0], *inputs], gradients)
        return None, None, None, weight, bias, blank, d_tokens.sum(0), *of_blocks


def _tapes(like: Tensor, widths: Sequence[int], dtype: torch.dtype) -> list[Tensor]:
    return [like.new_empty(like.shape[0] * like.shape[1], width, dtype=dtype) for width in widths]


def _allocate(
    source: Tensor, blanked: Tensor | None, end: Sequence[Tensor], blocks: Sequence[Tensor], dtype: torch.dtype
) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    width, saved = blocks[0].shape[1], []
    for _ in blocks[::8]:
        saved += _tapes(source, [3 * width], dtype) + _tapes(source, [2], torch.float32)
    inputs = _tapes(source, [weight.shape[1] for weight in (end[0], *blocks[::2])], dtype)
    return source.new_empty(*source.shape[:2], len(end[0])), inputs, saved


def _run(
    source: Tensor, blanked: Tensor | None, end: Sequence[Tensor], blocks: Sequence[Tensor], dtype: torch.dtype
) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    from hitfast.ops.transformer_kernels import forward

    out, inputs, saved = _allocate(source, blanked, end, blocks, dtype)
    _launch(forward, source, blanked, out, tuple(end), inputs[0], *_by_block(blocks, inputs, saved))
    return out, inputs, saved


def _allocate_gradients(
    grad: Tensor, blanked: Tensor | None, end: Sequence[Tensor], blocks: Sequence[Tensor], *tapes: Sequence[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    layers = [end[0]] * (1 if blanked is None else 2) + list(blocks[::2])
    d_tokens = grad.new_empty(*grad.shape[:2], blocks[0].shape[1])
    return d_tokens, _tapes(grad, list(map(len, layers)), tapes[0][0].dtype)


def _run_backward(
    grad: Tensor, blanked: Tensor | None, end: Sequence[Tensor], blocks: Sequence[Tensor], *tapes: Sequence[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    from hitfast.ops.transformer_kernels import backward

    d_tokens, gradients = _allocate_gradients(grad, blanked, end, blocks, *tapes)
    of_end, of_blocks = tuple(gradients[: -len(blocks) // 2]), _groups(gradients[-len(blocks) // 2 :], 4)
    _launch(backward, grad, blanked, d_tokens, tuple(end), of_end, *_by_block(blocks, *tapes), of_blocks)
    return d_tokens, gradients


def _by_block(blocks: Sequence[Tensor], inputs: Sequence[Tensor], saved: Sequence[Tensor]) -> tuple[Any, ...]:
    return _groups(blocks, 8), _groups(inputs[1:], 4), _groups(saved, 2)


def _launch(kernel: Any, first: Tensor, blanked: Tensor | None, result: Tensor, *others: Any) -> None:
    sizes = {"K": first.shape[1], "W": max(first.shape[2], result.shape[2]), "BLOCKS": len(others[-1])}
    with torch.cuda.device(first.get_device()):  # Triton launches on the current device
        kernel[(len(first),)](first, blanked, result, *others, **sizes, num_stages=_STAGES, maxnreg=255)


def _samples(generator: torch.Generator) -> Iterator[Sample]:
    """At the default sizes, so that Triton compiles little for this check alone."""
    count, points, width = 7, 32, 64
    block = [(3 * width, width), (width, width), (2 * width, width), (width, 2 * width)]
    places, tokens = (torch.randn(count, points, size, generator=generator) for size in (2, width))
    blanked = torch.rand(count, points, 1, generator=generator) < 0.3

    def encode(*weights: Tensor) -> Tensor:
        given = places.to(weights[0]), blanked.to(weights[0].device)
        return encode_points(*given, weights[:4], weights[4:], torch.bfloat16)

    def decode(tokens: Tensor, *weights: Tensor) -> Tensor:
        return decode_points(tokens, weights[:2], weights[2:], torch.bfloat16)

    blocks, tolerance = sample_weights(generator, 2 * block, [2, 6]), TOLERANCES[torch.bfloat16]
    embed, place = (sample_weights(generator, [shape], []) for shape in ((width, 2), (2, width)))
    yield Sample(encode, [*embed, tokens[0, 0], tokens[1], *blocks], tolerance)
    yield Sample(decode, [tokens, *place, *blocks], tolerance)


_ARGUMENTS = "Tensor? blanked, Tensor[] end, Tensor[] blocks"
_OP = Op("shape_transformer", {"cuda": "triton"}, _samples)
_forward = define_operator(
    f"shape_transformer(Tensor source, {_ARGUMENTS}, ScalarType dtype) -> (Tensor, Tensor[], Tensor[])", _run, _allocate
)
_backward = define_operator(
    f"shape_transformer_backward(Tensor grad, {_ARGUMENTS}, Tensor[] inputs, Tensor[] saved) -> (Tensor, Tensor[])",
    _run_backward,
    _allocate_gradients,
)
