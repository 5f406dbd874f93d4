"""HIT's entropy loss over the levels of a category tree."""

from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from hitfast.ops.dispatch import Op
from hitfast.ops.kl import at_least_float32, unsupported_parameters
from hitfast.ops.launch import launch, on_cpu_kernels
from hitfast.ops.library import define_operator, reference_gradients
from hitfast.ops.selfcheck import Sample

SMALLEST_PROBABILITY = 1e-12
# Logits in a program's tile: the most that four warps hold without spilling. Backward keeps more values for each.
FORWARD_TILE, BACKWARD_TILE = 8192, 4096
WIDEST_TILE, TALLEST_TILE = 1024, 64


def entropy_loss(logits: Tensor, below: Tensor, level_sizes: Sequence[int]) -> Tensor:
    """Mean entropy of each sample minus the entropy of their mean, over each target's descendants. At least float32.

    Args:
        logits: [B, S, C], S samples for each of B targets.
        below: [B, C], true for the proper descendants of each target.
        level_sizes: the classes on each level of the tree, C in all. Each level has its own softmax.
    """
    sizes = tuple(level_sizes)
    if logits.ndim != 3 or not sizes or min(sizes) < 1 or sum(sizes) != logits.shape[2]:
        raise ValueError(
            f"entropy_loss takes logits [B, S, C] and positive level sizes that add up to C, "
            f"not {[*logits.shape]} and {[*sizes]}"
        )
    expected = logits.shape[0], logits.shape[2]
    if below.shape != expected:
        raise ValueError(f"entropy_loss takes below as [B, C] = {[*expected]}, not {[*below.shape]}")
    unsupported = unsupported_parameters((logits,))
    if below.dtype != torch.bool or below.device != logits.device:
        unsupported = "below is not a bool tensor on the device of the logits"
    if not _OP.use_kernel(logits, unsupported):
        return entropy_loss_reference(logits, below, sizes)
    return _forward(logits.float() if on_cpu_kernels(logits) else logits, below, sizes)


def entropy_loss_reference(logits: Tensor, below: Tensor, level_sizes: Sequence[int]) -> Tensor:
    p = torch.cat([level.softmax(-1) for level in at_least_float32(logits).split(list(level_sizes), -1)], -1)
    return ((_p_log_p(p.mean(1)) - _p_log_p(p).mean(1)) * below).sum(-1).mean()


def _p_log_p(p: Tensor) -> Tensor:
    return p * p.clamp_min(SMALLEST_PROBABILITY).log()


@lru_cache(maxsize=64)
def kernel_constants(level_sizes: tuple[int, ...], samples: int, tile: int) -> dict[str, Any]:
    """The compile-time arguments of either kernel, for tiles of at most `tile` logits."""
    width = min(1 << (max(level_sizes) - 1).bit_length(), WIDEST_TILE)
    height = min(1 << (samples - 1).bit_length(), tile // width, TALLEST_TILE)
    return {"ENDS": tuple(accumulate(level_sizes)), "LEVELS": len(level_sizes), "TILE_S": height, "TILE_C": width}


def _allocate(logits: Tensor, below: Tensor, level_sizes: Sequence[int]) -> tuple[Tensor, Tensor]:
    return logits.new_empty((), dtype=torch.float32), _allocate_saved(logits, level_sizes)


def _allocate_saved(logits: Tensor, level_sizes: Sequence[int]) -> Tensor:
    targets, samples, classes = logits.shape
    kept = 0 if on_cpu_kernels(logits) else classes + len(level_sizes) * samples * 2
    return logits.new_empty((targets, kept), dtype=torch.float32)


def _run_on_cpu(logits: Tensor, below: Tensor, level_sizes: Sequence[int], grad: Tensor | None, out: Tensor) -> Tensor:
    sizes = torch.tensor(level_sizes, dtype=torch.int64, device="cpu")
    launch("entropy_loss", logits.contiguous(), below.contiguous(), sizes, SMALLEST_PROBABILITY, grad, out)
    return out


def _run(logits: Tensor, below: Tensor, level_sizes: Sequence[int]) -> tuple[Tensor, Tensor]:
    if on_cpu_kernels(logits):
        loss, saved = _allocate(logits, below, level_sizes)
        return _run_on_cpu(logits, below, level_sizes, None, loss), saved
    from hitfast.ops.entropy_kernels import forward

    targets, samples, _ = logits.shape
    constants = kernel_constants(tuple(level_sizes), samples, FORWARD_TILE)
    grid = targets, len(level_sizes)
    saved = _allocate_saved(logits, level_sizes)
    losses = saved.new_empty(grid)
    with torch.cuda.device(logits.get_device()):  # Triton launches on the current device
        forward[grid](logits, below, losses, saved, samples, *logits.stride(), *below.stride(), **constants)
    return losses.sum(), saved


def _allocate_gradient(logits: Tensor, *_: object) -> Tensor:
    return logits.new_empty(logits.shape)


def _run_backward(logits: Tensor, below: Tensor, level_sizes: Sequence[int], saved: Tensor, grad: Tensor) -> Tensor:
    if on_cpu_kernels(logits):
        return _run_on_cpu(logits, below, level_sizes, grad, _allocate_gradient(logits))
    from hitfast.ops.entropy_kernels import backward

    targets, samples, _ = logits.shape
    constants = kernel_constants(tuple(level_sizes), samples, BACKWARD_TILE)
    grid = targets * -(-samples // constants["TILE_S"]), len(level_sizes)
    gradient = _allocate_gradient(logits)
    strides = *logits.stride(), *below.stride()
    with torch.cuda.device(logits.get_device()):
        backward[grid](logits, below, saved, grad, gradient, targets, samples, *strides, **constants)
    return gradient


def _save(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, Tensor]) -> None:
    ctx.level_sizes = inputs[2]
    ctx.save_for_backward(*inputs[:2], output[1])


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None]:
    logits, below, saved = ctx.saved_tensors
    if _OP.use_backward_kernel(grad):
        return _backward(logits, below, ctx.level_sizes, saved, grad), None
    reference = partial(entropy_loss_reference, below=below, level_sizes=ctx.level_sizes)
    return reference_gradients(reference, [logits], [True], grad)[0], None


def _samples(generator: torch.Generator) -> Iterator[Sample]:
    sizes = 3, WIDEST_TILE + 5  # one sample only, as Triton compiles for each tree; it takes every loop twice
    logits = 3 * torch.randn(2, 9, sum(sizes), generator=generator)
    below = torch.rand(2, sum(sizes), generator=generator) < 0.5
    yield Sample(partial(entropy_loss, level_sizes=sizes), [logits, below])


_ARGUMENTS = "Tensor logits, Tensor below, int[] level_sizes"
_OP = Op("entropy_loss", {"cuda": "triton", "cpu": "cpu"}, _samples)
_forward = define_operator(
    f"entropy_loss({_ARGUMENTS}) -> (Tensor, Tensor)",
    _run,
    _allocate,
    save=_save,
    backward=_differentiate,
    scratch=True,
)
_backward = define_operator(
    f"entropy_loss_backward({_ARGUMENTS}, Tensor saved, Tensor grad) -> Tensor", _run_backward, _allocate_gradient
)
