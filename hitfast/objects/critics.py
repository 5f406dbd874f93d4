"""Judging cutouts: by their pixels at several scales, and by a frozen backbone's features."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from hitfast.gan import losses
from hitfast.gan.feature_discriminator import FeatureDiscriminator
from hitfast.objects.config import ObjectConfig
from hitfast.objects.discriminators import PatchDiscriminator
from hitfast.objects.step import Terms, Tools
from hitfast.objects.windows import stacked
from hitfast.ops.augment import DRAWS, augment

_COLOUR_DRAWS = 3  # the first ones; at a half they change nothing


class Evidence(NamedTuple):
    """Cutouts as the discriminators see them, class after class in equal runs, and the backbone's features."""

    cutouts: Tensor
    stages: list[Tensor]


class Critics(nn.Module):
    """A multi-scale discriminator for each class, and one feature discriminator for all."""

    def __init__(self, config: ObjectConfig, classes: int, tools: Tools) -> None:
        super().__init__()
        width, published, backbone = config.discriminator_width, config.recipe == "paper", tools.backbone
        self.pixels = nn.ModuleList(
            PatchDiscriminator(4, width, config.scales, published=published) for _ in range(classes)
        )
        self.features: FeatureDiscriminator | None = None
        if backbone and config.feature_weight:
            self.features = FeatureDiscriminator(config.feature_width, backbone.channels, classes)
        self._config, self._rng = config, tools.rng
        self._pixel_critics = [tools.compiler(critic) for critic in self.pixels]
        # In a tuple, so that the frozen backbone is not stored with the run.
        self._by_features = tuple(map(tools.compiler, (backbone, self.features))) if backbone and self.features else ()

    def draws(self, cutouts: Tensor) -> Tensor:
        return torch.rand(DRAWS, len(cutouts), generator=self._rng, device=cutouts.device)

    def observe(self, cutouts: Tensor, draws: Tensor | None = None) -> Evidence:
        """Batches that are given the same `draws` are augmented alike."""
        colours = cutouts[:, :3]
        if self._config.augment:
            draws = self.draws(cutouts) if draws is None else draws
            moves = torch.cat([torch.full_like(draws[:_COLOUR_DRAWS], 0.5), draws[_COLOUR_DRAWS:]])
            colours, masks = augment(colours, draws), augment(cutouts[:, 3:].expand(-1, 3, -1, -1), moves)
            cutouts = stacked(colours, masks[:, :1])
        return Evidence(cutouts, self._by_features[0](colours, self._config.backbone_size) if self._by_features else [])

    def critic_terms(self, real: Evidence, fake: Evidence, with_r1: bool) -> Terms:
        config, classes = self._config, len(self.pixels)

        def telling_apart(kind: str, realness: Tensor) -> Tensor:
            of_real, of_fake = realness.chunk(2)
            return losses.adversarial(kind, of_real, real=True) + losses.adversarial(kind, of_fake, real=False)

        runs = zip(self._pixel_critics, real.cutouts.chunk(classes), fake.cutouts.detach().chunk(classes), strict=True)
        maps = [scores for critic, *both in runs for scores in critic(torch.cat(both))]
        terms = {"adversarial": losses.total(telling_apart(config.adversarial_loss, m) for m in maps) / len(maps)}
        if self._by_features:
            stages = [torch.cat([a, b.detach()]) for a, b in zip(real.stages, fake.stages, strict=True)]
            scores = self._by_features[1](stages, self._classes_of(real.cutouts).repeat(2, 1))
            terms["feature"] = losses.total(telling_apart("hinge", stage) for stage in scores) / len(scores)
        if with_r1:  # on the modules themselves: compiled code has no second derivative
            images = real.cutouts.detach().requires_grad_()
            maps = [m for critic, own in zip(self.pixels, images.chunk(classes), strict=True) for m in critic(own)]
            realness = losses.total(m.mean((1, 2, 3)).sum() for m in maps) / config.scales
            terms["r1"] = config.r1_every * config.r1_gamma / 2 * losses.r1(realness, images)
        return terms

    def judged_terms(self, fake: Evidence, maps: list[Tensor] | None = None) -> Terms:
        """A generator's losses. `maps` are the pixel critics' scores of `fake`, if they are at hand."""
        config, runs = self._config, zip(self._pixel_critics, fake.cutouts.chunk(len(self.pixels)), strict=True)
        maps = maps or [scores for critic, own in runs for scores in critic(own)]
        costs = [losses.adversarial(config.adversarial_loss, scores, real=True) for scores in maps]
        terms = {"adversarial": losses.total(costs) / len(costs)}
        if self._by_features:
            scores = self._by_features[1](fake.stages, self._classes_of(fake.cutouts))
            terms["feature"] = losses.total(stage.mean() for stage in scores) * (-config.feature_weight / len(scores))
        return terms

    def _classes_of(self, cutouts: Tensor) -> Tensor:
        """One-hot."""
        classes = len(self.pixels)
        return torch.eye(classes, device=cutouts.device).repeat_interleave(len(cutouts) // classes, 0)
