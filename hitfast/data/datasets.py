"""A torch Dataset, or a list, of (image, category path)."""

import threading
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from hitfast.console import tracked
from hitfast.data.images import ValueRange, square
from hitfast.data.tree import Category, as_category
from hitfast.data.workers import fits
from hitfast.errors import InputError

_RANGE_PROBES = 64


class _Items:
    def __init__(self, data: Any) -> None:
        if isinstance(data, DataLoader):
            raise InputError("give the DataLoader's dataset; the trainer makes its own batches")
        if not hasattr(data, "__len__"):
            if isinstance(data, IterableDataset):
                raise InputError("the dataset has no length; give one that can be indexed")
            raise InputError(f"the data must be a path or a dataset of (image, category), not {type(data).__name__}")
        self._items = list(data) if isinstance(data, IterableDataset) else data
        self._lock = threading.Lock()  # a user's dataset may not be safe to index from several threads
        self.count = len(self._items)
        # One range for the whole set: by itself, a bright image in [-1, 1] would pass for one in [0, 1].
        probes = (self[i][0] for i in spread(self.count, _RANGE_PROBES))
        signed = any(hasattr(image, "min") and image.min() < -0.5 for image in probes)
        self._value_range: ValueRange | None = (-1, 1) if signed else None

    def __getitem__(self, i: int) -> tuple[Any, Category]:
        with self._lock:
            item = self._items[i]
        match item:
            case (image, str(path)):
                return image, as_category(path)
            case (image, [*names]) if all(isinstance(name, str) for name in names):
                return image, as_category("/".join(names))
        raise InputError(f"item {i} of the dataset must be (image, category path), with a path such as 'dog/samoyed'")

    def square(self, i: int, size: int, image: Any = None) -> Tensor:
        try:
            with self._lock:
                if isinstance(image := self._items[i][0] if image is None else image, Image.Image):
                    image.load()  # Pillow reads lazily, and items may share an image
            return square(image, size, self._value_range)
        except (InputError, OSError) as error:
            raise InputError(f"item {i} of the dataset: {error}") from error


@dataclass(frozen=True, eq=False)
class DatasetItem:
    items: _Items
    index: int
    kept: Tensor | None

    def __str__(self) -> str:
        return f"item {self.index}"

    def square(self, size: int) -> Tensor:
        return self.kept if self.kept is not None and len(self.kept) == size else self.items.square(self.index, size)


def list_dataset(data: Any, size: int | None) -> list[tuple[DatasetItem, Category]]:
    """A label comes only with its image, so with `size`, the squares are kept from this pass if they fit."""
    items = _Items(data)
    keep = size if size and fits(items.count, size, torch.device("cpu")) else None
    labelled = []
    for i in tracked(range(items.count), items.count, "Reading the dataset"):
        image, category = items[i]
        labelled.append((DatasetItem(items, i, items.square(i, keep, image) if keep else None), category))
    return labelled


def spread(total: int, count: int) -> list[int]:
    """Up to `count` indices, evenly spaced below `total`."""
    count = min(total, count)
    return [(2 * i + 1) * total // (2 * count) for i in range(count)]
