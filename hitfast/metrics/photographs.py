"""Choosing and reading the real photographs that a model is scored against."""

import logging
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from hitfast.data.files import Labelled, list_folder
from hitfast.data.images import square
from hitfast.data.tree import CategoryTree
from hitfast.errors import InputError, listed

_log = logging.getLogger(__name__)


class Photo(NamedTuple):
    file: Path
    leaf: int


def split(data: str | os.PathLike[str], tree: CategoryTree) -> tuple[list[Photo], list[Photo]]:
    """The training and the held-out photographs, each under the leaf of `tree` that holds its category."""
    listing = list_folder(Path(data).expanduser())
    leaves = {tree.nodes[leaf]: leaf for leaf in tree.leaves}
    strangers: set[str] = set()

    def placed(files: Labelled) -> Iterator[Photo]:
        for file, category in files:
            above = (category[:depth] for depth in range(1, len(category) + 1))
            if leaf := next((leaves[start] for start in above if start in leaves), None):
                yield Photo(file, leaf)
            else:
                strangers.add("/".join(category) or "/")

    training, held_out = list(placed(listing.train)), list(placed(listing.held_out))
    known = {photo.leaf for photo in training}
    if len(known) < 2:
        raise InputError(
            f"scoring needs photographs of at least two of the model's categories ({listed(tree.leaf_paths, 5)}), "
            f"and {data} has {listed([*sorted(strangers), *map(tree.path, known)], 5) or 'none'}"
        )
    if strangers:
        _log.warning("Not scored, because the model lacks them: %s", listed(sorted(strangers), 10))
    if absent := [tree.path(leaf) for leaf in tree.leaves if leaf not in known]:
        _log.warning("Not scored, because the data lacks them: %s", listed(absent, 10))
    return training, [photo for photo in held_out if photo.leaf in known]


def first_of_each_leaf(photos: Sequence[Photo], count: int) -> list[Photo]:
    seen: Counter[int] = Counter()
    chosen = []
    for photo in photos:
        seen[photo.leaf] += 1
        if seen[photo.leaf] <= count:
            chosen.append(photo)
    return chosen


class Reader:
    """Decodes as training does. A file that cannot be read is named once, and passed over."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._unreadable: set[Photo] = set()

    def __call__(self, photos: Sequence[Photo]) -> tuple[Tensor, Tensor]:
        """The pixels and the leaves."""
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            decoded = [pixels for pixels in pool.map(self._decode, photos) if pixels is not None]
        leaves = torch.tensor([photo.leaf for photo in photos if photo not in self._unreadable], dtype=torch.long)
        return torch.stack(decoded) if decoded else torch.empty(0, self._size, self._size, 3).byte(), leaves

    def _decode(self, photo: Photo) -> Tensor | None:
        if photo not in self._unreadable:
            try:
                return square(photo.file, self._size)
            except InputError as error:
                _log.warning("Skipped: %s", error)
                self._unreadable.add(photo)
        return None
