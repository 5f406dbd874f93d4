"""Scoring an object model. docs/objects.md defines the scores."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from PIL import ImageChops
from torch import Tensor

from hitfast.console import tracked
from hitfast.data.catalog import Location, logged_problems
from hitfast.data.datasets import spread
from hitfast.data.files import Findings
from hitfast.data.instances import Instance, union
from hitfast.data.masked import Photo, find_class, map_scenes, read_masked
from hitfast.data.masks import parse_values
from hitfast.data.scenes import Scene, read_scene
from hitfast.errors import InputError, printable
from hitfast.metrics import scores
from hitfast.metrics.cache import FeatureCache
from hitfast.metrics.detector import DETECTOR, Detector, match
from hitfast.metrics.judge import share
from hitfast.metrics.networks import DINO, Dino
from hitfast.metrics.report import figure
from hitfast.objects.compositing import Translation
from hitfast.objects.config import FILL
from hitfast.objects.model import ObjectModel
from hitfast.objects.windows import cut
from hitfast.training.devices import placed

SAMPLES = 400
_GREY = 128
_BATCH = 16


@dataclass(frozen=True)
class ObjectReport:
    """`report["cat to dog"]["recognised"]` is one score, and `print(report)` shows them all."""

    scores: dict[str, dict[str, float]]
    """By direction. Under `real CLASS`, what untranslated objects score in their place."""
    networks: dict[str, str]
    notes: list[str]

    def __getitem__(self, direction: str) -> dict[str, float]:
        return self.scores[direction]

    def __str__(self) -> str:
        columns = {printable(name): own for name, own in self.scores.items()}
        lines = [" " * 20 + "".join(f"  {name:>9}" for name in columns)]
        for row in dict.fromkeys(row for own in columns.values() for row in own):
            spell = str if row == "objects" else partial(figure, row)
            cells = [(spell(own[row]) if row in own else "").rjust(max(len(name), 9)) for name, own in columns.items()]
            lines.append("  ".join([f"{row:20}", *cells]).rstrip())
        networks = ", ".join(f"{role} {source}" for role, source in self.networks.items())
        return "\n".join([*lines, "", *map(printable, [f"Networks: {networks}", *self.notes])])


class ObjectEvaluator:
    """Reads the real objects and fits the probe once, and then scores any model of the same classes and size.

    Args:
        model: gives the classes, the size, the held-out share and the device.
        data: as for training. Its held-out part is translated.
        samples: the most images of each class to translate, and to compare with.
        skip: may hold "detector".
        dino, detector: names on Hugging Face, or folders.
        mask_values: by default the model's.
    """

    def __init__(
        self,
        model: ObjectModel,
        data: Location,
        *,
        samples: int = SAMPLES,
        skip: Collection[str] = (),
        dino: str = DINO,
        detector: str = DETECTOR,
        mask_values: str | Sequence[int] | None = None,
    ) -> None:
        if unknown := set(skip) - {"detector"}:
            raise InputError(f"cannot skip {min(unknown)!r}; an object model's only optional score is detector")
        if samples < 2:
            raise InputError(f"samples must be at least 2, not {samples}")
        self._size, self._device, self._notes = model.config.size, model.device, list[str]()
        self._values = parse_values(model.config.mask_values if mask_values is None else mask_values)
        findings, self._cache = Findings(), FeatureCache()
        with logged_problems(findings.problems):
            listing = read_masked(data, model.classes, findings, model.config.held_out)
            self._dino = placed(Dino(dino), model.device)
            self._detector = None if "detector" in skip else Detector(detector, model.device)
            self._known, self._unseen = [], []
            for name in listing.classes:
                training, held_out = ([p for p in listing.side(side) if p.category == name] for side in (False, True))
                if min(len(training), len(held_out)) < 2:
                    self._notes.append(f"The data holds out no part of {name!r}: one set is both source and reference.")
                    training = held_out = training + held_out
                self._known.append(self._real(training, samples, findings)[1]["dino"])
                self._unseen.append(self._real(held_out, samples, findings))
        labels = torch.arange(len(self._known)).repeat_interleave(torch.tensor(list(map(len, self._known))))
        self._probe = scores.LinearProbe(torch.cat(self._known), labels)

    def __call__(self, model: ObjectModel) -> ObjectReport:
        names, found, notes = model.classes, {}, list(self._notes)
        labels = [find_class(name, list(self._detector.labels)) if self._detector else None for name in names]
        for source, target in itertools.permutations(range(len(names)), 2):
            found[f"{names[source]} to {names[target]}"] = self._translated(model, source, target, labels[target])
        for target, (photos, features) in enumerate(self._unseen):
            real = found[f"real {names[target]}"] = self._quality(features["dino"], target)
            if label := labels[target]:
                scenes = self._scenes(photos, f"Detecting {names[target]}")
                real |= _detection([self._detect(scene, scene.instances, label) for scene in scenes])
            elif self._detector:
                notes.append(f"The detector has no class {names[target]!r}, so those objects were not detected.")
        networks = {"dino": self._dino.source}
        if self._detector and any(labels):
            networks["detector"] = self._detector.source
        return ObjectReport(found, networks, notes)

    def _translated(self, model: ObjectModel, source: int, target: int, label: str | None) -> dict[str, float]:
        (photos, before), views, drawn, detections, changes = self._unseen[source], [], [], [], []
        of_method: list[dict[str, float]] = []
        for scene in self._scenes(photos, f"Translating {model.classes[source]}"):
            result = model.render(scene, source, target)
            after = Scene(result.picture, [], [])
            views += [self._view(after, one) for one in result.instances]
            drawn += [one is not None for one in result.instances]
            of_method += model.own_scores(scene, source, target)
            changes.append(background_change(result))
            detections += [self._detect(after, result.instances, label)] if label else []
        features = self._describe(torch.from_numpy(np.stack(views)))
        found = self._quality(features["dino"], target, torch.tensor(drawn))
        old, new = (scores.correlated_rows(own["layout"] - own["layout"].mean(0)) for own in (before, features))
        found["source_match"] = share((new @ old.T).argmax(1) == torch.arange(len(new)))
        found["background/change"], found["background/covered"] = np.mean(changes, 0).tolist()
        found |= {name: float(np.mean([one[name] for one in of_method])) for name in next(iter(of_method), {})}
        return found | (_detection(detections) if label else {})

    def _quality(self, features: Tensor, target: int, drawn: Tensor | bool = True) -> dict[str, float]:
        return {
            "objects": len(features),
            "recognised": share((self._probe(features) == target) & drawn),
            "fd_dinov2": scores.frechet_distance(features, self._known[target]),
        }

    def _real(self, photos: list[Photo], most: int, findings: Findings) -> tuple[list[Photo], dict[str, Tensor]]:
        """Up to `most` that can be read, and the features of their objects."""

        def views(photo: Photo, scene: Scene) -> tuple[Photo, list[np.ndarray]]:
            return photo, [self._view(scene, one) for one in scene.instances]

        chosen = [photos[i] for i in spread(len(photos), most)]
        read = list(map_scenes(views, chosen, self._values, findings, sampled=len(chosen) < len(photos)))
        pixels = torch.from_numpy(np.stack([view for _, own in read for view in own]))
        if len(pixels) < 2:
            raise InputError(f"scoring needs at least two objects of {photos[0].category!r}")
        key = f"{self._dino.digest}/{self._device.type}"
        return [photo for photo, _ in read], self._cache.features(key, list(Dino.kinds), pixels, self._describe)

    def _scenes(self, photos: list[Photo], task: str) -> Iterator[Scene]:
        for photo in tracked(photos, len(photos), printable(task)):
            yield read_scene(photo.path, photo.masks, self._values, in_a_set=True)

    def _view(self, scene: Scene, instance: Instance | None) -> np.ndarray:
        """The object alone on grey, so that neither its background nor its size gives its class away."""
        if instance is None:
            return np.full((self._size, self._size, 3), _GREY, np.uint8)
        crop = cut(scene, instance, FILL, self._size)[1].astype(np.float32)
        return (_GREY + (crop[..., :3] - _GREY) * crop[..., 3:4] / 255).round().astype(np.uint8)

    @torch.no_grad()
    def _describe(self, pixels: Tensor) -> dict[str, Tensor]:
        parts = tracked(pixels.split(_BATCH), -(-len(pixels) // _BATCH), "Describing objects")
        rows = [{kind: own.cpu() for kind, own in self._dino(part.to(self._device)).items()} for part in parts]
        return {kind: torch.cat([row[kind] for row in rows]) for kind in Dino.kinds}

    def _detect(self, scene: Scene, instances: Sequence[Instance | None], label: str) -> np.ndarray:
        assert self._detector
        boxes = [one.box for one in instances if one]
        return np.pad(match(boxes, *self._detector(scene.picture, label)), ((0, len(instances) - len(boxes)), (0, 0)))


def background_change(result: Translation) -> tuple[float, float]:
    """The mean change in grey levels outside the old and new masks, and how much background the new ones cover."""
    outside, background = ~result.changed(), ~union(result.source.instances, result.source.frame)
    change = np.asarray(ImageChops.difference(result.picture, result.source.picture))[outside]
    return float(change.mean()) if change.size else 0.0, (background & ~outside).sum() / max(background.sum(), 1)


def _detection(matches: list[np.ndarray]) -> dict[str, float]:
    confidences, overlaps = np.concatenate(matches).T
    return {
        "detector/rate": float((overlaps > 0).mean()),
        "detector/confidence": float(confidences.mean()),
        "detector/miou": float(overlaps.sum() / max((overlaps > 0).sum(), 1)),
    }
