"""A step's updates of the shape transformer and its critics."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from hitfast.objects.shape.outline_objective import OutlineObjective
from hitfast.objects.shape.outline_settings import OutlineSettings
from hitfast.objects.shape.transformer import ShapeTransformer
from hitfast.objects.shape.warm_up import WarmedAdam
from hitfast.objects.step import Terms, logged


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
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self._objective = objective = OutlineObjective(settings, transformer, by_class, rng, dtype)
        schedule = settings.outline_lr, settings.outline_warm_up
        self.adam, self._critic_adam = WarmedAdam(transformer, *schedule), WarmedAdam(objective.critics, *schedule)
        self.state: dict[str, nn.Module] = {
            "outline_critics": objective.critics,
            "outline_adam": self.adam,
            "outline_critic_adam": self._critic_adam,
            "last_translations": objective.last,
        }

    def __call__(self) -> Terms:
        """Returns the last update's losses."""
        for batch in self._objective.batches():
            terms, critic_terms, translations = self._objective(batch)
            self.adam.minimise(terms)
            self._critic_adam.minimise(critic_terms)
            self._objective.last.keep(translations, batch.real, batch.own)
        return logged(outline=terms, outline_critic=critic_terms)
