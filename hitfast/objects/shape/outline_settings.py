"""The settings of the shape transformer and of its training."""

from dataclasses import dataclass

from hitfast.objects.shape.outlines import POINTS
from hitfast.objects.shape.transformer import ShapeTransformer
from hitfast.training.config import setting


@dataclass(frozen=True)
class OutlineSettings:
    points: int = setting(POINTS, 8, 256)
    outline_width: int = setting(64, 8)
    outline_layers: int = setting(2, 1)
    outline_latent: int = setting(24, 1)

    outline_updates: int = setting(4, 1, 64)
    outline_batch_size: int = setting(64, 1)
    outline_lr: float = 2e-3
    outline_warm_up: int = setting(400, 1)
    jitter: float = 0.03
    blanking: float = setting(0.1, 0, 0.5)

    denoising_weight: float = 1.0
    back_translation_weight: float = 1.0
    latent_critic_weight: float = 0.02
    outline_critic_weight: float = 0.05
    likeness_weight: float = 0.15

    def transformer(self, classes: int) -> ShapeTransformer:
        return ShapeTransformer(classes, self.points, self.outline_width, self.outline_layers, self.outline_latent)
