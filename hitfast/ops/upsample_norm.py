"""`upsample_conv2d` under a norm. On a GPU the norm reads the packed result, which spares the pass that unpacks it."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hitfast.ops import upsample_kernel
from hitfast.ops.bias_act_reference import Epilogue, bias_act_reference
from hitfast.ops.dispatch import Op
from hitfast.ops.launch import KERNEL_DTYPES, dense_image, launch, on_gpu
from hitfast.ops.library import define_operator, reference_gradients
from hitfast.ops.norm import checked_norm
from hitfast.ops.norm_kernel import OPTIONS_SCHEMA, unsupported
from hitfast.ops.norm_plan import NormPlan
from hitfast.ops.norm_reference import NormOptions, norm_reference
from hitfast.ops.selfcheck import Sample
from hitfast.ops.upsample_conv import upsample_conv2d


def upsample_norm(
    x: Tensor, weight: Tensor, bias: Tensor | None, gamma: Tensor, beta: Tensor, options: NormOptions
) -> Tensor:
    """For a 5x5 weight, padded as the result is, and one style a sample."""
    mode = options.padding_mode
    fits = on_gpu(x) and upsample_kernel.serves(x, weight, mode) and min(x.shape[2:]) > max(options.pad, 1)
    if fits and not unsupported(x, gamma, beta, bias) and _OP.use_kernel(x):
        return _forward(upsample_conv2d(x, weight, padding_mode=mode, packed=True), bias, gamma, beta, *options)
    y = upsample_conv2d(x, weight, bias, padding_mode=mode)
    return checked_norm("sample_norm" if options.per_sample else "adain", y, gamma, beta, None, options)


def _reference(packed: Tensor, bias: Tensor | None, gamma: Tensor, beta: Tensor, options: NormOptions) -> Tensor:
    return norm_reference(bias_act_reference(packed, bias, Epilogue(input_block=2)), gamma, beta, None, options)


def _at_full_size(packed: Tensor) -> Tensor:
    """Dense `packed` under the shape of its image. The kernel knows where each pixel really is."""
    samples, channels, height, width = packed.shape
    return packed.permute(0, 2, 3, 1).view(samples, 2 * height, 2 * width, channels // 4).permute(0, 3, 1, 2)


def _forward_pass(launches: bool, packed: Tensor, bias: Any, gamma: Tensor, beta: Tensor, *options: Any) -> Any:
    x = _at_full_size(dense_image(packed))
    plan = NormPlan(x, gamma, beta, NormOptions(*options))
    y, statistics = plan.allocate(x)
    if launches:
        launch("norm_in_blocks", x, gamma, beta, None, None, y, statistics, None, None, None, *plan.arguments, bias)
    return y, statistics


def _backward_pass(
    launches: bool, grad: Tensor, packed: Tensor, gamma: Tensor, beta: Tensor, statistics: Tensor, *options: Any
) -> list[Tensor]:
    """The gradients of `packed`, and of the bias, gamma and beta for each sample."""
    of_packed = torch.empty_like(packed, memory_format=torch.channels_last)
    of_bias, of_gamma, of_beta = (statistics.new_empty(statistics.shape[:2]) for _ in range(3))
    if launches:
        x, of_x = _at_full_size(dense_image(packed)), _at_full_size(of_packed)
        plan, outputs = NormPlan(x, gamma, beta, NormOptions(*options)), (of_x, statistics, of_gamma, of_beta)
        launch("norm_in_blocks", x, gamma, beta, None, dense_image(grad), *outputs, None, *plan.arguments, of_bias)
    return [of_packed, of_bias, of_gamma, of_beta]


def _save(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:4], output[1])
    ctx.options = NormOptions(*inputs[4:])


def _differentiate(ctx: Any, grad: Tensor) -> Sequence[Tensor | None]:
    (packed, bias, gamma, beta, statistics), needed = ctx.saved_tensors, ctx.needs_input_grad[:4]
    if not _OP.use_backward_kernel(grad):
        return reference_gradients(partial(_reference, options=ctx.options), (packed, bias, gamma, beta), needed, grad)
    # Autograd itself sums over the samples that share an operand, and casts.
    found = _backward(grad, packed, gamma, beta, statistics, *ctx.options)
    return [gradient if need else None for gradient, need in zip(found, needed, strict=True)]


def _samples(generator: torch.Generator) -> Iterator[Sample]:
    """Each compiled kernel, in one block, in a cluster, and in separate launches."""

    def call(options: NormOptions, packed: Tensor, affine: Tensor) -> Tensor:
        bias, gamma, beta = affine
        if _OP.use_kernel(packed):
            return _forward(packed, bias, gamma, beta, *options)
        return _reference(packed, bias, gamma, beta, options)

    for dtype in KERNEL_DTYPES:
        for per_sample, sides in (False, (3, 4)), (False, (15, 22)), (True, (15, 22)):
            packed, affine = (torch.randn(shape, generator=generator) for shape in ((2, 64, *sides), (3, 16)))
            inputs = packed.add(1).to(dtype, memory_format=torch.channels_last), affine
            yield Sample(partial(call, NormOptions(per_sample, slope=0.9, pad=2)), inputs)


_OP = Op("upsample_norm", {"cuda": "cuda"}, _samples)
_forward = define_operator(
    f"norm_in_blocks(Tensor packed, Tensor? bias, Tensor gamma, Tensor beta, {OPTIONS_SCHEMA}) -> (Tensor, Tensor)",
    partial(_forward_pass, True),
    partial(_forward_pass, False),
    save=_save,
    backward=_differentiate,
    scratch=True,
)
_backward = define_operator(
    "norm_in_blocks_backward(Tensor grad, Tensor packed, Tensor gamma, Tensor beta, Tensor statistics, "
    f"{OPTIONS_SCHEMA}) -> Tensor[]",
    partial(_backward_pass, True),
    partial(_backward_pass, False),
)
