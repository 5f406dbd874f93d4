"""The settings and recipes of the `shape` method. docs/shapes.md explains each one."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hitfast.errors import InputError
from hitfast.objects.config import INPAINTER_STRIDE, ObjectConfig, recipe_settings
from hitfast.objects.shape.outline_settings import OutlineSettings
from hitfast.training.config import setting


@dataclass(frozen=True)
class ShapeConfig(ObjectConfig, OutlineSettings):
    method: str = "shape"

    width: int = setting(32, 4)
    halvings: int = setting(3, 1, 5)
    blocks: int = setting(6, 1)
    local_blocks: int = setting(2, 1)
    grain: bool = True
    matching_weight: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.size < (least := 4 << self.halvings):
            raise InputError(f"size must be at least {least} for {self.halvings} halvings, not {self.size}")

    @property
    def stride(self) -> int:
        return max(INPAINTER_STRIDE, 2 << self.halvings)


_PAPER = {
    "size": 256,
    "outline_updates": 1,
    "outline_batch_size": 12,
    "outline_lr": 1e-4,
    "outline_warm_up": 4000,
    "outline_critic_weight": 0.0,
    "likeness_weight": 0.0,
    "halvings": 4,
    "blocks": 9,
    "local_blocks": 3,
    "grain": False,
    "matching_weight": 10.0,
}

_FAST_ON_CPU = {
    "outline_updates": 6,
    "outline_width": 32,
    "outline_batch_size": 24,
    "outline_lr": 3e-3,
    "outline_warm_up": 200,
    "width": 8,
    "halvings": 2,
    "blocks": 3,
    "local_blocks": 1,
}


def configure(settings: Mapping[str, Any], device_type: str) -> ShapeConfig:
    own = _PAPER if settings.get("recipe") == "paper" else _FAST_ON_CPU if device_type == "cpu" else {}
    return ShapeConfig().updated({**recipe_settings(settings, device_type), **own, **settings})
