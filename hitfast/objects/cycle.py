"""`split` and `pyramid`: a generator of colour and mask for each direction, held to its input by a cycle."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from hitfast.errors import InputError
from hitfast.gan import losses
from hitfast.objects.batches import mean_mask_overlap
from hitfast.objects.config import INPAINTER_STRIDE, ObjectConfig, recipe_settings
from hitfast.objects.critics import Critics
from hitfast.objects.generators import FastGenerator, PaperGenerator, residual_blocks
from hitfast.objects.model import ObjectModel
from hitfast.objects.step import Step, Terms, Tools, adam, logged
from hitfast.objects.windows import Crops, cutout
from hitfast.training.config import setting
from hitfast.training.devices import placed


@dataclass(frozen=True)
class CycleConfig(ObjectConfig):
    width: int = setting(64, 4)
    halvings: int = setting(3, 2, 5)
    branches: int = setting(1, 1)
    blocks: int = setting(6, 1)
    block: Literal["residual", "bottlenext"] = "residual"
    cycle_weight: float = 4.0
    identity_weight: float = 0.0
    layout_weight: float = 2.0
    edge_weight: float = 0.7
    keep_pose: Literal["auto", "always"] = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.branches > (most := self.halvings + (self.recipe == "paper")):
            raise InputError(f"branches must be at most {most} with {self.halvings} halvings, not {self.branches}")
        if self.size < 2 << self.halvings:
            raise InputError(f"size must be at least {2 << self.halvings} for {self.halvings} halvings")

    @property
    def stride(self) -> int:
        return max(INPAINTER_STRIDE, 1 << self.halvings)


_PYRAMID = {"branches": 2, "block": "bottlenext", "clean": True, "rescale": True}
_PAPER = {
    "halvings": 2,
    "blocks": 9,
    "cycle_weight": 10.0,
    "identity_weight": 10.0,
    "layout_weight": 0.0,
    "edge_weight": 0.0,
}
_UNLIKE, _ALIKE = 0.7, 0.8  # overlaps of the classes' mean masks
_PAPER_SIZES = {"split": 200, "pyramid": 384}
_FAST_ON_CPU = {"width": 16, "blocks": 3}


class CutoutGenerator(nn.Module):
    """One network draws the colours and the mask, so that the two agree."""

    def __init__(self, config: CycleConfig) -> None:
        super().__init__()
        network, mode = (PaperGenerator, "reflect") if config.recipe == "paper" else (FastGenerator, "zeros")
        blocks = partial(residual_blocks, count=config.blocks, bottlenext=config.block == "bottlenext", mode=mode)
        self.network = network(4, 4, config.width, config.halvings, config.branches, blocks)

    def forward(self, cutouts: Tensor) -> Tensor:
        colours, mask = self.network(cutouts).tanh().split([3, 1], 1)
        return cutout(colours, (mask + 1) / 2)


class CycleModel(ObjectModel):
    config: CycleConfig

    def __init__(self, config: CycleConfig, classes: Sequence[str], fills: Sequence[float]) -> None:
        super().__init__(config, classes, fills)
        self.generators = nn.ModuleList(CutoutGenerator(config) for _ in classes)  # by the class that each draws

    @staticmethod
    def configure(settings: Mapping[str, Any], device_type: str) -> CycleConfig:
        method = settings.get("method", CycleConfig.method)
        recipe = recipe_settings(settings, device_type) | (_PYRAMID if method == "pyramid" else {})
        if settings.get("recipe") == "paper":
            recipe |= _PAPER | {"size": _PAPER_SIZES[method]}
        elif device_type == "cpu":
            recipe |= _FAST_ON_CPU
        return CycleConfig().updated({**recipe, **settings})

    def forward(self, cutouts: Tensor, source: int, target: int) -> Tensor:
        return self.generators[target](cutouts)

    def training_step(self, tools: Tools) -> Step:
        return CycleStep(self, tools)


class CycleStep(Step):
    """First the critics, then the generators. One pass of the generators serves both updates."""

    def __init__(self, model: CycleModel, tools: Tools) -> None:
        config = model.config
        self._config, self._generators = config, list(map(tools.compiler, model.generators))
        self._backbone = tools.compiler(tools.backbone) if tools.backbone else None
        # The structure losses hold an outline too, so classes of different shapes train without them.
        likeness = np.interp(mean_mask_overlap(tools.batches.examples), (_UNLIKE, _ALIKE), (0, 1))
        self._structure_gain = 1.0 if config.keep_pose == "always" else float(likeness)
        self.critics = placed(Critics(config, len(model.classes), tools), model.device)
        self._adam, self._critic_adam = adam(model.generators, config), adam(self.critics, config)
        self.state = {"critics": self.critics, "generator_adam": self._adam, "critic_adam": self._critic_adam}

    def __call__(self, crops: Crops, with_r1: bool) -> Terms:
        critics, real = self.critics, crops.cutouts()
        fake, own_terms = self.generate(real)
        seen = critics.observe(fake)
        critics.requires_grad_(True)
        critic_terms = critics.critic_terms(critics.observe(real), seen, with_r1)
        self._critic_adam.minimise(critic_terms)
        critics.requires_grad_(False)
        generator_terms = critics.judged_terms(seen) | own_terms
        self._adam.minimise(generator_terms)
        return logged(generator=generator_terms, discriminator=critic_terms)

    def generate(self, real: Tensor) -> tuple[Tensor, Terms]:
        """The translations into each class in turn, and the losses that no critic has a part in."""
        config, (a, b), (to_a, to_b), terms = self._config, real.chunk(2), self._generators, {}
        if config.identity_weight:  # in the same pass
            (same_a, fake_a), (fake_b, same_b) = to_a(real).chunk(2), to_b(real).chunk(2)
            terms["identity"] = config.identity_weight * losses.l1(torch.cat([same_a, same_b]), real)
        else:
            fake_a, fake_b = to_a(b), to_b(a)
        if config.cycle_weight:
            terms["cycle"] = config.cycle_weight * losses.l1(torch.cat([to_a(fake_b), to_b(fake_a)]), real)
        fake = torch.cat([fake_a, fake_b])
        return fake, terms | self._structure_terms(torch.cat([b, a])[:, :3], fake[:, :3])

    def _structure_terms(self, sources: Tensor, translations: Tensor) -> Terms:
        """HIT's losses that keep a pose, which a cycle alone does not."""
        config, gain, terms = self._config, self._structure_gain, {}
        if gain and config.layout_weight and self._backbone:
            features = [self._backbone(images, config.size, 2)[1] for images in (sources, translations)]
            terms["layout"] = gain * config.layout_weight * losses.layout_loss(*features)
        if gain and config.edge_weight:
            terms["edge"] = gain * config.edge_weight * losses.edge_loss(sources, translations)
        return terms
