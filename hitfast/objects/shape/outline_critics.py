"""The shape transformer's critics. Classes are one-hot."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from hitfast.objects.shape.outline_settings import OutlineSettings
from hitfast.objects.step import Terms
from hitfast.ops.outline_losses import HIDDEN, critic_loss

_BEND_GAIN = 8.0  # brings second differences to about the size of the points


def _perceptron(inputs: int, outputs: int) -> nn.ModuleDict:
    """Its layers are numbered as if the activations stood between them, which is how checkpoints name them."""
    sizes = pairwise([inputs, HIDDEN, HIDDEN, outputs])
    return nn.ModuleDict({str(2 * i): nn.Linear(*pair) for i, pair in enumerate(sizes)})


class OutlineCritic(nn.Module):
    """How real an outline is as one of its class, from its points and how it bends at each."""

    features: Tensor
    """That linear map as a matrix, which takes one launch each way."""

    def __init__(self, classes: int, points: int) -> None:
        super().__init__()
        self.layers = _perceptron(4 * points, classes)
        basis = torch.eye(2 * points).unflatten(1, (points, 2))
        bends = (basis.roll(1, 1) + basis.roll(-1, 1) - 2 * basis) * _BEND_GAIN
        self.register_buffer("features", torch.cat([basis, bends], 2).flatten(1), persistent=False)

    def describe(self, outlines: Tensor) -> Tensor:
        return outlines.flatten(1) @ self.features


class OutlineCritics(nn.Module):
    """One tells an outline's class from its latent; the other, if there is one, tells translations from real ones."""

    def __init__(self, settings: OutlineSettings, classes: int, dtype: torch.dtype) -> None:
        super().__init__()
        self._settings, self._dtype = settings, dtype
        self.latent = _perceptron(settings.outline_latent, classes)
        self.outline = OutlineCritic(classes, settings.points) if settings.outline_critic_weight else None

    def own_terms(self, real: Tensor, own: Tensor, other: Tensor, latents: Tensor, translations: Tensor) -> Terms:
        """No gradient reaches the transformer."""
        terms = {"latent": critic_loss(latents.detach(), own, [*self.latent.parameters()], 1.0, self._dtype)}
        if self.outline:
            seen, classes = self.outline.describe(torch.cat([real, translations.detach()])), torch.cat([own, other])
            weights = [*self.outline.parameters()]
            terms["adversarial"] = critic_loss(seen, classes, weights, 2.0, self._dtype, real=len(real))
        return terms

    def judged_terms(self, other: Tensor, latents: Tensor, translations: Tensor) -> Terms:
        """The transformer's, for being taken for the `other` class. No gradient reaches the critics."""
        settings, dtype = self._settings, self._dtype
        terms = {"latent": critic_loss(latents, other, _frozen(self.latent), settings.latent_critic_weight, dtype)}
        if self.outline:
            seen, scale = self.outline.describe(translations), settings.outline_critic_weight
            terms["adversarial"] = critic_loss(seen, other, _frozen(self.outline), scale, dtype, real=len(seen))
        return terms


def _frozen(network: nn.Module) -> list[Tensor]:
    return [weight.detach() for weight in network.parameters()]
