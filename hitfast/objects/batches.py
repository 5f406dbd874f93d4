"""The training instances as crops, and batches of them."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from hitfast.data.files import Findings
from hitfast.data.instances import Instance
from hitfast.data.masked import MaskedSet, Photo, map_scenes
from hitfast.data.masks import parse_values
from hitfast.data.scenes import Scene
from hitfast.data.workers import fits
from hitfast.errors import InputError
from hitfast.objects.config import FILL, ObjectConfig
from hitfast.objects.windows import CHANNELS, Crops

T = TypeVar("T")

_SMALLEST, _LARGEST = 0.05, 0.95
_SPECK = 0.01
_LEAST_FILL = 0.25


def relative_size(instance: Instance, scene: Scene) -> float:
    return max(instance.box.size) / max(scene.picture.size)


def is_clean(instance: Instance, scene: Scene) -> bool:
    """The thesis's rule: in one piece, specks aside, and neither tiny nor all of the photograph."""
    if not _SMALLEST <= relative_size(instance, scene) <= _LARGEST:
        return False
    areas = np.bincount(ndimage.label(instance.mask, np.ones((3, 3)))[0].ravel())[1:]
    return bool(areas.max() >= (1 - _SPECK) * areas.sum())


def class_fills(data: MaskedSet, config: ObjectConfig) -> list[float]:
    """By class, how much of its square an instance takes. With `rescale`, in proportion to the median sizes."""
    if not config.rescale:
        return [FILL] * len(data.classes)

    def sizes(_: Photo, scene: Scene) -> list[float]:
        return [relative_size(one, scene) for one in scene.instances if not config.clean or is_clean(one, scene)]

    medians = [statistics.median(found) for found in _by_class(sizes, data, config, Findings())]
    return [max(FILL * median / max(medians), _LEAST_FILL) for median in medians]


class Example(NamedTuple):
    crop: np.ndarray
    extra: Any = None
    """Whatever else a method keeps of an instance."""


class Examples(NamedTuple):
    pixels: Tensor
    """[N, S, S, CHANNELS] uint8, class after class."""
    counts: list[int]
    extras: list[list[Any]]
    """By class."""


def read_examples(
    data: MaskedSet, config: ObjectConfig, crop: Callable[[Scene, Instance, int], Example], findings: Findings
) -> Examples:
    """`crop` cuts an instance of a class."""
    _check_memory(sum(len(photo.masks) for photo in data.side(held_out=False)), config.size)

    def crops(photo: Photo, scene: Scene) -> list[Example]:
        kept = [one for one in scene.instances if not config.clean or is_clean(one, scene)]
        unclean.append(len(scene.instances) - len(kept))
        return [crop(scene, one, data.classes.index(photo.category)) for one in kept]

    unclean: list[int] = []
    found = _by_class(crops, data, config, findings)
    if sum(unclean):
        findings.problems.append(
            f"Not trained on: {sum(unclean):,} instances that are in pieces, or under {_SMALLEST:.0%} or over "
            f"{_LARGEST:.0%} of their image's longer side; clean = false keeps them"
        )
    pixels = torch.from_numpy(np.stack([one.crop for own in found for one in own]))
    return Examples(pixels, list(map(len, found)), [[one.extra for one in own] for own in found])


def mean_mask_overlap(examples: Examples) -> float:
    """The soft IoU of the classes' mean masks, mirrored as in training: 1 if they have the same shapes."""
    means = np.stack([own.numpy().mean(0) for own in examples.pixels[..., 3].split(examples.counts)])
    means += means[..., ::-1]
    return float(means.min(0).sum() / means.max(0).sum())


def _by_class(
    function: Callable[[Photo, Scene], list[T]], data: MaskedSet, config: ObjectConfig, findings: Findings
) -> list[list[T]]:
    found = []
    for name in data.classes:
        photos, own = [photo for photo in data.side(held_out=False) if photo.category == name], []
        for items in map_scenes(function, photos, parse_values(config.mask_values), findings):
            own += items
        if not own:
            cause = "cleaning left none; set clean = false" if photos else "all its images are held out"
            raise InputError(f"there is no instance of {name!r} to train on: {cause}")
        found.append(own)
    return found


def _check_memory(count: int, size: int) -> None:
    if not _fit(count, size, torch.device("cpu")):
        raise InputError(f"{count:,} crops of {size} px would take over a quarter of the memory; use a smaller --size")


def _fit(count: int, size: int, device: torch.device) -> bool:
    return fits(count * CHANNELS // 3, size, device)


class CropBatches:
    """`batch_size` crops of each class in a fixed buffer. A batch depends only on `seed` and its place in the run."""

    lost = None

    def __init__(self, examples: Examples, config: ObjectConfig, device: torch.device, seed: Sequence[int]) -> None:
        self.examples, self._seed, self._batch_size = examples, seed, config.batch_size
        pixels = examples.pixels
        self._store = pixels.to(device) if _fit(len(pixels), config.size, device) else pixels
        self._pixels = pixels.new_empty(len(examples.counts) * config.batch_size, *pixels.shape[1:], device=device)

    def load(self, step: int, part: int = 0) -> None:
        counts = np.array(self.examples.counts)[:, None]
        draws = np.random.default_rng([*self._seed, step, part]).integers(counts, size=(len(counts), self._batch_size))
        rows = torch.from_numpy((draws + counts.cumsum(0) - counts).ravel())
        if self._store.device == self._pixels.device:
            torch.index_select(self._store, 0, self._upload(rows), out=self._pixels)
        else:
            self._pixels.copy_(self._upload(self._store[rows]))

    def current(self, rng: torch.Generator, dtype: torch.dtype) -> Crops:
        """The loaded batch. Each crop is mirrored at random, together with its masks."""
        mirror = torch.rand(len(self._pixels), 1, 1, 1, generator=rng, device=self._pixels.device) < 0.5
        return Crops.of(torch.where(mirror, self._pixels.flip(2), self._pixels), dtype)

    def seconds_waited(self) -> float:
        return 0.0

    def _upload(self, tensor: Tensor) -> Tensor:
        to_gpu = self._pixels.is_cuda  # from pinned memory, which spares a wait for the device
        return (tensor.pin_memory() if to_gpu else tensor).to(self._pixels.device, non_blocking=to_gpu)
