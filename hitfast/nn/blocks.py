"""The convolutional ops as modules. Each `nn.Conv2d` in a block only holds a weight, and is not called."""

from typing import Any

from torch import Tensor, nn

from hitfast import ops
from hitfast.nn.norms import AdaIN
from hitfast.ops.arguments import activation_slope, check_padding_mode


class _Block(nn.Module):
    def __init__(self, padding_mode: str, activation: str | None, negative_slope: float, eps: float) -> None:
        super().__init__()
        check_padding_mode(padding_mode)
        activation_slope(activation, negative_slope)
        self.options: dict[str, Any] = {
            "padding_mode": padding_mode,
            "activation": activation,
            "negative_slope": negative_slope,
            "eps": eps,
        }

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.options.items())


class AdaINResBlock(_Block):
    """`ops.adain_resblock`. With `style_dim=None`, a style is the 4 C numbers gamma1, beta1, gamma2, beta2."""

    def __init__(
        self,
        channels: int,
        style_dim: int | None = None,
        kernel_size: int = 3,
        *,
        padding_mode: str = "reflect",
        activation: str | None = "relu",
        negative_slope: float = 0.2,
        eps: float = 1e-5,
        scale_offset: float = 0.0,
    ) -> None:
        super().__init__(padding_mode, activation, negative_slope, eps)
        _check_odd(kernel_size)
        self.options["scale_offset"] = scale_offset
        self.conv1, self.conv2 = (nn.Conv2d(channels, channels, kernel_size, bias=False) for _ in range(2))
        self.norm1, self.norm2 = (AdaIN(channels, style_dim, eps=eps, scale_offset=scale_offset) for _ in range(2))

    def forward(self, x: Tensor, style: Tensor) -> Tensor:
        first, second = style, style
        if self.norm1.fc is None:
            if style.shape[-1] != (width := 4 * self.norm1.num_features):
                raise ValueError(f"AdaINResBlock takes a style [N, {width}], not {list(style.shape)}")
            first, second = style.chunk(2, -1)
        modulation = *self.norm1.modulation(first), *self.norm2.modulation(second)
        return ops.adain_resblock(x, self.conv1.weight, self.conv2.weight, *modulation, **self.options)


class BottlenextBlock(_Block):
    """`ops.bottlenext`, with `width` channels between its convolutions: by default, half of `channels`."""

    def __init__(
        self,
        channels: int,
        width: int | None = None,
        groups: int = 16,
        *,
        padding_mode: str = "reflect",
        activation: str | None = "relu",
        negative_slope: float = 0.2,
        eps: float = 1e-5,
    ) -> None:
        super().__init__(padding_mode, activation, negative_slope, eps)
        width = channels // 2 if width is None else width
        if groups < 1 or width < 1 or width % groups:
            raise ValueError(f"a width of {width} channels does not split into {groups} groups")
        self.reduce = nn.Conv2d(channels, width, 1, bias=False)
        self.grouped = nn.Conv2d(width, width, 3, groups=groups, bias=False)
        self.expand = nn.Conv2d(width, channels, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return ops.bottlenext(x, self.reduce.weight, self.grouped.weight, self.expand.weight, **self.options)


class UpsampleConv2d(nn.Conv2d):
    """`nn.Upsample(scale_factor=2)`, then a same-size `nn.Conv2d`, whose state dict it has."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int = 3,
        *,
        groups: int = 1,
        bias: bool = True,
        padding_mode: Any = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        _check_odd(kernel_size)
        super().__init__(
            in_channels, out_channels, kernel_size, 1, kernel_size // 2, 1, groups, bias, padding_mode, device, dtype
        )

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim == 4 and input.shape[1] != self.in_channels:  # the op would read it as another number of groups
            raise ValueError(f"UpsampleConv2d takes {self.in_channels} channels, not {input.shape[1]}")
        return ops.upsample_conv2d(input, self.weight, self.bias, padding_mode=self.padding_mode)


def _check_odd(kernel_size: int) -> None:
    if kernel_size % 2 == 0:
        raise ValueError(f"a convolution that keeps the size needs an odd kernel_size, not {kernel_size}")
