"""The settings that all object methods have. docs/objects.md explains each one."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from hitfast.data.masks import parse_values
from hitfast.errors import InputError
from hitfast.gan.backbone import BACKBONE, NO_BACKBONE
from hitfast.training.config import Config, setting

FILL = 0.75
"""The share of its square's side that an instance's longer side takes."""
INPAINTER_STRIDE = 8


@dataclass(frozen=True)
class ObjectConfig(Config):
    """The defaults are the `fast` recipe on a GPU. `batch_size` counts the instances of each class."""

    batch_size: int = setting(16, 1)
    method: str = "split"
    recipe: Literal["fast", "paper"] = "fast"
    mask_values: str = ""
    clean: bool = False
    rescale: bool = False

    discriminator_width: int = setting(64, 2)
    scales: int = setting(2, 1, 4)
    feature_width: int = setting(128, 1)
    backbone: str = BACKBONE
    backbone_scale: float = setting(1.5, 0.25, 8)
    inpainter_width: int = setting(32, 2)

    augment: bool = True
    adversarial_loss: Literal["logistic", "least_squares"] = "logistic"
    feature_weight: float = 1.0
    inpainting_weight: float = 10.0
    background_weight: float = 0.25
    r1_gamma: float = 1.0
    r1_every: int = setting(16, 1)

    lr: float = 2e-4
    feature_lr: float = 1e-3
    beta1: float = setting(0.0, 0, 0.9999)
    beta2: float = setting(0.99, 0, 0.9999)
    ema_rate: float = setting(1e-3, 0, 1)

    def __post_init__(self) -> None:
        super().__post_init__()
        parse_values(self.mask_values)
        if self.size % self.stride:
            below = self.size // self.stride * self.stride
            raise InputError(f"size must be a multiple of {self.stride}, such as {below} or {below + self.stride}")
        if self.size < (least := (24 if self.recipe == "paper" else 16) << self.scales - 1):
            raise InputError(f"size must be at least {least} for {self.scales} discriminator scales, not {self.size}")
        if self.backbone != NO_BACKBONE and self.backbone_size < 32:
            raise InputError(f"size x backbone_scale must be at least 32, not {self.backbone_size}")

    @property
    def stride(self) -> int:
        """What `size` must be a multiple of."""
        return INPAINTER_STRIDE

    @property
    def backbone_size(self) -> int:
        return min(round(self.size * self.backbone_scale), 256)


_PAPER = {
    "batch_size": 1,
    "backbone": NO_BACKBONE,
    "augment": False,
    "adversarial_loss": "least_squares",
    "background_weight": 1.0,
    "r1_gamma": 0.0,
    "beta1": 0.5,
    "beta2": 0.999,
    "ema_rate": 1.0,
}

_FAST_ON_CPU = {
    "size": 64,
    "batch_size": 4,
    "discriminator_width": 16,
    "feature_width": 32,
    "backbone_scale": 1.0,
    "inpainter_width": 8,
    "lr": 1e-3,
    "r1_gamma": 0.2,
    "ema_rate": 2e-2,
}


def recipe_settings(settings: Mapping[str, Any], device_type: str) -> dict[str, Any]:
    """How the recipe that `settings` names differs from the defaults, on this kind of device."""
    return dict(_PAPER if settings.get("recipe") == "paper" else _FAST_ON_CPU if device_type == "cpu" else {})
