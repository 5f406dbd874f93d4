"""Checking a set of images with masks."""

import colorsys
from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from hitfast.data.datasets import spread
from hitfast.data.files import Findings
from hitfast.data.masked import MaskedSet, Photo, map_scenes
from hitfast.data.scenes import Scene
from hitfast.objects.batches import is_clean
from hitfast.training.sheets import contact_sheet

_SIDE = 192
_ROWS, _MOST_COLUMNS = 6, 12
_GOLDEN = 0.618  # steps of hue that never come round again
_CROWD = 128, 128, 128


class Inspection(NamedTuple):
    counts: dict[str, Counter[str]]
    """By class: usable `train` and `held_out` images, their `instances`, and how many of those are `clean`."""
    overlays: dict[str, list[Image.Image]]

    def sheet(self) -> Image.Image:
        """Two columns for each class."""
        named = [(name, own[i::2]) for name, own in self.overlays.items() for i in (0, 1) if own[i::2]][:_MOST_COLUMNS]
        rows = zip_longest(*(column for _, column in named), fillvalue=Image.new("RGB", (_SIDE, _SIDE), "white"))
        return contact_sheet(list(rows), [name for name, _ in named])


def inspect(data: MaskedSet, values: Sequence[int], findings: Findings, *, overlays: bool) -> Inspection:
    """Read every image and mask. Raises if none can be used."""
    by_class = {name: [photo for photo in data.photos if photo.category == name] for name in data.classes}
    shown = {own[i] for own in by_class.values() for i in spread(len(own), 2 * _ROWS * overlays)}

    def look(photo: Photo, scene: Scene) -> tuple[str, dict[str, int], list[Image.Image]]:
        clean = sum(is_clean(instance, scene) for instance in scene.instances)
        counts = {"held_out" if photo.held_out else "train": 1, "instances": len(scene.instances), "clean": clean}
        return photo.category, counts, [overlay(scene.reduced(2 * _SIDE))] if photo in shown else []

    found = Inspection({name: Counter() for name in data.classes}, {name: [] for name in data.classes})
    for name, counts, pictures in map_scenes(look, data.photos, values, findings):
        found.counts[name].update(counts)
        found.overlays[name] += pictures
    return found


def overlay(scene: Scene) -> Image.Image:
    """A thumbnail with each instance tinted in a colour of its own, and crowds in grey."""
    pixels = np.array(scene.picture)
    tints = [np.multiply(colorsys.hsv_to_rgb(0.8 + i * _GOLDEN, 1, 1), 255) for i in range(len(scene.instances))]
    for (box, mask), tint in (*zip(scene.instances, tints, strict=True), *((one, _CROWD) for one in scene.crowds)):
        pixels[box.slices][mask] = (pixels[box.slices][mask] + np.array(tint, np.float32)) / 2
    return ImageOps.pad(Image.fromarray(pixels), (_SIDE, _SIDE), color="white")
