"""Allocating for the norm's kernels and launching them. The CUDA and the CPU kernel take the same arguments."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hitfast.ops.launch import launch
from hitfast.ops.norm_reference import NormOptions, is_channels_last


class NormPlan:
    """All that follows from the options and from the shapes, strides and dtypes of x, gamma and beta."""

    def __init__(self, x: Tensor, gamma: Tensor | None, beta: Tensor | None, options: NormOptions) -> None:
        samples, channels, *sides = x.shape
        rows, self.pad, self.channels_last = samples * options.styles, options.pad, is_channels_last(x)
        self.reads_x = self._readable(x)
        self.y = self._dense(rows, channels, *(side + 2 * self.pad for side in sides))
        self.statistics = (rows, channels, 4), (4 * channels, 4, 1)
        # A gradient has a row for each row of the output. One that is still to be summed over them is float32.
        self.image_gradient = self._dense(rows, channels, *sides)
        self.affine_gradient = (rows, channels), (channels, 1)
        self.affine_dtypes = [
            affine.dtype if affine is not None and affine.ndim == 2 and affine.shape[0] == rows else torch.float32
            for affine in (gamma, beta)
        ]
        self.arguments = self.channels_last, *options[:-2], options.padding_mode == "reflect"

    def allocate(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The result, and the statistics that backward needs."""
        return x.new_empty_strided(*self.y), x.new_empty_strided(*self.statistics, dtype=torch.float32)

    def forward(
        self, x: Tensor, gamma: Tensor | None, beta: Tensor | None, residual: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        y, statistics = self.allocate(x)
        if residual is not None:
            if self.pad and residual.shape[-1] != x.shape[-1]:
                residual = residual[..., self.pad : -self.pad, self.pad : -self.pad]
            residual = self._arranged(residual, x)
        x = x if self.reads_x else self._arranged(x, x)
        launch("norm", x, gamma, beta, residual, None, y, statistics, None, None, None, *self.arguments)
        return y, statistics

    def allocate_gradients(self, x: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
        """That of x, and those `wanted` of gamma, beta and the residual."""
        return [
            x.new_empty_strided(*self.image_gradient),
            x.new_empty_strided(*self.affine_gradient, dtype=self.affine_dtypes[0]) if wanted[0] else None,
            x.new_empty_strided(*self.affine_gradient, dtype=self.affine_dtypes[1]) if wanted[1] else None,
            x.new_empty_strided(*self.image_gradient) if wanted[2] else None,
        ]

    def backward(
        self, grad: Tensor, x: Tensor, gamma: Tensor | None, beta: Tensor | None, stats: Tensor, wanted: Sequence[bool]
    ) -> list[Tensor | None]:
        of_x, *rest = gradients = self.allocate_gradients(x, wanted)
        x = self._arranged(x, x)  # a hook on saved tensors may give it back in another layout
        launch("norm", x, gamma, beta, None, self._arranged(grad, x), of_x, stats, *rest, *self.arguments)
        return gradients

    def _dense(self, *shape: int) -> tuple[Sequence[int], Sequence[int]]:
        strides, step = [0] * len(shape), 1
        spatial = range(len(shape) - 1, 1, -1)
        for axis in (1, *spatial, 0) if self.channels_last else (*spatial, 1, 0):
            strides[axis], step = step, step * shape[axis]
        return shape, tuple(strides)

    def _readable(self, operand: Tensor) -> bool:
        """Which includes slices of a larger tensor."""
        strides = operand.stride()
        merges = len(strides) < 5 or strides[2] == strides[3] * operand.shape[3]
        return strides[1 if self.channels_last else -1] == 1 and merges

    def _arranged(self, operand: Tensor, like: Tensor) -> Tensor:
        if operand.dtype is like.dtype and self._readable(operand):
            return operand
        return like.new_empty_strided(*self._dense(*operand.shape)).copy_(operand)
