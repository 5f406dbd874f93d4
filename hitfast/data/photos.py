"""A labelled set of photographs, decoded once and kept on the training device."""

import logging
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from hitfast.console import tracked
from hitfast.data.files import list_folder
from hitfast.data.images import ImageLike, ValueRange, from_pixels, square
from hitfast.data.tree import Category, CategoryTree, as_category
from hitfast.errors import InputError, printable

Data = str | os.PathLike[str] | Dataset[Any] | Sequence[tuple[ImageLike, str | Sequence[str]]]
Example = tuple[Tensor, Category]

_PREVIEWS = 6
_RANGE_PROBES = 64
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Photos:
    tree: CategoryTree
    pixels: Tensor
    """[N, size, size, 3] uint8."""
    leaves: Tensor
    """[N], each image's node in the tree."""
    previews: Tensor
    """A few images for sample sheets, like `pixels`; held-out ones if the data has any."""


class Sampler:
    """Random, randomly mirrored batches, drawn on the device so that a CUDA graph can hold the draw."""

    def __init__(self, photos: Photos, balanced: bool, device: torch.device) -> None:
        self.pixels, self.leaves = photos.pixels.to(device), photos.leaves.to(device)
        counts = photos.leaves.bincount()[photos.leaves].double()
        bounds = (1 / counts if balanced else torch.ones_like(counts)).cumsum(0)
        # float32 draws are too coarse to tell the images of a large set apart evenly; integers work on every device.
        self.resolution = 2**48
        self.bounds = (bounds[:-1] / bounds[-1] * self.resolution).long().to(device)

    def draw(self, count: int, rng: torch.Generator) -> tuple[Tensor, Tensor]:
        """Images [count, 3, size, size] in [-1, 1], and their leaves."""
        device = self.pixels.device
        draws = torch.randint(self.resolution, (count,), generator=rng, device=device)
        chosen = torch.searchsorted(self.bounds, draws, right=True)
        mirror = torch.rand(count, 1, 1, 1, generator=rng, device=device) < 0.5
        pixels = self.pixels[chosen]
        return from_pixels(torch.where(mirror, pixels.flip(2), pixels)), self.leaves[chosen]


def load_photos(data: Data, size: int, device: torch.device) -> Photos:
    """Read a folder, or a dataset of (image, category path). Unreadable files are named and skipped."""
    held_out: list[Tensor] = []
    if isinstance(data, str | os.PathLike):
        listing = list_folder(Path(data).expanduser())
        CategoryTree(category for _, category in listing.train)  # a bad layout is reported before the slow part
        count, read = len(listing.train), lambda i: _read_file(*listing.train[i], size)
        previews = (_read_file(*listing.held_out[i], size) for i in spread(len(listing.held_out), _PREVIEWS))
        held_out = [preview[0] for preview in previews if preview]
    else:
        count, read = _dataset_reader(data, size)
    _check_memory(count, size, device)
    pixels = torch.empty(count, size, size, 3, dtype=torch.uint8)
    categories: list[Category] = []
    pool = ThreadPoolExecutor(torch.get_num_threads())
    try:
        # A user's dataset may not be safe to index from several threads.
        examples = (pool.map if isinstance(data, str | os.PathLike) else map)(read, range(count))
        for example in tracked(examples, count, "Reading images"):
            if example:
                pixels[len(categories)] = example[0]
                categories.append(example[1])
    finally:
        pool.shutdown(cancel_futures=True)
    tree = CategoryTree(categories)
    pixels = pixels[: len(categories)]
    leaves = torch.tensor([tree.index[category] for category in categories])
    return Photos(tree, pixels, leaves, torch.stack(held_out) if held_out else pixels[spread(len(pixels), _PREVIEWS)])


def spread(total: int, count: int) -> list[int]:
    """Up to `count` indices, evenly spaced below `total`."""
    count = min(total, count)
    return [(2 * i + 1) * total // (2 * count) for i in range(count)]


def _read_file(path: Path, category: Category, size: int) -> Example | None:
    try:
        return square(path, size), category
    except InputError as error:
        _log.warning("Skipped: %s", printable(error))
        return None


def _dataset_reader(data: Any, size: int) -> tuple[int, Callable[[int], Example | None]]:
    if isinstance(data, IterableDataset) and not hasattr(data, "__len__"):
        raise InputError("the dataset has no length; give one that can be indexed")
    if not hasattr(data, "__len__"):
        raise InputError(f"the data must be a folder or a dataset of (image, category path), not {type(data).__name__}")
    items = list(data) if isinstance(data, IterableDataset) else data

    def item(i: int) -> tuple[Any, Category]:
        match items[i]:
            case (image, str(path)):
                return image, as_category(path)
            case (image, [*names]) if all(isinstance(name, str) for name in names):
                return image, as_category("/".join(names))
        raise InputError(f"item {i} of the dataset must be (image, category path), with a path such as 'dog/samoyed'")

    # One range for the whole set: by itself, a bright image in [-1, 1] would pass for one in [0, 1].
    probes = (item(i)[0] for i in spread(len(items), _RANGE_PROBES))
    signed = any(hasattr(image, "min") and image.min() < -0.5 for image in probes)
    value_range: ValueRange | None = (-1, 1) if signed else None

    def read(i: int) -> Example:
        image, category = item(i)
        try:
            return square(image, size, value_range), category
        except InputError as error:
            raise InputError(f"item {i} of the dataset: {error}") from error

    return len(items), read


def _check_memory(count: int, size: int, device: torch.device) -> None:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if device.type == "cuda":
        memory = min(memory, torch.cuda.get_device_properties(device).total_memory)
    needed = count * size * size * 3
    if needed > memory / 2:
        raise InputError(
            f"{count:,} images at {size} px take {needed / 2**30:.1f} GiB, and the limit is half of memory "
            f"({memory / 2**31:.1f} GiB); use fewer images or a smaller size"
        )
