"""Differentiable augmentation of what discriminators see (Zhao et al., NeurIPS 2020)."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hitfast.ops.dispatch import Op
from hitfast.ops.launch import KERNEL_DTYPES, on_gpu
from hitfast.ops.library import define_operator, reference_gradients
from hitfast.ops.selfcheck import Sample

DRAWS = 7
SHIFT = 1 / 8  # of the side, each way
CUT_OUT = 3 / 8


def augment(images: Tensor, draws: Tensor) -> Tensor:
    """Jitter the colours of square RGB images, shift them, and cut out a square. `draws`: [DRAWS, N], in [0, 1)."""
    if on_gpu(images) and images.dtype in KERNEL_DTYPES and _OP.use_kernel(images):
        return _augment(images, draws, False)
    return augment_reference(images, draws)


def augment_reference(images: Tensor, draws: Tensor) -> Tensor:
    n, _, side, _ = images.shape
    brightness, saturation, contrast, down, across, cut_row, cut_column = draws[:, :, None, None, None]
    x = images.permute(0, 2, 3, 1).to(draws.dtype) + (brightness - 0.5) / 2
    x = torch.lerp(x.mean(3, keepdim=True), x, saturation + 0.5)
    x = torch.lerp(x.mean((1, 2, 3), keepdim=True), x, contrast * 0.6 + 0.7)

    columns = torch.arange(side, device=x.device)[:, None]
    rows = columns[:, None]
    from_row = rows + ((2 * down - 1) * SHIFT * side + 0.5).floor().long()
    from_column = columns + ((2 * across - 1) * SHIFT * side + 0.5).floor().long()
    # A cyclic shift reads each pixel once, so its gradient has no colliding writes; what wraps round is blanked.
    origins = (from_row % side * side + from_column % side).view(n, -1, 1)
    x = x.flatten(1, 2).gather(1, origins.expand(-1, -1, 3)).view(n, side, side, 3)
    inside = (from_row % side == from_row) & (from_column % side == from_column)
    reach = CUT_OUT * side / 2
    uncut = ((rows - cut_row * side).abs() > reach) | ((columns - cut_column * side).abs() > reach)
    return (x * (inside & uncut)).to(images.dtype).permute(0, 3, 1, 2)


def _allocate(images: Tensor, *_: object) -> Tensor:
    return torch.empty_like(images, memory_format=torch.channels_last)


def _run(images: Tensor, draws: Tensor, transposed: bool) -> Tensor:
    from hitfast.ops.augment_kernel import apply

    out, operands = _allocate(images), (images, draws.float().contiguous())
    with torch.cuda.device(images.get_device()):  # Triton launches on the current device
        apply[(len(images),)](*operands, out, images.shape[2], *images.stride(), transposed, 4096, num_warps=32)
    return out


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None]:
    (draws,) = ctx.saved_tensors
    if _OP.use_backward_kernel(grad):
        return _augment(grad, draws, True), None
    anywhere = grad.new_zeros(grad.shape, requires_grad=True)  # an affine map has one slope
    return reference_gradients(partial(augment_reference, draws=draws), [anywhere], [True], grad)[0], None


def _samples(generator: torch.Generator) -> Iterator[Sample]:
    draws = torch.rand(DRAWS, 3, generator=generator)

    def call(images: Tensor) -> Tensor:
        return augment(images, draws.to(images.device, torch.promote_types(images.dtype, torch.float32)))

    # In training's dtype and layout, so that Triton compiles nothing for this check alone.
    yield Sample(call, [torch.randn(3, 80, 80, 3, generator=generator).bfloat16().permute(0, 3, 1, 2)])


_OP = Op("augment", {"cuda": "triton"}, _samples)
_augment = define_operator(
    "augment(Tensor images, Tensor draws, bool transposed) -> Tensor",
    _run,
    _allocate,
    save=_save,
    backward=_differentiate,
)
