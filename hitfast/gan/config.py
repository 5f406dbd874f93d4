"""The settings that HIT and the object methods share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

from hitfast.errors import InputError
from hitfast.gan.backbone import BACKBONE, NO_BACKBONE
from hitfast.training.config import Config, setting


@dataclass(frozen=True)
class GANConfig(Config, ABC):
    """The defaults are the `fast` recipe on a GPU."""

    recipe: Literal["fast", "paper"] = "fast"

    discriminator_width: int = setting(64, 2)
    feature_width: int = setting(128, 1)
    backbone: str = BACKBONE
    backbone_scale: float = setting(1.5, 0.25, 8)

    augment: bool = True
    adversarial_loss: Literal["logistic", "least_squares"] = "logistic"
    feature_weight: float = 1.0
    r1_gamma: float = 1.0
    r1_every: int = setting(16, 1)

    lr: float = 2e-4
    feature_lr: float = 1e-3
    beta1: float = setting(0.0, 0, 0.9999)
    beta2: float = setting(0.99, 0, 0.9999)
    ema_rate: float = setting(1e-3, 0, 1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.size % self.stride:
            below = self.size // self.stride * self.stride
            raise InputError(f"size must be a multiple of {self.stride}, such as {below} or {below + self.stride}")
        if self.backbone != NO_BACKBONE and self.backbone_size < 32:
            raise InputError(f"size x backbone_scale must be at least 32, not {self.backbone_size}")

    @property
    @abstractmethod
    def stride(self) -> int:
        """What `size` must be a multiple of."""

    @property
    def backbone_size(self) -> int:
        return min(round(self.size * self.backbone_scale), 256)

    def with_r1(self, step: int) -> bool:
        return self.r1_gamma > 0 and step % self.r1_every == 0
