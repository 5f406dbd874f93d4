"""The settings that all object methods have. docs/objects.md explains each one."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hitfast.data.masks import parse_values
from hitfast.errors import InputError
from hitfast.gan.backbone import NO_BACKBONE
from hitfast.gan.config import GANConfig
from hitfast.training.config import setting

FILL = 0.75
"""The share of its square's side that an instance's longer side takes."""
INPAINTER_STRIDE = 8


@dataclass(frozen=True)
class ObjectConfig(GANConfig):
    """The defaults are the `fast` recipe on a GPU. `batch_size` counts the instances of each class."""

    batch_size: int = setting(16, 1)
    method: str = "split"
    mask_values: str = ""
    clean: bool = False
    rescale: bool = False

    scales: int = setting(2, 1, 4)
    inpainter_width: int = setting(32, 2)

    inpainting_weight: float = 10.0
    background_weight: float = 0.25

    def __post_init__(self) -> None:
        super().__post_init__()
        parse_values(self.mask_values)
        if self.size < (least := (24 if self.recipe == "paper" else 16) << self.scales - 1):
            raise InputError(f"size must be at least {least} for {self.scales} discriminator scales, not {self.size}")

    @property
    def stride(self) -> int:
        return INPAINTER_STRIDE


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
