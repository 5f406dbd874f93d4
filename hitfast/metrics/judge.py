"""Scoring images against the real photographs of a category tree."""

import logging
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from hitfast.console import tracked
from hitfast.data.catalog import Example
from hitfast.data.datasets import spread
from hitfast.data.decoder import square_batches
from hitfast.data.tree import CategoryTree
from hitfast.errors import InputError
from hitfast.metrics import scores
from hitfast.metrics.cache import FeatureCache
from hitfast.metrics.networks import Dino, FeatureNetwork, Inception
from hitfast.metrics.photographs import Photographs, companions, each_once, of_each_leaf
from hitfast.training.devices import placed

Features = dict[str, Tensor]
"""By kind, a row for each image."""

SAMPLES = 1776
_FEWEST_A_LEAF = 4
_FEWEST_SOURCES = 8
_CLOSE_SHARE = 0.05
_log = logging.getLogger(__name__)


class Judge:
    """Reads the photographs and fits the probe once, and then scores any number of sets of translations.

    Attributes:
        leaves: those that the data has photographs of, and so the targets to translate to.
        per_leaf: how many translations each of them should get.
        sources: the pixels to translate: held-out photographs, if the data has any.
        examples, example_leaves: a few photographs of each leaf, from the same side of the split as the sources.
        held_out: the scores of the examples, if they are held out.
    """

    def __init__(
        self,
        photographs: Photographs,
        tree: CategoryTree,
        size: int,
        device: torch.device,
        *,
        samples: int,
        dino: str,
        inception: str | None,
        memorisation: bool,
    ) -> None:
        training, held_out, trained_on = photographs
        if memorisation and not trained_on:
            _log.warning("Memorisation is not scored: the model was trained on other images, which are not at hand.")
            memorisation = False
        known = {photo.leaf for photo in training}
        held_out = [photo for photo in held_out if photo.leaf in known]
        self.tree, self.device = tree, device
        self.batch_size = max(1, min(128 if device.type == "cuda" else 8, 2**21 // size**2))
        self.networks: dict[str, FeatureNetwork] = {"dino": placed(Dino(dino), device)}
        if inception:
            self.networks["inception"] = placed(Inception(inception), device)
        self._size, self._cache = size, FeatureCache()

        # 1,776 translations to 37 leaves are compared with 40 training and 10 held-out photographs of each.
        self.per_leaf = max(math.ceil(samples / len(known)), _FEWEST_A_LEAF)
        reference = of_each_leaf(training, math.ceil(self.per_leaf * 40 / 48))
        self._reference = self._real(reference, self.networks, "reference images")
        leaves = self._reference["leaves"]
        self.leaves = leaves.unique()
        if not 2 <= len(self.leaves) < len(leaves):
            raise InputError("scoring needs two categories, and more than one image in one of them")
        self._probe = scores.LinearProbe(self._reference["dino"], leaves)
        self._companions = companions(training, self.leaves.tolist())

        unseen = held_out if len(each_once(held_out)) > 1 else training
        distinct = each_once(unseen)
        chosen = [distinct[i] for i in spread(len(distinct), max(samples // 4, _FEWEST_SOURCES))]
        sources = self._real(chosen, ["pixels", "layout", "dino"], "sources")
        self.sources, layouts = sources["pixels"], sources["layout"].to(device)
        self._usual_layout = layouts.mean(0)
        self._source_layouts = scores.correlated_rows(layouts - self._usual_layout)

        chosen = of_each_leaf(unseen, max(math.ceil(self.per_leaf * 10 / 48), 2))
        examples = self._real(chosen, ["pixels", *self.networks], "examples")
        self.examples, self.example_leaves = examples["pixels"], examples["leaves"]
        self._training = None
        if memorisation:
            self._training = self._real(each_once(training), ["dino"], "training images")["dino"]
            rank = 1 if unseen is held_out else 2  # a training image is nearest to itself
            self._close = scores.nearest_distances(examples["dino"], self._training, rank).quantile(_CLOSE_SHARE)
        self.held_out = self.score(examples, self.example_leaves) if unseen is held_out else {}
        self.counts = {
            "held_out_sources" if unseen is held_out else "training_sources": len(self.sources),
            "reference_images": len(leaves),
            **({"held_out_images": len(self.examples)} if unseen is held_out else {}),
            **({"training_images": len(self._training)} if self._training is not None else {}),
        }

    @torch.no_grad()
    def describe(self, batches: Iterable[Tensor], dino_only: bool = False) -> Features:
        """The features of batches of pixels, and under `source` the source that each image's layout is most like."""
        rows = []
        for pixels in batches:
            features: Features = {}
            for name, network in self.networks.items():
                features |= self._run(network, pixels) if name == "dino" or not dino_only else {}
            layouts = scores.correlated_rows(features.pop("layout") - self._usual_layout)
            rows.append(features | {"source": (layouts @ self._source_layouts.T).argmax(1)})
        return _joined(rows)

    def score(self, features: Features, targets: Tensor, sources: Tensor | None = None) -> dict[str, float]:
        """Of images that should show the leaves `targets`, and were made from these rows of `self.sources`."""
        dino, real = features["dino"], self._reference
        found = {"fd_dinov2": scores.frechet_distance(dino, real["dino"])}
        if "inception" in features:
            found["fid"] = scores.frechet_distance(features["inception"], real["inception"])
            found["kid"] = scores.kernel_distance(features["inception"], real["inception"])
        named = self._named(dino, targets)
        for depth, name in enumerate(level_names(self.tree), 1):
            above = torch.tensor([self.tree.index[category[:depth]] for category in self.tree.nodes])
            found[f"accuracy/{name}"] = share(above[named] == above[targets])
        if sources is not None:
            found["source_match"] = share(features["source"] == sources)
        if len(targets) > len(targets.unique()):
            usual = scores.variance_within_classes(real["dino"], real["leaves"])
            found["variety"] = scores.variance_within_classes(dino, targets) / max(usual, 1e-12)
        if self._training is not None:
            distances = scores.nearest_distances(dino, self._training)
            found["memorisation/distance"] = float(distances.median())
            found["memorisation/close"] = share(distances <= self._close)
        return found

    def is_named(self, features: Features, targets: Tensor) -> Tensor:
        """For each image, whether the probe names its target."""
        return self._named(features["dino"], targets) == targets

    def _named(self, dino: Tensor, targets: Tensor) -> Tensor:
        """A leaf that an image can have together with its target is no rival of it."""
        return self._probe(dino, self._companions[torch.searchsorted(self.leaves, targets)])

    def warnings(self, found: Mapping[str, float]) -> dict[str, str]:
        """The ways in which translators fail while a single score still looks good."""
        match, accuracy, variety = found["source_match"], found["accuracy/leaves"], found["variety"]
        close = found.get("memorisation/close", 0)
        faults = {
            "ignores_source": (
                _near_chance(match, 1 / len(self.sources)),
                f"the model ignores its input: {match:.0%} of translations match their source",
            ),
            "ignores_target": (
                _near_chance(accuracy, float((1 / (~self._companions).sum(1)).mean())),
                f"the model ignores its target: {accuracy:.0%} of translations show it",
            ),
            "collapse": (
                variety < 0.25,
                f"the model has collapsed: translations to one leaf vary {variety:.0%} as much as its photographs",
            ),
            "memorisation": (
                close > 5 * _CLOSE_SHARE,
                f"the model may copy: {close:.0%} of translations are as close to a training image as the closest "
                f"{_CLOSE_SHARE:.0%} of real photographs",
            ),
        }
        return {kind: message for kind, (present, message) in faults.items() if present}

    def _real(self, photos: Sequence[Example], kinds: Collection[str], role: str) -> Features:
        """The `leaves` of these photographs, and these kinds of their features. `pixels` is a kind too."""
        rows = []
        for pixels, read in tracked(square_batches(photos, self._size), math.ceil(len(photos) / 64), f"Reading {role}"):
            row = {"leaves": torch.tensor([leaf for _, leaf in read])}
            for network in self.networks.values():
                if wanted := [kind for kind in network.kinds if kind in kinds]:
                    key = f"{network.digest}/{self.device.type}"
                    row |= self._cache.features(key, wanted, pixels, partial(self._run, network))
            rows.append(row | {"pixels": pixels} if "pixels" in kinds else row)
        if sum(len(row["leaves"]) for row in rows) < 2:
            raise InputError(f"fewer than two of the {role} for scoring can be read")
        return _joined(rows)

    @torch.no_grad()
    def _run(self, network: FeatureNetwork, pixels: Tensor) -> Features:
        parts = [network(part.to(self.device)) for part in pixels.split(self.batch_size)]
        return {kind: torch.cat([part[kind] for part in parts]) for kind in network.kinds}


def level_names(tree: CategoryTree) -> list[str]:
    """Of the levels under the root."""
    return [*(f"level_{depth}" for depth in range(1, len(tree.levels))), "leaves"]


def share(truths: Tensor) -> float:
    return float(truths.double().mean())


def _near_chance(score: float, chance: float) -> bool:
    """Less than a tenth of the way from guessing to being always right."""
    return score < chance + 0.1 * (1 - chance)


def _joined(rows: Sequence[Features]) -> Features:
    return {kind: torch.cat([row[kind] for row in rows]).cpu() for kind in rows[0]}
