"""Naming a photograph's leaf from a pretrained ResNet's features, which a few dozen examples a leaf are enough for."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from hitfast.console import tracked
from hitfast.data.catalog import Example
from hitfast.data.decoder import square_batches
from hitfast.data.images import from_pixels
from hitfast.errors import InputError
from hitfast.gan.backbone import Backbone
from hitfast.gan.resnet import ResNet
from hitfast.metrics.photographs import of_each_leaf
from hitfast.metrics.scores import class_means
from hitfast.training.devices import placed

_SIDE = 160  # 224 names no more of the pets' breeds
_SHRINKAGE = 0.2
_EXAMPLES = {"cuda": 4000, "other": 1000}
_FEWEST_A_LEAF, _MOST_A_LEAF = 8, 200
_RESNET = "resnet."


class Recogniser:
    """A linear discriminant on the pooled last two stages. It never changes, so copies of a model share it.

    Attributes:
        facts, tensors: all of it, as a model file holds it. The convolutions are in half precision.
    """

    def __init__(self, facts: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        self.facts, self.tensors = dict(facts), dict(tensors)
        self._networks: dict[torch.device, Backbone] = {}

    def __deepcopy__(self, _memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Recogniser, (self.facts, self.tensors)

    @classmethod
    def fit(cls, resnet: ResNet, examples: Sequence[Example], size: int, cpu_side: int, device: torch.device) -> Self:
        """A CPU looks at fewer examples, and at no more than `cpu_side` pixels."""
        on_gpu, classes = device.type == "cuda", {leaf for _, leaf in examples}
        facts = {"architecture": resnet.architecture, "mean": resnet.mean, "std": resnet.std}
        weights = {_RESNET + name: w.half() if w.ndim == 4 else w for name, w in resnet.tensors.items()}
        self = cls(facts | {"side": _SIDE if on_gpu else min(_SIDE, cpu_side)}, weights)
        share = _EXAMPLES["cuda" if on_gpu else "other"] // len(classes)
        chosen = of_each_leaf(examples, min(max(share, _FEWEST_A_LEAF), _MOST_A_LEAF))
        rows, leaves = [], []
        for pixels, read in tracked(
            square_batches(chosen, size, device), math.ceil(len(chosen) / 64), "Reading leaves"
        ):
            rows.append(self._features(from_pixels(pixels)))
            leaves += [leaf for _, leaf in read]
        if set(leaves) != classes:
            raise InputError("the images of some categories can no longer be read")
        features = torch.cat(rows)
        self.tensors |= {"centre": features.mean(0), "scale": features.std(0) + 1e-6}
        self.tensors |= _discriminant(self._normalised(features), torch.tensor(leaves))
        self._networks.clear()  # training has no use for it
        return self

    def __call__(self, images: Tensor) -> Tensor:
        """[N, 3, H, W] in [-1, 1] to the [N] leaves."""
        features = self._normalised((self._features(images) + self._features(images.flip(3))) / 2)
        scores = F.linear(features, self.tensors["weight"], self.tensors["bias"])
        return self.tensors["leaves"][scores.argmax(1)].to(images.device)

    def _normalised(self, features: Tensor) -> Tensor:
        return F.normalize((features - self.tensors["centre"]) / self.tensors["scale"], dim=1)

    @torch.no_grad()
    def _features(self, images: Tensor) -> Tensor:
        side = self.facts["side"]
        if images.device not in self._networks:
            weights = {k.removeprefix(_RESNET): v for k, v in self.tensors.items() if k.startswith(_RESNET)}
            resnet = ResNet(self.facts["architecture"], self.facts["mean"], self.facts["std"], weights)
            self._networks[images.device] = placed(Backbone(resnet), images.device)
        resized = F.interpolate(images.float(), side, mode="bilinear", antialias=True)
        stages = self._networks[images.device](resized.contiguous(memory_format=torch.channels_last), side)
        return torch.cat([stage.mean((2, 3)) for stage in stages[-2:]], 1).cpu()


def _discriminant(rows: Tensor, leaves: Tensor) -> dict[str, Tensor]:
    """The classes share one covariance, shrunk towards a sphere, and are equally likely."""
    rows, (classes, members) = rows.double(), leaves.unique(return_inverse=True)
    means = class_means(rows, members)
    covariance = (rows - means[members]).T.cov(correction=0)
    sphere = (covariance.diag().mean() + 1e-9) * torch.eye(len(covariance))
    weight = torch.linalg.solve(covariance.lerp(sphere.double(), _SHRINKAGE), means.T).T
    return {"leaves": classes, "weight": weight.float(), "bias": -(weight * means).sum(1).float() / 2}
