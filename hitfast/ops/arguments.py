"""Checks on the arguments that several ops share."""

from collections.abc import Sequence

from torch import Tensor

PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


def activation_slope(activation: str | None, negative_slope: float) -> float:
    """The activation's slope below zero, which is all that tells the three apart."""
    if activation is None:
        return 1.0
    if activation == "relu":
        return 0.0
    if activation == "leaky_relu":
        return float(negative_slope)
    raise ValueError(f"unknown activation {activation!r}: choose None, 'relu' or 'leaky_relu'")


def check_padding_mode(padding_mode: str) -> None:
    if padding_mode not in PADDING_MODES:
        raise ValueError(f"unknown padding_mode {padding_mode!r}: choose one of {', '.join(PADDING_MODES)}")


def check_padding(op: str, shape: Sequence[int], pad: int, padding_mode: str) -> None:
    """That a result of this shape can be padded so."""
    check_padding_mode(padding_mode)
    if len(shape) != 4 or pad < 0:
        raise ValueError(f"{op} pads only [N, C, H, W], by 0 or more, not {list(shape)} by {pad}")
    if pad and padding_mode in ("reflect", "circular"):
        most = min(shape[2], shape[3]) - int(padding_mode == "reflect")
        if pad > most:
            raise ValueError(f"{padding_mode} padding of a {shape[2]}x{shape[3]} map is at most {most}, not {pad}")


def check_bias(op: str, bias: Tensor | None, channels: int) -> None:
    if bias is not None and bias.shape != (channels,):
        raise ValueError(f"{op} takes a bias [{channels}], not {list(bias.shape)}")
