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


class Step(ABC):
    """One update of a method's own networks, under the rules in docs/architecture.md."""

    state: dict[str, nn.Module]
    """The critics and optimizers, by their names in a checkpoint."""

    @abstractmethod
    def __call__(self, crops: Crops, with_r1: bool) -> Terms:
        """`crops` has `batch_size` instances of each class in turn. Returns the losses to log."""


def adam(network: nn.Module, config: ObjectConfig) -> Adam:
    rates = {"": config.lr, "features.": config.feature_lr}
    return Adam(network, rates, (float(config.beta1), float(config.beta2)), 0.0)


def logged(**terms: Terms) -> Terms:
    return {f"{network}/{name}": loss for network, own in terms.items() for name, loss in own.items()}
