"""What the fused networks share: above all, their layers' gradients in one launch, from their kernels' tapes."""

import math
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from hitfast.ops.dispatch import runs_eagerly
from hitfast.ops.launch import on_gpu
from hitfast.ops.library import define_operator

TILE = 64
RUN = 512  # rows of a program; the default decoder then has 204 programs, which an H100 runs in one wave


def wants_kernel(x: Tensor, dtype: torch.dtype) -> bool:
    """Whether products may take operands of this dtype, on a GPU. Asked for float32, the ops take their references."""
    return dtype.itemsize == 2 and x.dtype == torch.float32 and len(x) > 0 and on_gpu(x) and runs_eagerly(x)


def weight_gradients(
    inputs: Sequence[Tensor], gradients: Sequence[Tensor], scale: Tensor | None = None
) -> list[Tensor]:
    """Of each layer's weight and then its bias, from what went into it and the gradient of what came out."""
    flat, shapes = _sums(inputs, gradients), _shapes(inputs, gradients)
    parts = (flat if scale is None else flat * scale).split(list(map(math.prod, shapes)))
    return list(map(Tensor.view, parts, shapes))


def total(shares: Tensor) -> Tensor:
    """The sum of the programs' shares, in a fixed order, and with no launch for a single one."""
    return shares.sum(0) if len(shares) > 1 else shares.view(shares.shape[1:]).detach()


def sample_weights(generator: torch.Generator, shapes: Sequence[tuple[int, int]], gated: Sequence[int]) -> list[Tensor]:
    """Layers of these (outputs, inputs). No output of a `gated` one is near 0, where rounding would flip its slope."""
    weights = []
    for i, (outputs, inputs) in enumerate(shapes):
        weight, bias = torch.randn(outputs, inputs, generator=generator), torch.randn(outputs, generator=generator)
        weights += [weight / (inputs**0.5 * 8), bias.sign()] if i in gated else [weight / inputs**0.5, bias / 4]
    return weights


def _shapes(inputs: Sequence[Tensor], gradients: Sequence[Tensor]) -> list[tuple[int, ...]]:
    layers = [(dy.shape[1], x.shape[1]) for x, dy in zip(inputs, gradients, strict=True)]
    return [shape for layer in layers for shape in (layer, layer[:1])]


def _starts(inputs: Sequence[Tensor], gradients: Sequence[Tensor]) -> tuple[int, ...]:
    """Of each layer's weight in the flat result, and then its end."""
    return tuple(accumulate(map(math.prod, _shapes(inputs, gradients)), initial=0))[::2]


def _allocate(inputs: Sequence[Tensor], gradients: Sequence[Tensor]) -> Tensor:
    return inputs[0].new_empty(_starts(inputs, gradients)[-1], dtype=torch.float32)


def _run(inputs: Sequence[Tensor], gradients: Sequence[Tensor]) -> Tensor:
    from hitfast.ops import linear_kernels

    height, starts = len(inputs[0]), _starts(inputs, gradients)
    ins, outs = (tuple(tape.shape[1] for tape in tapes) for tapes in (inputs, gradients))
    grid = max(_tiles(a) * _tiles(b) for a, b in zip(ins, outs, strict=True)), len(ins), -(-height // RUN)
    shares = inputs[0].new_empty(grid[2], starts[-1], dtype=torch.float32)
    with torch.cuda.device(shares.get_device()):  # Triton launches on the current device
        linear_kernels.weight_gradients[grid](
            tuple(inputs), tuple(gradients), shares, height, outs, ins, starts, len(ins)
        )
    return total(shares)


def _tiles(length: int) -> int:
    return -(-length // TILE)


_sums = define_operator("weight_gradients(Tensor[] inputs, Tensor[] gradients) -> Tensor", _run, _allocate)
