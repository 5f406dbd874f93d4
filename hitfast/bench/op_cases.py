"""Each op's inputs, baselines and least work, for any shape."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hitfast import ops
from hitfast.bench import plain_ops
from hitfast.data.tree import CategoryTree
from hitfast.hit.hierarchy import Hierarchy

Function = Callable[..., Tensor]


@dataclass(frozen=True)
class Format:
    device: torch.device
    dtype: torch.dtype
    channels_last: bool = True

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')} {'NHWC' if self.channels_last else 'NCHW'}"

    def random(self, *shape: int, scale: float = 1.0) -> Tensor:
        x = scale * torch.randn(shape, device=self.device, dtype=self.dtype)
        if self.channels_last and len(shape) == 4:
            x = x.contiguous(memory_format=torch.channels_last)
        return x.requires_grad_()

    def weight(self, outputs: int, inputs: int, k: int) -> Tensor:
        return self.random(outputs, inputs, k, k, scale=(inputs * k * k) ** -0.5)


@dataclass(frozen=True)
class OpCase:
    """`bytes` or `flop`, whichever bounds the op, counts forward and backward together."""

    name: str
    ours: Function
    plain: Function
    inputs: Callable[[], list[Any]]
    bytes: int | None = None
    flop: int | None = None

    def baselines(self) -> dict[str, Function]:
        """The plain forms, by the suffix of their names."""
        if "norm" not in inspect.signature(self.plain).parameters:
            return {"": self.plain}
        norms = {"": plain_ops.builtin_norm, "-moments": plain_ops.moments_norm}
        return {suffix: partial(self.plain, norm=norm) for suffix, norm in norms.items()}

    def forward_and_backward(self, function: Function, copies: int = 1) -> Callable[[], list[Tensor]]:
        """Work that goes through `copies` sets of inputs, so that a large case is not served from the cache."""
        sets = [self.inputs() for _ in range(copies)]
        with torch.no_grad():
            upstream = [torch.randn_like(self.ours(*inputs)) for inputs in sets]
        leaves = [[x for x in inputs if isinstance(x, Tensor) and x.requires_grad] for inputs in sets]

        def work() -> list[Tensor]:
            for inputs, wanted, grad in zip(sets, leaves, upstream, strict=True):
                result = function(*inputs)
                gradients = torch.autograd.grad(result, wanted, grad)
            return [result, *gradients]

        return work


def adain(f: Format, n: int, c: int, side: int) -> OpCase:
    return OpCase(
        f"adain+relu {n}x{c}x{side} {f}",
        partial(ops.adain, activation="relu"),
        plain_ops.adain_relu,
        lambda: [f.random(n, c, side, side), f.random(n, c), f.random(n, c)],
        bytes=5 * n * c * side**2 * f.dtype.itemsize,  # x to y, then x and dy to dx
    )


def resblock(f: Format, n: int, c: int, side: int) -> OpCase:
    return OpCase(
        f"resblock {n}x{c}x{side} {f}",
        ops.adain_resblock,
        plain_ops.resblock,
        lambda: [f.random(n, c, side, side), f.weight(c, c, 3), f.weight(c, c, 3), *(f.random(n, c) for _ in range(4))],
        flop=6 * n * side**2 * 2 * 9 * c * c,
    )


def bottlenext(f: Format, n: int, c: int, side: int) -> OpCase:
    middle, per_group = c // 2, c // 32
    shapes = (middle, c, 1), (middle, per_group, 3), (c, middle, 1)
    return OpCase(
        f"bottlenext {n}x{c}x{side} {f}",
        ops.bottlenext,
        plain_ops.bottlenext,
        lambda: [f.random(n, c, side, side), *(f.weight(*shape) for shape in shapes)],
        flop=6 * n * side**2 * middle * (2 * c + 9 * per_group),
    )


def grouped_conv(f: Format, n: int, c: int, side: int, per_group: int = 8) -> OpCase:
    return OpCase(
        f"grouped conv /{per_group} {n}x{c}x{side} {f}",
        ops.grouped_conv2d,
        plain_ops.conv,
        lambda: [f.random(n, c, side, side), f.weight(c, per_group, 3)],
        bytes=6 * n * c * side**2 * f.dtype.itemsize,  # each of the three passes touches two maps
    )


def upsample_conv(f: Format, n: int, c: int, side: int) -> OpCase:
    outputs = max(c // 2, 1)
    return OpCase(
        f"upsample conv {n}x{c}x{side} {f}",
        partial(ops.upsample_conv2d, padding_mode="reflect"),
        partial(plain_ops.upsample_conv, mode="reflect"),
        lambda: [f.random(n, c, side, side), f.weight(outputs, c, 5)],
        flop=6 * n * side**2 * 9 * c * 4 * outputs,
    )


def two_level_tree(branches: int, leaves: int) -> CategoryTree:
    return CategoryTree(f"{branch}/{leaf}" for branch in range(branches) for leaf in range(leaves))


def divergence(device: torch.device, branches: int, leaves: int, dim: int) -> OpCase:
    nested, f = Hierarchy(two_level_tree(branches, leaves)).nested.to(device), Format(device, torch.float32)
    return OpCase(
        f"divergence {len(nested)}x{dim}",
        ops.divergence_loss,
        plain_ops.divergence,
        lambda: [f.random(len(nested), dim, scale=4), f.random(len(nested), dim), nested],
    )


def entropy(f: Format, batch: int, samples: int, branches: int, leaves: int) -> OpCase:
    tree = Hierarchy(two_level_tree(branches, leaves)).to(f.device)
    classes = sum(tree.level_sizes)
    below = tree.classes_below[torch.arange(batch, device=f.device) % (1 + branches)]
    return OpCase(
        f"entropy {batch}x{samples}x{classes}",
        ops.entropy_loss,
        plain_ops.entropy,
        lambda: [f.random(batch, samples, classes), below, tree.level_sizes],
        bytes=3 * batch * samples * classes * f.dtype.itemsize,
    )


def headline_cases(device: torch.device, dtype: torch.dtype) -> list[OpCase]:
    """At the sizes that GANs train at. A CPU gets the ops that are more than their references there."""
    f, planar = Format(device, dtype), Format(device, torch.float32, channels_last=False)
    if device.type != "cuda":
        norms = [adain(layout, *shape) for shape in [(8, 256, 32), (8, 64, 128)] for layout in (f, planar)]
        return [*norms, resblock(f, 2, 256, 32), upsample_conv(f, 2, 256, 32)]
    return [
        *(adain(f, *shape) for shape in [(8, 256, 32), (48, 256, 32), (40, 64, 128)]),
        adain(planar, 8, 64, 256),
        *(resblock(f, n, 256, 32) for n in (8, 48)),
        *(bottlenext(f, *shape) for shape in [(8, 256, 96), (4, 128, 192), (4, 1024, 32)]),
        *(grouped_conv(f, 8, 128, 96, per_group) for per_group in (4, 8, 16, 32)),
        upsample_conv(f, 48, 256, 32),
        *(divergence(device, *shape) for shape in [(3, 4, 8), (32, 64, 64)]),
        *(entropy(f, *shape) for shape in [(8, 5, 3, 4), (256, 16, 32, 64)]),
    ]
