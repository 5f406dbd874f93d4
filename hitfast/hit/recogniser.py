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
        self._networks: dict[torch.device, Any] = {}

    def __deepcopy__(self, _memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Recogniser, (self.facts, self.tensors)

    @classmethod
    def fit(cls, resnet: Any, examples: Sequence[Example], size: int, cpu_side: int, device: torch.device) -> Self:
        """`resnet`: a timm ResNet. A CPU looks at fewer examples, and at no more than `cpu_side` pixels."""
        config, on_gpu = resnet.pretrained_cfg, device.type == "cuda"
        facts = {key: config[key] for key in ("architecture", "mean", "std")}
        weights = {_RESNET + name: w.half() if w.ndim == 4 else w for name, w in resnet.state_dict().items()}
        self = cls(facts | {"side": _SIDE if on_gpu else min(_SIDE, cpu_side)}, weights)
        share = _EXAMPLES["cuda" if on_gpu else "other"] // len({leaf for _, leaf in examples})
        chosen = of_each_leaf(examples, min(max(share, _FEWEST_A_LEAF), _MOST_A_LEAF))
        rows, leaves = [], []
        for pixels, read in tracked(
            square_batches(chosen, size, device), math.ceil(len(chosen) / 64), "Reading leaves"
        ):
            rows.append(self._features(from_pixels(pixels)))
            leaves += [leaf for _, leaf in read]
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
        if images.device not in self._networks:
            self._networks[images.device] = placed(self._build(), images.device)
        x = F.interpolate(images.float() / 2 + 0.5, self.facts["side"], mode="bilinear", antialias=True)
        mean, std = x.new_tensor([self.facts["mean"], self.facts["std"]])[..., None, None]
        stages = self._networks[images.device].forward_intermediates((x - mean) / std, 2, intermediates_only=True)
        return torch.cat([stage.mean((2, 3)) for stage in stages], 1).cpu()

    def _build(self) -> Any:
        import timm  # takes seconds, and only reference images need it

        if (architecture := self.facts["architecture"]) not in timm.list_models():
            raise InputError(f"reading a reference image needs {architecture!r}, which this timm lacks; upgrade timm")
        with torch.random.fork_rng(devices=[]):
            resnet = timm.create_model(architecture, num_classes=0)
        resnet.load_state_dict({k.removeprefix(_RESNET): v for k, v in self.tensors.items() if k.startswith(_RESNET)})
        return resnet.eval()


def _discriminant(rows: Tensor, leaves: Tensor) -> dict[str, Tensor]:
    """The classes share one covariance, shrunk towards a sphere, and are equally likely."""
    rows, (classes, members) = rows.double(), leaves.unique(return_inverse=True)
    means = class_means(rows, members)
    covariance = (rows - means[members]).T.cov(correction=0)
    sphere = (covariance.diag().mean() + 1e-9) * torch.eye(len(covariance))
    weight = torch.linalg.solve(covariance.lerp(sphere.double(), _SHRINKAGE), means.T).T
    return {"leaves": classes, "weight": weight.float(), "bias": -(weight * means).sum(1).float() / 2}
