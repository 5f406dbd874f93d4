"""The norms as modules."""

from dataclasses import asdict, dataclass, fields
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.instancenorm import _InstanceNorm as TorchInstanceNorm

from hitfast import ops
from hitfast.ops.arguments import activation_slope
from hitfast.ops.paths import note_fallback


@dataclass(frozen=True)
class Formula:
    """How a norm differs from torch's instance norm. All but `per_sample` are keywords of `ops.adain`."""

    activation: str | None = None
    negative_slope: float = 0.2
    correction: int = 0
    eps_outside: bool = False
    scale_offset: float = 0.0
    per_sample: bool = False  # statistics over all of a sample's channels

    def __post_init__(self) -> None:
        activation_slope(self.activation, self.negative_slope)

    def __str__(self) -> str:
        return "".join(f", {name}={x!r}" for name, x in asdict(self).items() if x != getattr(Formula, name))

    def apply(self, op: Any, x: Tensor, gamma: Tensor | None, beta: Tensor | None, **keywords: Any) -> Tensor:
        return (ops.sample_norm if self.per_sample else op)(
            x,
            gamma,
            beta,
            activation=self.activation,
            negative_slope=self.negative_slope,
            correction=self.correction,
            eps_outside=self.eps_outside,
            scale_offset=self.scale_offset,
            **keywords,
        )


class _InstanceNorm(TorchInstanceNorm):
    def __init__(self, *args: Any, **keywords: Any) -> None:
        """The arguments of torch's module, then any fields of `Formula` as keywords."""
        self.formula = Formula(**{f.name: keywords.pop(f.name) for f in fields(Formula) if f.name in keywords})
        super().__init__(*args, **keywords)
        if self.track_running_stats and self.formula != Formula():
            raise ValueError(f"track_running_stats=True cannot be combined with{str(self.formula)[1:]}")

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.affine:
            nn.init.constant_(self.weight, 1 - self.formula.scale_offset)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}{self.formula}"

    def _apply_instance_norm(self, input: Tensor) -> Tensor:
        if self.track_running_stats:
            note_fallback("instance_norm", "the module tracks running statistics")
            return super()._apply_instance_norm(input)
        return self.formula.apply(ops.instance_norm, input, self.weight, self.bias, eps=self.eps)


class InstanceNorm1d(_InstanceNorm, nn.InstanceNorm1d):
    """`torch.nn.InstanceNorm1d` on the fused kernel."""


class InstanceNorm2d(_InstanceNorm, nn.InstanceNorm2d):
    """`torch.nn.InstanceNorm2d` on the fused kernel."""


class InstanceNorm3d(_InstanceNorm, nn.InstanceNorm3d):
    """`torch.nn.InstanceNorm3d` on the fused kernel."""


class AdaIN(nn.Module):
    """Adaptive instance norm of [N, C, ...], with one to three spatial axes.

    Args:
        style_dim: the width of a style, from which the linear layer `fc` makes gamma, then beta.
            With None there is no such layer, and a style is those 2 C numbers.
        formula: any fields of `Formula`.
    """

    def __init__(self, num_features: int, style_dim: int | None = None, *, eps: float = 1e-5, **formula: Any) -> None:
        super().__init__()
        self.num_features, self.eps, self.formula = num_features, eps, Formula(**formula)
        self.fc = None if style_dim is None else nn.Linear(style_dim, 2 * num_features)
        if self.fc is not None:
            with torch.no_grad():
                self.fc.bias[:num_features] += 1 - self.formula.scale_offset  # the scale starts near 1

    def extra_repr(self) -> str:
        return f"{self.num_features}, eps={self.eps}{self.formula}"

    def modulation(self, style: Tensor) -> tuple[Tensor, ...]:
        """Gamma and beta."""
        width = 2 * self.num_features if self.fc is None else self.fc.in_features
        if style.ndim not in (1, 2) or style.shape[-1] != width:
            raise ValueError(f"AdaIN takes a style [N, {width}], not {list(style.shape)}")
        return (style if self.fc is None else self.fc(style)).chunk(2, -1)

    def forward(self, x: Tensor, style: Tensor, residual: Tensor | None = None) -> Tensor:
        """`residual` is added after the activation."""
        gamma, beta = self.modulation(style)
        return self.formula.apply(ops.adain, x, gamma, beta, eps=self.eps, residual=residual)
