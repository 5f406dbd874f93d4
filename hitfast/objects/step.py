"""What a method's training step is given, and what it provides."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hitfast.gan.backbone import Backbone
from hitfast.objects.batches import CropBatches
from hitfast.objects.config import ObjectConfig
from hitfast.objects.windows import Crops
from hitfast.training.compiling import Compiler
from hitfast.training.optimizer import Adam

Terms = dict[str, Tensor]
"""Losses by name, each already weighted."""


class Tools(NamedTuple):
    batches: CropBatches
    backbone: Backbone | None
    rng: torch.Generator
    compiler: Compiler
    dtype: torch.dtype


class Kind(NamedTuple):
    """Of step. Each kind is captured as a graph of its own."""

    with_r1: bool
    pictures: bool = True
    """Whether it trains on crops. Otherwise it is given none, and the inpainters rest."""


class Step(ABC):
    """One update of a method's own networks, under the rules in docs/architecture.md."""

    state: dict[str, nn.Module]
    """The critics and optimizers, by their names in a checkpoint."""

    def __init__(self, config: ObjectConfig) -> None:
        self._r1_every = config.r1_every if config.r1_gamma else 0

    def kind(self, step: int) -> Kind:
        return Kind(with_r1=bool(self._r1_every) and step % self._r1_every == 0)

    @abstractmethod
    def __call__(self, crops: Crops | None, kind: Kind) -> Terms:
        """`crops` has `batch_size` instances of each class in turn. Returns the losses to log."""


def adam(network: nn.Module, config: ObjectConfig) -> Adam:
    rates = {"": config.lr, "features.": config.feature_lr}
    return Adam(network, rates, (float(config.beta1), float(config.beta2)), 0.0)


def logged(**terms: Terms) -> Terms:
    return {f"{network}/{name}": loss for network, own in terms.items() for name, loss in own.items()}
