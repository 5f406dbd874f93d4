"""HIT's settings, and the recipes that are made of them. docs/settings.md explains each one."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from hitfast.errors import InputError
from hitfast.gan.backbone import NO_BACKBONE
from hitfast.gan.config import GANConfig
from hitfast.training.config import setting


@dataclass(frozen=True)
class HITConfig(GANConfig):
    """The defaults are the `fast` recipe on a GPU."""

    generator: Literal["deep", "paper"] = "deep"
    discriminator: Literal["projection", "multiscale"] = "projection"
    width: int = setting(64, 8)
    content_size: int = setting(16, 4)
    style_dim: int = setting(16, 1)
    padding: Literal["zeros", "reflect"] = "zeros"
    layout_size: int = setting(128, 16, 512)

    alpha: float = 50.0
    margin: float = 200.0
    gaussian_fit_steps: int = 400
    targets: Literal["leaves", "levels"] = "leaves"
    first_target_level: int = 0

    source_share: float = setting(0.5, 0, 1)
    styles_per_source: int = setting(2, 1)
    discriminator_sees: Literal["own_translations", "same_translations", "same_augmentations"] = "same_translations"
    balance_leaves: bool = True

    adversarial_weight: float = 1.0
    class_weight: float = 0.2
    image_weight: float = 4.0
    content_weight: float = 0.0
    style_weight: float = 1.0
    divergence_weight: float = 0.0
    entropy_weight: float = 0.0
    mahalanobis_weight: float = 0.0
    anchor_weight: float = 0.2
    diversity_weight: float = 0.3
    layout_weight: float = 2.0
    edge_weight: float = 0.7
    fidelity: float = setting(0.0, 0, 1)
    total_variation_weight: float = 0.0

    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width % 8:
            raise InputError(f"width must be a multiple of 8, not {self.width}")
        if self.discriminator == "multiscale" and self.size < 64:
            raise InputError(f"size must be at least 64 for the paper's discriminator, not {self.size}")
        if self.diversity_weight and self.styles_per_source < 2:
            raise InputError("diversity_weight compares two translations: it needs styles_per_source of at least 2")

    @property
    def stride(self) -> int:
        """How many times smaller than the image its content code is."""
        return 4 if self.generator == "paper" else 2 ** max(1, round(math.log2(self.size / self.content_size)))

    @property
    def sources(self) -> int:
        """How many images of a batch are translated."""
        return max(1, round(self.batch_size * self.source_share))


_PAPER = {
    "generator": "paper",
    "discriminator": "multiscale",
    "style_dim": 8,
    "padding": "reflect",
    "backbone": NO_BACKBONE,
    "gaussian_fit_steps": 0,
    "targets": "levels",
    "batch_size": 8,
    "source_share": 1.0,
    "styles_per_source": 5,
    "discriminator_sees": "own_translations",
    "balance_leaves": False,
    "augment": False,
    "adversarial_loss": "least_squares",
    "class_weight": 1.0,
    "image_weight": 10.0,
    "content_weight": 1.0,
    "divergence_weight": 1.0,
    "entropy_weight": 1.0,
    "mahalanobis_weight": 1.0,
    "anchor_weight": 0.0,
    "diversity_weight": 0.0,
    "layout_weight": 0.0,
    "edge_weight": 0.0,
    "r1_gamma": 0.0,
    "lr": 1e-4,
    "lr_halving_steps": 100_000,
    "beta1": 0.5,
    "beta2": 0.999,
    "weight_decay": 1e-4,
    "ema_rate": 1.0,
}

# A CPU takes too few of the full-size steps in an hour to learn anything, so it trains a smaller model.
_FAST_ON_CPU = {
    "width": 24,
    "discriminator_width": 16,
    "feature_width": 32,
    "content_size": 8,
    "batch_size": 8,
    "layout_size": 64,
    "discriminator_sees": "same_augmentations",
    "source_share": 0.75,
    "styles_per_source": 1,
    "diversity_weight": 0.0,
    # Small batches make the adversarial gradients noisy; at the GPU's weights they drown out the source.
    "layout_weight": 5.0,
    "edge_weight": 2.2,
    "image_weight": 8.0,
    "class_weight": 0.3,
    "lr": 1e-3,
    "r1_gamma": 0.2,
    "ema_rate": 5e-3,
}


def configure(settings: Mapping[str, Any], device_type: str) -> HITConfig:
    """The recipe that `settings` names, for this kind of device, with `settings` on top."""
    recipe = _PAPER if settings.get("recipe") == "paper" else _FAST_ON_CPU if device_type == "cpu" else {}
    return HITConfig().updated({**recipe, **settings})
