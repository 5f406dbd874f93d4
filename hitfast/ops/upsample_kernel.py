"""A doubling and a 5x5 convolution on a GPU: cuDNN on the small map, with kernels/upsample.h around it."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hitfast.ops.autocast import convolution_dtype
from hitfast.ops.convolution import conv2d_gradients
from hitfast.ops.dispatch import OPS, runs_eagerly
from hitfast.ops.launch import KERNEL_DTYPES, dense_image, launch, on_gpu
from hitfast.ops.library import define_operator, reference_gradients


def serves(x: Tensor, weight: Tensor, padding_mode: str) -> bool:
    """Whether `PackedUpsample` should compute this ungrouped 5x5 case."""
    dtype = convolution_dtype(x)
    if not (on_gpu(x) and runs_eagerly(x)) or padding_mode not in ("zeros", "reflect") or x.stride(1) != 1:
        return False
    if dtype not in KERNEL_DTYPES or convolution_dtype(weight) != dtype:
        return False
    samples, inputs, height, width = x.shape
    whole_vectors = (inputs | weight.shape[0]) * dtype.itemsize % 16 == 0
    frame = 10 * samples * max(height, width) * max(weight.shape[:2])
    return whole_vectors and 0 < frame < 2**31 and OPS["upsample_conv2d"].use_kernel(x)


class PackedUpsample(torch.autograd.Function):
    """The packed result, in x's dtype. `plain(x, weight)` computes the same, and serves second derivatives."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, reflect: bool, plain: Callable[..., Tensor]) -> Tensor:
        (samples, inputs, height, width), outputs = x.shape, weight.shape[0]
        taps = x.new_empty((4 * outputs, 3, 3, inputs)).permute(0, 3, 1, 2)
        edges = x.new_empty((4, 5 * outputs, 2 * inputs)) if reflect else None
        _fold_weights(weight, taps, edges)
        pixels, lines = dense_image(x), None
        y = dense_image(F.conv2d(pixels, taps, padding=1))
        if edges is not None:
            _read_frame(pixels, lines := x.new_empty((4, 2 * samples * max(height, width), 2 * inputs)))
            _mend_frame(y, torch.bmm(lines, edges.mT))
        ctx.save_for_backward(x, weight, taps, edges, lines)
        ctx.plain = plain
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        with torch.autocast(grad.device.type, enabled=False):  # the caller's need not be the forward pass's
            return PackedUpsample._gradients(ctx, grad)

    @staticmethod
    def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, taps, edges, lines), needed = ctx.saved_tensors, ctx.needs_input_grad[:2]
        if not OPS["upsample_conv2d"].use_backward_kernel(grad):
            return *reference_gradients(ctx.plain, (x, weight), needed, grad), None, None
        grad, of_weight = dense_image(grad), None
        of_x, of_taps = conv2d_gradients(grad, x, taps, (1, 1), (1, 1), needed)
        if edges is not None:
            _mend_frame_transposed(grad, of_products := grad.new_empty((*lines.shape[:2], edges.shape[1])))
            if needed[0]:
                _read_frame_transposed(of_x := dense_image(of_x), torch.bmm(of_products, edges))
        if needed[1]:
            of_edges = None if edges is None else torch.bmm(of_products.mT, lines)
            _fold_weights_transposed(of_weight := torch.empty_like(weight), dense_image(of_taps), of_edges)
        return of_x, of_weight, None, None


def _in_place(schema: str, kernel: str, transposed: bool) -> Callable[..., None]:
    def run(*tensors: Any) -> None:
        launch(kernel, *tensors, transposed)

    return define_operator(f"{kernel}{'_transposed' * transposed}({schema}) -> ()", run, lambda *_: None)


_fold_weights = _in_place("Tensor weight, Tensor(a!) taps, Tensor(b!)? edges", "upsample_weights", False)
_fold_weights_transposed = _in_place("Tensor(a!) weight, Tensor taps, Tensor? edges", "upsample_weights", True)
_read_frame = _in_place("Tensor image, Tensor(a!) lines", "read_frame", False)
_read_frame_transposed = _in_place("Tensor(a!) image, Tensor lines", "read_frame", True)
_mend_frame = _in_place("Tensor(a!) image, Tensor lines", "mend_frame", False)
_mend_frame_transposed = _in_place("Tensor image, Tensor(a!) lines", "mend_frame", True)
