"""One update of the shape transformer, and then of its critics."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from hitfast.objects.shape.corpus import Corpus, LastTranslations
from hitfast.objects.shape.outline_objective import OutlineCritics, OutlineObjective
from hitfast.objects.shape.outline_settings import OutlineSettings
from hitfast.objects.shape.transformer import ShapeTransformer
from hitfast.objects.shape.warm_up import WarmedAdam
from hitfast.objects.step import Terms, logged
from hitfast.training.compiling import Compiler


class OutlineStep:
    """
    Attributes:
        state: all that an update changes besides the transformer, by its name in a checkpoint.
    """

    def __init__(
        self,
        settings: OutlineSettings,
        transformer: ShapeTransformer,
        by_class: Sequence[Tensor],
        rng: torch.Generator,
        compiler: Compiler,
    ) -> None:
        self._batch_size, self._rng = settings.outline_batch_size, rng
        self._corpus = Corpus(by_class, rng.device)
        critics = OutlineCritics(settings, len(by_class)).to(rng.device)
        self._last = LastTranslations(*self._corpus.draw(self._batch_size, rng)[:2])
        schedule = settings.outline_lr, settings.outline_warm_up
        self.adam, self._critic_adam = WarmedAdam(transformer, *schedule), WarmedAdam(critics, *schedule)
        objective = OutlineObjective(settings, transformer, critics, self._last)
        self._noise, self._terms, self._critic_terms = objective.noise, compiler(objective), compiler(critics)
        self.state: dict[str, nn.Module] = {
            "outline_critics": critics,
            "outline_adam": self.adam,
            "outline_critic_adam": self._critic_adam,
            "last_translations": self._last,
        }

    def __call__(self) -> Terms:
        real, own, other = self._corpus.draw(self._batch_size, self._rng)
        terms, latents, translations = self._terms(real, own, other, *self._noise(real, self._rng))
        self.adam.minimise(terms)
        critic_terms = self._critic_terms(real, own, other, latents, translations)
        self._critic_adam.minimise(critic_terms)
        self._last.keep(translations, real, own)
        return logged(outline=terms, outline_critic=critic_terms)
