"""What HIT minimises: the losses of its discriminators and of its generator, for every recipe."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hitfast import ops
from hitfast.gan import losses
from hitfast.gan.backbone import Backbone
from hitfast.gan.feature_discriminator import FeatureDiscriminator
from hitfast.hit.config import HITConfig
from hitfast.hit.discriminators import MultiScaleDiscriminator, ProjectionDiscriminator
from hitfast.hit.hierarchy import Hierarchy
from hitfast.hit.model import HIT
from hitfast.ops.augment import DRAWS, augment
from hitfast.training.compiling import Compiler

Terms = dict[str, Tensor]
"""Losses by name, each already weighted."""


class Pass(NamedTuple):
    """One trip through the generator: N sources, each rebuilt in its own style and translated in S drawn ones."""

    sources: Tensor
    content: Tensor
    own_styles: Tensor
    rebuilt: Tensor
    targets: Tensor
    """[N]"""
    styles: Tensor
    """[N * S, D], a source's styles adjacent"""
    translations: Tensor


class Evidence(NamedTuple):
    """Images as the discriminators see them, the backbone's features of those, and the nodes they claim to show."""

    images: Tensor
    stages: list[Tensor]
    nodes: Tensor


class Critics(nn.Module):
    """The trainable networks that judge."""

    def __init__(self, config: HITConfig, hierarchy: Hierarchy, backbone: Backbone | None) -> None:
        super().__init__()
        width, nodes, classes = config.discriminator_width, len(hierarchy.nested), sum(hierarchy.level_sizes)
        self.pixels = (
            MultiScaleDiscriminator(width, classes, config.padding)
            if config.discriminator == "multiscale"
            else ProjectionDiscriminator(width, config.size, nodes, classes)
        )
        self.features: FeatureDiscriminator | None = None
        if backbone and config.feature_weight:
            self.features = FeatureDiscriminator(config.feature_width, backbone.channels, nodes)


class Objective:
    def __init__(
        self,
        model: HIT,
        critics: Critics,
        hierarchy: Hierarchy,
        backbone: Backbone | None,
        rng: torch.Generator,
        compiler: Compiler,
    ) -> None:
        self.config, self.gaussians, self.hierarchy, self.rng = model.config, model.gaussians, hierarchy, rng
        self.content = compiler(model.generator.content)
        self.style = compiler(model.generator.style)
        self.decoder = compiler(model.generator.decoder)
        self.pixel_critic = compiler(critics.pixels)
        self.twice_differentiable_critic = critics.pixels  # compiled code has no second derivative
        self.feature_critic = compiler(critics.features) if critics.features else None
        self.backbone = compiler(backbone) if backbone else None
        self.edge_loss = compiler(losses.edge_loss)

    def draw_styles(self, sources: int, each: int) -> tuple[Tensor, Tensor]:
        """A target for each source, and `each` styles of that target."""
        leaves_only, first_level = self.config.targets == "leaves", self.config.first_target_level
        targets = self.hierarchy.draw_targets(sources, leaves_only, self.rng, first_level)
        noise = torch.randn(sources * each, self.config.style_dim, generator=self.rng, device=targets.device)
        return targets, self.gaussians.styles(targets.repeat_interleave(each), noise)

    def generate(self, sources: Tensor, targets: Tensor, styles: Tensor) -> Pass:
        n = len(sources)
        content, own_styles = self.content(sources), self.style(sources)
        all_styles = torch.cat([own_styles[:, None], styles.unflatten(0, (n, -1))], 1)
        # Split as [N, 1 + S, H, W, 3], so that the copy is channels-last too.
        images = self.decoder(content, all_styles.flatten(0, 1)).permute(0, 2, 3, 1).unflatten(0, (n, -1))
        parts = images.split([1, images.shape[1] - 1], 1)
        rebuilt, translations = (part.flatten(0, 1).permute(0, 3, 1, 2) for part in parts)
        return Pass(sources, content, own_styles, rebuilt, targets, styles, translations)

    def observe(self, images: Tensor, nodes: Tensor) -> Evidence:
        """`nodes` has one entry for each run of adjacent images."""
        if self.config.augment:
            draws = torch.rand(DRAWS, len(images), generator=self.rng, device=images.device)
            images = augment(images, draws)
        stages = self.backbone(images, self.config.backbone_size) if self.backbone and self.feature_critic else []
        return Evidence(images, stages, nodes.repeat_interleave(len(images) // len(nodes)))

    @torch.no_grad()
    def fakes_for_critics(self, made: Pass, seen: Evidence) -> Evidence:
        """What the discriminators train on, where the generator trains on `seen`."""
        if self.config.discriminator_sees == "same_augmentations":
            return seen
        if self.config.discriminator_sees == "same_translations":
            return self.observe(made.translations.detach(), made.targets)
        targets, styles = self.draw_styles(len(made.sources), 1)
        return self.observe(self.decoder(made.content.detach(), styles), targets)

    def critic_terms(self, real: Evidence, fake: Evidence, with_r1: bool) -> Terms:
        config, sizes = self.config, [len(real.nodes), len(fake.nodes)]

        def joined(of_real: Tensor, of_fake: Tensor) -> Tensor:
            return torch.cat([of_real, of_fake.detach()])

        def telling_apart(kind: str, realness: Tensor) -> Tensor:
            of_real, of_fake = realness.split(sizes)
            return losses.adversarial(kind, of_real, real=True) + losses.adversarial(kind, of_fake, real=False)

        paths = self.hierarchy.paths[joined(real.nodes, fake.nodes)]
        verdicts = self.pixel_critic(joined(real.images, fake.images), paths)
        terms = {"adversarial": losses.total([telling_apart(config.adversarial_loss, v.realness) for v in verdicts])}
        class_losses = [self.hierarchy.classification_loss(v.logits[: sizes[0]], real.nodes) for v in verdicts]
        terms["class"] = config.class_weight * losses.total(class_losses)
        if self.feature_critic:
            scores = self.feature_critic(list(map(joined, real.stages, fake.stages)), paths)
            terms["feature"] = losses.total([telling_apart("hinge", stage) for stage in scores]) / len(scores)
        if with_r1:
            terms["r1"] = config.r1_every * config.r1_gamma / 2 * self._slope_at(real.images, paths[: sizes[0]])
        return terms

    def _slope_at(self, images: Tensor, paths: Tensor) -> Tensor:
        images = images.detach().requires_grad_()
        realness = losses.total([verdict.realness.sum() for verdict in self.twice_differentiable_critic(images, paths)])
        return losses.r1(realness, images)

    def own_terms(self, made: Pass, leaves: Tensor) -> Terms:
        """The generator's losses that no discriminator has a part in. `leaves` are the sources' own categories."""
        config, tree, gaussians = self.config, self.hierarchy, self.gaussians

        def by_source(x: Tensor) -> Tensor:
            return x.unflatten(0, (len(leaves), -1))

        terms: dict[str, Callable[[], Tensor]] = {
            "image": lambda: losses.l1(made.rebuilt, made.sources),
            "content": lambda: losses.l1(by_source(self.content(made.translations)), made.content[:, None]),
            "style": lambda: losses.l1(self.style(made.translations), made.styles),
            "divergence": lambda: ops.divergence_loss(*gaussians.moments(), tree.nested, config.alpha, config.margin),
            "mahalanobis": lambda: gaussians.mahalanobis(made.own_styles, tree.paths[leaves]),
            "anchor": lambda: losses.l1(made.own_styles, gaussians.moments()[0][leaves]),
            "diversity": lambda: -losses.l1(*by_source(made.translations).unbind(1)[:2]),
            "edge": lambda: self.edge_loss(made.sources, made.translations),
            "total_variation": lambda: losses.total_variation(made.translations),
        }
        if backbone := self.backbone:
            terms["layout"] = lambda: self._layout_term(backbone, made)
        return self._weighted(terms)

    def judged_terms(self, made: Pass, seen: Evidence) -> Terms:
        """The generator's losses from the discriminators. `seen` shows `made.translations`."""
        kind, tree = self.config.adversarial_loss, self.hierarchy
        paths = tree.paths[seen.nodes]
        verdicts = self.pixel_critic(seen.images, paths)

        def entropy(logits: Tensor) -> Tensor:
            by_source = logits.unflatten(0, (len(made.targets), -1))
            return ops.entropy_loss(by_source, tree.classes_below[made.targets], tree.level_sizes)

        terms: dict[str, Callable[[], Tensor]] = {
            "adversarial": lambda: losses.total([losses.adversarial(kind, v.realness, real=True) for v in verdicts]),
            "class": lambda: losses.total([tree.classification_loss(v.logits, seen.nodes) for v in verdicts]),
            "entropy": lambda: losses.total([entropy(v.logits) for v in verdicts]),
        }
        if critic := self.feature_critic:
            terms["feature"] = lambda: -losses.total([s.mean() for s in critic(seen.stages, paths)]) / len(seen.stages)
        return self._weighted(terms)

    def _weighted(self, terms: dict[str, Callable[[], Tensor]]) -> Terms:
        """Each term is computed only if its setting, `<name>_weight`, is not zero."""
        weights = {name: getattr(self.config, f"{name}_weight") for name in terms}
        return {name: weight * terms[name]() for name, weight in weights.items() if weight}

    def _layout_term(self, backbone: Callable[..., Any], made: Pass) -> Tensor:
        features = [backbone(images, self.config.layout_size, 2)[1] for images in (made.sources, made.translations)]
        return losses.layout_loss(*features)
