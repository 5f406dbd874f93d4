"""Checks on the arguments that several ops share."""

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
