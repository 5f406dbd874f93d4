"""The shape transformer's losses. A loss is one number, so its kernel finds the slopes too, and backward scales them.

`dtype` is as in `transformer.py`.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from hitfast.ops.dispatch import Op
from hitfast.ops.library import define_operator
from hitfast.ops.linear_tapes import sample_weights, total, wants_kernel, weight_gradients
from hitfast.ops.selfcheck import TOLERANCES, Sample

HIDDEN = 128
LEAK = 0.2
_MOST_INPUTS, _MOST_CLASSES = 128, 64
_ROWS, _BLOCK = 16, 4096  # of a program of the critic, and of the distance


def mean_distance(x: Tensor, target: Tensor, scale: float, dtype: torch.dtype, *, squared: bool = False) -> Tensor:
    """`scale` times the L1 loss, or the squared one."""
    unsupported = "the target needs a gradient" if target.requires_grad else ""
    if wants_kernel(x, dtype) and _OP.use_kernel(x, unsupported):
        return _Distance.apply(x, target, scale, squared)
    return scale * (F.mse_loss if squared else F.l1_loss)(x, target)


def critic_loss(
    x: Tensor, classes: Tensor, weights: Sequence[Tensor], scale: float, dtype: torch.dtype, *, real: int | None = None
) -> Tensor:
    """`scale` times the mean loss of a perceptron that has two layers of HIDDEN units, and an output for each class.

    It is the cross-entropy with the one-hot `classes`. Given `real`, it is the squared error of the own class's
    output, which should be 1 in the first `real` rows and 0 in the others.
    """
    fits = x.shape[1] <= _MOST_INPUTS and classes.shape[1] <= _MOST_CLASSES
    unsupported = "" if fits else f"the kernel takes up to {_MOST_INPUTS} inputs and {_MOST_CLASSES} classes"
    if wants_kernel(x, dtype) and _OP.use_kernel(x, unsupported):
        return _Critic.apply(x, classes, scale, real, dtype, *weights)
    for layer in weights[:2], weights[2:4]:
        x = F.leaky_relu(F.linear(x, *layer), LEAK)
    logits = F.linear(x, *weights[4:])
    if real is None:
        return scale * F.cross_entropy(logits, classes)
    wanted = torch.arange(len(x), device=x.device) < real
    return scale * F.mse_loss((logits * classes).sum(1), wanted.to(classes.dtype))


class _Distance(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, target: Tensor, scale: float, squared: bool) -> Tensor:
        loss, ctx.slopes = _distance(x.contiguous(), target.expand_as(x).contiguous(), scale, squared)
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.slopes * grad, None, None, None


class _Critic(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, classes: Tensor, scale: float, real: int | None, dtype: torch.dtype, *weights: Tensor
    ) -> Tensor:
        x, classes, *dense = (tensor.contiguous() for tensor in (x, classes, *weights))
        loss, ctx.slopes, ctx.inputs, ctx.gradients = _critic(x, classes, dense, scale, real, dtype)
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        trained = any(ctx.needs_input_grad[5:])
        of_weights = weight_gradients(ctx.inputs, ctx.gradients, grad) if trained else [None] * 6
        return ctx.slopes * grad if ctx.needs_input_grad[0] else None, None, None, None, None, *of_weights


def _allocate_distance(x: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return x.new_empty(()), torch.empty_like(x)


def _run_distance(x: Tensor, target: Tensor, scale: float, squared: bool) -> tuple[Tensor, Tensor]:
    from hitfast.ops.outline_loss_kernels import distance

    losses, slopes = x.new_empty(-(-x.numel() // _BLOCK)), torch.empty_like(x)
    with torch.cuda.device(x.get_device()):  # Triton launches on the current device
        distance[losses.shape](x, target, losses, slopes, x.numel(), scale / x.numel(), squared, _BLOCK, num_warps=16)
    return total(losses), slopes


def _allocate_critic(
    x: Tensor, classes: Tensor, weights: Sequence[Tensor], scale: float, real: int | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor, list[Tensor], list[Tensor]]:
    inputs, gradients = ([x.new_empty(len(x), w.shape[axis], dtype=dtype) for w in weights[::2]] for axis in (1, 0))
    return x.new_empty(()), torch.empty_like(x), inputs, gradients


def _run_critic(
    x: Tensor, classes: Tensor, weights: Sequence[Tensor], scale: float, real: int | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor, list[Tensor], list[Tensor]]:
    from hitfast.ops.outline_loss_kernels import critic

    _, slopes, inputs, gradients = _allocate_critic(x, classes, weights, scale, real, dtype)
    losses, sizes = x.new_empty(-(-len(x) // _ROWS)), (x.shape[1], classes.shape[1])
    tensors = x, classes, tuple(weights), losses, slopes, tuple(inputs), tuple(gradients)
    tiles = (max(16, 1 << (size - 1).bit_length()) for size in sizes)
    with torch.cuda.device(x.get_device()):
        critic[losses.shape](*tensors, len(x), real, scale / len(x), *sizes, *tiles, _ROWS, num_warps=8, maxnreg=255)
    return total(losses), slopes, inputs, gradients


def _samples(generator: torch.Generator) -> Iterator[Sample]:
    """At the default sizes, so that Triton compiles little for this check alone."""
    outlines, target = torch.randn(2, 80, 32, 2, generator=generator)
    classes = torch.eye(2)[(torch.arange(64) % 8 == 0).long()]  # uneven, or the gradients' sums would nearly cancel

    def distance(x: Tensor, squared: bool) -> Tensor:
        return mean_distance(x, target.to(x), 0.5, torch.bfloat16, squared=squared)

    def judged(x: Tensor, *weights: Tensor, real: int | None) -> Tensor:
        return critic_loss(x, classes.to(x), weights, 0.5, torch.bfloat16, real=real)

    for squared in False, True:
        yield Sample(partial(distance, squared=squared), [outlines])
    for inputs, real in (24, None), (128, 48):
        weights = sample_weights(generator, [(HIDDEN, inputs), (HIDDEN, HIDDEN), (2, HIDDEN)], [0, 1])
        x = torch.randn(len(classes), inputs, generator=generator)
        yield Sample(partial(judged, real=real), [x, *weights], TOLERANCES[torch.bfloat16])


_OP = Op("outline_losses", {"cuda": "triton"}, _samples)
_distance = define_operator(
    "mean_distance(Tensor x, Tensor target, float scale, bool squared) -> (Tensor, Tensor)",
    _run_distance,
    _allocate_distance,
)
_critic = define_operator(
    "critic_loss(Tensor x, Tensor classes, Tensor[] weights, float scale, int? real, ScalarType dtype)"
    " -> (Tensor, Tensor, Tensor[], Tensor[])",
    _run_critic,
    _allocate_critic,
)
