"""One HIT update: first the discriminators, then the generator."""

import copy
import logging

import torch
from torch import Tensor, nn

from hitfast.hit.fidelity import StructureGain
from hitfast.hit.model import HIT
from hitfast.hit.objective import Critics, Objective, Terms
from hitfast.training.optimizer import Adam, Average

_log = logging.getLogger(__name__)


class Step:
    """
    Attributes:
        state: all that a step changes, by its name in a checkpoint.
        result: the model to translate with: the running average, if there is one.
    """

    def __init__(self, model: HIT, critics: Critics, objective: Objective, dtype: torch.dtype) -> None:
        config = model.config
        self._model, self._critics, self.objective, self._dtype = model, critics, objective, dtype
        habits = (float(config.beta1), float(config.beta2)), config.weight_decay
        self._generator_adam = Adam(model, {"": config.lr}, *habits)
        self._critic_adam = Adam(critics, {"": config.lr, "features.": config.feature_lr}, *habits)
        self.state: dict[str, nn.Module] = {
            "model": model,
            "critics": critics,
            "generator_adam": self._generator_adam,
            "critic_adam": self._critic_adam,
        }
        self.result, self._average = model, None
        if config.ema_rate < 1:
            self.result = copy.deepcopy(model)
            self._average = self.state["average"] = Average(self.result, config.ema_rate)
        # Also without `fidelity`, which a resumed run may set.
        self._gain = self.state["structure_gain"] = StructureGain(config.fidelity, model.device, config.accumulate)
        if config.fidelity and not config.edge_weight:
            _log.warning("fidelity has no effect, because it steers by the edge loss and edge_weight is 0.")

    def __call__(self, images: Tensor, leaves: Tensor, with_r1: bool) -> dict[str, Tensor]:
        """Train on one batch of real images, and return the losses."""
        config, objective = self._model.config, self.objective
        images, n = images.to(self._dtype), config.sources
        made = objective.generate(images[:n], *objective.draw_styles(n, config.styles_per_source))
        seen = objective.observe(made.translations, made.targets)
        fake = objective.fakes_for_critics(made, seen)

        own_terms = objective.own_terms(made, leaves[:n])  # here, so that a GPU can overlap it with the next update
        steering = self._steer(own_terms)

        self._critics.requires_grad_(True)
        critic_terms = objective.critic_terms(objective.observe(images, leaves), fake, with_r1)
        self._critic_adam.minimise(critic_terms)
        self._critics.requires_grad_(False)
        generator_terms = objective.judged_terms(made, seen) | own_terms
        if self._generator_adam.minimise(generator_terms) and self._average:
            self._average.follow(self._model.parameters())
        named = {"generator": generator_terms, "discriminator": critic_terms, "structure": steering}
        return {f"{network}/{name}": loss for network, terms in named.items() for name, loss in terms.items()}

    def _steer(self, terms: Terms) -> Terms:
        """Scale the structure losses among `terms`. Returns figures for the log."""
        config = self._model.config
        if "edge" not in terms:
            return {}
        correlation = torch.rsub(terms["edge"].detach(), 1, alpha=1 / config.edge_weight)
        if not config.fidelity:
            return {"correlation": correlation}
        gain = self._gain(correlation)
        terms.update({name: gain * terms[name] for name in ("layout", "edge") if name in terms})
        return {"correlation": correlation, "gain": gain}
