"""The shape transformer's losses, and its critics'. Classes are one-hot throughout."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hitfast.objects.shape.corpus import LastTranslations
from hitfast.objects.shape.outline_settings import OutlineSettings
from hitfast.objects.shape.transformer import OutlineCritic, Perceptron, ShapeTransformer
from hitfast.objects.step import Terms


class OutlineCritics(nn.Module):
    """One tells an outline's class from its latent; the other, if there is one, tells translations from real ones."""

    def __init__(self, settings: OutlineSettings, classes: int) -> None:
        super().__init__()
        self.latent = Perceptron(settings.outline_latent, classes)
        self.outline = OutlineCritic(classes, settings.points) if settings.outline_critic_weight else None

    def forward(self, real: Tensor, own: Tensor, other: Tensor, latents: Tensor, translations: Tensor) -> Terms:
        terms = {"latent": F.cross_entropy(self.latent(latents), own)}
        if self.outline:
            of_real, of_fake = self.outline(torch.cat([real, translations]), torch.cat([own, other])).chunk(2)
            terms["adversarial"] = ((of_real - 1).square() + of_fake.square()).mean()
        return terms


class OutlineObjective:
    def __init__(
        self, settings: OutlineSettings, transformer: ShapeTransformer, critics: OutlineCritics, last: LastTranslations
    ) -> None:
        self._settings, self._transformer, self._critics, self._last = settings, transformer, critics, last

    def noise(self, like: Tensor, rng: torch.Generator | None) -> tuple[Tensor, Tensor]:
        """Offsets, and points to blank, for a batch and the last translations.

        Each outline gets from none to twice the mean strength, so that a clean one is nothing new.
        """
        count, points, device = 2 * len(like), like.shape[1], like.device
        strength = 2 * torch.rand(count, 1, 1, generator=rng, device=device)
        offsets = torch.randn(count, points, 2, generator=rng, device=device) * (strength * self._settings.jitter)
        return offsets, torch.rand(count, points, 1, generator=rng, device=device) < strength * self._settings.blanking

    def __call__(
        self, real: Tensor, own: Tensor, other: Tensor, offsets: Tensor, blanked: Tensor
    ) -> tuple[Terms, Tensor, Tensor]:
        """The transformer's weighted losses; and, detached, the latents of `real` and its translations to `other`."""
        settings, critics, last = self._settings, self._critics, self._last
        latents, of_last = self._transformer.encode(torch.cat([real, last.translations]) + offsets, blanked).chunk(2)
        tasks = torch.cat([latents, of_last, latents]), torch.cat([own, last.classes, other])
        denoised, returned, translations = self._transformer.decode(*tasks).chunk(3)
        terms = {
            "denoising": settings.denoising_weight * F.l1_loss(denoised, real),
            "back_translation": settings.back_translation_weight * F.l1_loss(returned, last.originals),
            "latent": settings.latent_critic_weight * F.cross_entropy(critics.latent(latents), other),
        }
        if critics.outline:
            realness = critics.outline(translations, other)
            terms["adversarial"] = settings.outline_critic_weight * (realness - 1).square().mean()
        if settings.likeness_weight:
            terms["likeness"] = settings.likeness_weight * F.mse_loss(translations, real)
        return terms, latents.detach(), translations.detach()
