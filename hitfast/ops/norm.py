"""AdaIN, instance norm and per-sample norm: one family, with activation, residual and padding fused."""

from collections.abc import Callable, Iterator
from functools import partial
from operator import index

import torch
from torch import Tensor

from hitfast.ops.arguments import activation_slope, check_padding
from hitfast.ops.dispatch import OPS, Op, unsupported_context
from hitfast.ops.launch import KERNEL_DTYPES, on_cpu_kernels
from hitfast.ops.library import needs_dispatcher
from hitfast.ops.norm_kernel import Kernel, norm_kernel, planned_kernel, unsupported
from hitfast.ops.norm_reference import NormOptions, norm_reference
from hitfast.ops.selfcheck import Sample

_MOST_KNOWN = 4096
_known: dict[object, tuple[str, Kernel]] = {}


def adain(
    x: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    eps: float = 1e-5,
    negative_slope: float = 0.2,
    scale_offset: float = 0.0,
    correction: int = 0,
    eps_outside: bool = False,
    pad: int = 0,
    padding_mode: str = "reflect",
    styles_per_sample: int = 1,
) -> Tensor:
    """Adaptive instance norm: `pad(activation((scale_offset + gamma) * standardised x + beta) + residual)`.

    Args:
        x: [N, C, ...] with one to three spatial axes. The result has its dtype and layout.
        gamma, beta: [N, C], or [C] for all samples, with any strides and float dtype. None is 1 and 0.
        activation: None, "relu" or "leaky_relu" (with `negative_slope`).
        residual: added after the activation; shaped like the unpadded result, or with fewer rows, each of which
            then serves that many in turn. With `pad`, it may instead come already padded in the same way.
        correction: 0 for the biased variance, 1 for the unbiased.
        eps_outside: divide by `std + eps` in place of `sqrt(var + eps)`.
        pad: pixels added to each side of a 4-D result, by `padding_mode` as in `nn.Conv2d`.
        styles_per_sample: with S, gamma, beta and the result have N * S rows; row n * S + s styles sample n.
    """
    slope = activation_slope(activation, negative_slope)
    options = NormOptions(
        False, eps, eps_outside, correction, scale_offset, slope, pad, padding_mode, styles_per_sample
    )
    return checked_norm("adain", x, gamma, beta, residual, options)


def instance_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    eps: float = 1e-5,
    negative_slope: float = 0.2,
    scale_offset: float = 0.0,
    correction: int = 0,
    eps_outside: bool = False,
    pad: int = 0,
    padding_mode: str = "reflect",
) -> Tensor:
    """`F.instance_norm` without running statistics. weight, bias: [C]. The keywords are those of `adain`."""
    slope = activation_slope(activation, negative_slope)
    options = NormOptions(False, eps, eps_outside, correction, scale_offset, slope, pad, padding_mode)
    return checked_norm("instance_norm", x, weight, bias, residual, options)


def sample_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    eps: float = 1e-5,
    negative_slope: float = 0.2,
    scale_offset: float = 0.0,
    correction: int = 1,
    eps_outside: bool = True,
    pad: int = 0,
    padding_mode: str = "reflect",
) -> Tensor:
    """Statistics over all of a sample's values, then a scale and shift per channel. weight, bias: [C].

    The defaults are the layer norm of MUNIT and HIT; `correction=0, eps_outside=False` is `GroupNorm(1, C)`.
    The keywords are those of `adain`.
    """
    slope = activation_slope(activation, negative_slope)
    options = NormOptions(True, eps, eps_outside, correction, scale_offset, slope, pad, padding_mode)
    return checked_norm("sample_norm", x, weight, bias, residual, options)


def checked_norm(
    op: str, x: Tensor, gamma: Tensor | None, beta: Tensor | None, residual: Tensor | None, options: NormOptions
) -> Tensor:
    if needs_dispatcher() or unsupported_context(x):
        kernel: Kernel = partial(norm_kernel, op, options=options)
        reason = _check(op, x, gamma, beta, residual, options)
    else:
        # A small norm takes the host longer than the device, so all that the operands' forms decide is done once.
        forms = [None if operand is None else (operand.shape, operand.dtype) for operand in (x, gamma, beta, residual)]
        key = op, options, on_cpu_kernels(x), x.stride(), *forms
        if (known := _known.get(key)) is None:
            if len(_known) > _MOST_KNOWN:
                _known.clear()
            # Equal keys share the plan, which must not keep a 1.0 or a NumPy integer for them.
            correction, pad, styles = map(index, (options.correction, options.pad, options.styles))
            options = options._replace(correction=correction, pad=pad, styles=styles)
            reason = _check(op, x, gamma, beta, residual, options)
            known = _known[key] = reason, planned_kernel(op, x, gamma, beta, options)
        reason, kernel = known
    if OPS[op].use_kernel(x, reason):
        return kernel(x, gamma, beta, residual)
    return norm_reference(x, gamma, beta, residual, options)


def _check(
    op: str, x: Tensor, gamma: Tensor | None, beta: Tensor | None, residual: Tensor | None, options: NormOptions
) -> str:
    """Raises for wrong arguments. Returns what no kernel covers about the right ones, if anything."""
    _check_shapes(op, x, gamma, beta, options.styles)
    if options.pad:
        check_padding(op, x.shape, options.pad, options.padding_mode)
    if residual is not None:
        _check_residual(op, x, residual, options)
    return unsupported(x, gamma, beta, residual)


def _check_shapes(op: str, x: Tensor, gamma: Tensor | None, beta: Tensor | None, styles: int) -> None:
    shape = x.shape
    if not 3 <= len(shape) <= 5 or not x.is_floating_point():
        raise ValueError(f"{op} takes a float [N, C, ...] with 1 to 3 spatial axes, not {x.dtype} {list(shape)}")
    if styles < 1:
        raise ValueError(f"styles_per_sample must be at least 1, not {styles}")
    rows, channels = shape[0] * styles, shape[1]
    for affine in (gamma, beta):
        if affine is None:
            continue
        # By rank first: comparing a batch size with a channel count would leave a guard in an exported program.
        if affine.shape not in (((rows, channels), (1, channels)) if affine.ndim == 2 else ((channels,),)):
            raise ValueError(
                f"{op} takes a scale and shift of shape [{rows}, {channels}] or [{channels}], not {list(affine.shape)}"
            )


def _check_residual(op: str, x: Tensor, residual: Tensor, options: NormOptions) -> None:
    shape, given = x.shape, residual.shape
    if given == shape:
        return
    rows, padded = shape[0] * options.styles, (shape[1], *[side + 2 * options.pad for side in shape[2:]])
    if given[1:] not in (shape[1:], padded) or (given[0] != rows and (given[0] == 0 or rows % given[0])):
        raise ValueError(f"{op} takes a residual of shape {[rows, *shape[1:]]}, not {list(given)}")


def _samples(norm: Callable[..., Tensor], generator: torch.Generator) -> Iterator[Sample]:
    """Each compiled kernel, on maps that take one block, clusters up to the largest, and separate launches."""

    def call(pad: int, x: Tensor, gamma: Tensor, beta: Tensor, residual: Tensor) -> Tensor:
        return norm(x, gamma, beta, residual=residual, activation="leaky_relu", negative_slope=0.9, pad=pad)

    draw = partial(torch.randn, generator=generator, dtype=torch.float32)
    last, planar = torch.channels_last, torch.contiguous_format
    cases = [
        (dtype, *case)
        for dtype in KERNEL_DTYPES
        for case in (((2, 16, 18, 21), last, 1), ((2, 3, 24, 40), planar, 0), ((2, 5, 7, 9), planar, 2))
    ]
    cases += [(torch.float32, (1, 8, height, 90), last, 1) for height in (90, 100)]
    for dtype, shape, layout, pad in cases:
        x, residual = (draw(shape).add(1).to(dtype, memory_format=layout) for _ in range(2))
        gamma, beta = draw(2, *shape[:2])
        yield Sample(partial(call, pad), (x, gamma, beta, residual))


for _function in (adain, instance_norm, sample_norm):
    Op(_function.__name__, {"cuda": "cuda", "cpu": "cpu"}, partial(_samples, _function))
