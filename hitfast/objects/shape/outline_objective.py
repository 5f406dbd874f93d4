"""The batches and losses of the shape transformer and its critics."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hitfast.objects.shape.corpus import Corpus, LastTranslations
from hitfast.objects.shape.outline_critics import OutlineCritics
from hitfast.objects.shape.outline_settings import OutlineSettings
from hitfast.objects.shape.transformer import ShapeTransformer
from hitfast.objects.step import Terms
from hitfast.ops.outline_losses import mean_distance


class Batch(NamedTuple):
    real: Tensor
    own: Tensor
    other: Tensor
    """The class to translate each into. Classes are one-hot."""
    offsets: Tensor
    blanked: Tensor
    """The noise is for `real` and then for the last translations."""


class OutlineObjective:
    def __init__(
        self,
        settings: OutlineSettings,
        transformer: ShapeTransformer,
        by_class: Sequence[Tensor],
        rng: torch.Generator | None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self._settings, self._transformer, self._rng, self._dtype = settings, transformer, rng, dtype
        self._corpus = Corpus(by_class, transformer.ids.device)
        self.critics = OutlineCritics(settings, len(by_class), dtype).to(transformer.ids.device)
        self.last = LastTranslations(*self._corpus.draw(settings.outline_batch_size, rng)[:2])

    def batches(self) -> list[Batch]:
        """One for each of a step's updates, drawn together to save launches.

        Each outline gets from no noise to twice the mean strength, so that a clean one is nothing new.
        """
        settings, rng, device = self._settings, self._rng, self._transformer.ids.device
        count, points = settings.outline_updates * settings.outline_batch_size, settings.points
        drawn = self._corpus.draw(count, rng)
        strength = 2 * torch.rand(2 * count, 1, 1, generator=rng, device=device)
        offsets = torch.randn(2 * count, points, 2, generator=rng, device=device) * (strength * settings.jitter)
        blanked = torch.rand(2 * count, points, 1, generator=rng, device=device) < strength * settings.blanking
        parts = (x.chunk(settings.outline_updates) for x in (*drawn, offsets, blanked))
        return [Batch(*one) for one in zip(*parts, strict=True)]

    def __call__(self, batch: Batch) -> tuple[Terms, Terms, Tensor]:
        """The transformer's weighted losses, the critics', and the batch's translations."""
        settings, transformer, last, dtype = self._settings, self._transformer, self.last, self._dtype
        real, own, other, offsets, blanked = batch
        latents, of_last = transformer.encode(torch.cat([real, last.translations]) + offsets, blanked, dtype).chunk(2)
        tasks = torch.cat([latents, of_last, latents]), torch.cat([own, last.classes, other])
        denoised, returned, translations = transformer.decode(*tasks, dtype).chunk(3)
        terms = {
            "denoising": mean_distance(denoised, real, settings.denoising_weight, dtype),
            "back_translation": mean_distance(returned, last.originals, settings.back_translation_weight, dtype),
        } | self.critics.judged_terms(other, latents, translations)
        if settings.likeness_weight:
            terms["likeness"] = mean_distance(translations, real, settings.likeness_weight, dtype, squared=True)
        return terms, self.critics.own_terms(real, own, other, latents, translations), translations.detach()
