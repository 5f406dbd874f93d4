"""From any DATA argument to a tree, and the readable images of each leaf for training and held out."""

import hashlib
import logging
import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Union

from hitfast.data.checking import check_files
from hitfast.data.files import Findings
from hitfast.data.groups import (
    Groups,
    Source,
    file_name,
    hold_out,
    leaf_for,
    merged,
    note_twins,
    on_leaves,
    sources_of,
    spelled,
    unseen,
)
from hitfast.data.images import ImageLike
from hitfast.data.layouts import Listed, list_folder
from hitfast.data.manifests import list_manifest
from hitfast.data.tree import Category, CategoryTree, as_category, inner_nodes
from hitfast.errors import InputError, printable

if TYPE_CHECKING:
    from torch.utils.data import Dataset

Location = str | os.PathLike[str]
Data = Union[Location, Sequence[Location], "Dataset[Any]", Sequence[tuple[ImageLike, str | Sequence[str]]]]

HELD_OUT_SHARE = 0.1
_MOST_LOGGED = 50
_log = logging.getLogger(__name__)


class Example(NamedTuple):
    source: Source
    leaf: int
    """A node of the catalog's tree."""


class _Part(NamedTuple):
    train: Groups
    held_out: Groups


@dataclass(frozen=True)
class Catalog:
    tree: CategoryTree
    train: list[Example]
    """Leaf by leaf. An image of several categories stands once for each."""
    held_out: list[Example]
    split_is_given: bool

    def digest(self) -> str:
        """Changes with the names and the categories of the training images, and not with where the set lies."""
        names = "\n".join(f"{leaf} {file_name(source)}" for source, leaf in self.train)
        return hashlib.sha256(os.fsencode(names)).hexdigest()


def read_catalog(
    data: Data,
    held_out_share: float = HELD_OUT_SHARE,
    *,
    depth: int = 0,
    findings: Findings | None = None,
    leaves: Collection[str] = (),
    size: int | None = None,
) -> Catalog:
    """List and check a folder, a manifest, several of those, or a dataset.

    Args:
        held_out_share: how much to hold out if the data has no split of its own.
        depth: how many levels of the tree to keep. 0 is all.
        findings: takes the problems, which are otherwise logged.
        leaves: a trained model's, so that folders that it knows as categories are not read as splits.
        size: of the squares that will be asked for, which saves reading a dataset twice.
    """
    found = findings or Findings()
    with logged_problems(found.problems if findings is None else []):
        parts = _read_parts(data, found, [as_category(leaf) for leaf in leaves], size)
        train, held_out = on_leaves(merged(part.train for part in parts), merged(p.held_out for p in parts), found)
        held_out = unseen(held_out, train, found)
        given = sources_of(held_out)
        unsplit = (part.train for part in parts if given.isdisjoint(sources_of(part.held_out)))
        already_split = sources_of(train) - sources_of(merged(unsplit)) if given else set()
        train, made = hold_out(train, held_out_share, kept=already_split)
        train, held_out = merged([train], depth), merged([held_out, made], depth)
        tree = CategoryTree(train)
        note_twins(tree, found)

    def examples(groups: Groups) -> list[Example]:
        return [Example(source, leaf) for leaf in tree.leaves for source in groups.get(tree.nodes[leaf], ())]

    return Catalog(tree, examples(train), examples(held_out), bool(given))


def data_paths(data: Data) -> list[Path]:
    """The folders and manifests that `data` names, in full. Empty for a dataset."""
    given = data if isinstance(data, list | tuple) else [data]
    if not all(isinstance(one, str | os.PathLike) for one in given):
        return []
    return [Path(one).expanduser().absolute() for one in given]  # type: ignore[arg-type]


def _read_parts(data: Data, findings: Findings, leaves: list[Category], size: int | None) -> list[_Part]:
    if not (origins := data_paths(data)):
        from hitfast.data.datasets import list_dataset  # files need no torch

        part = _Part(defaultdict(list), {})
        for item, category in list_dataset(data, size):
            part.train[category].append(item)
        return [part]
    listings = {origin: _list(origin, findings, leaves) for origin in origins}
    categories = {some.category for listing in listings.values() for some in listing if not some.held_out}
    inner = inner_nodes(categories)
    CategoryTree({leaf_for(category, inner) for category in categories} - inner)  # refuse before the slow part
    parts = [_checked(listing, origin, findings) for origin, listing in listings.items()]
    for category in sorted(categories.difference(*(part.train for part in parts)) - inner):
        findings.problems.append(f"Not a category: no image of {spelled(category)} can be read")
    return parts


def _list(origin: Path, findings: Findings, leaves: list[Category]) -> list[Listed]:
    if not origin.exists():
        raise InputError(f"{origin} does not exist; give a folder with one subfolder for each category, or a manifest")
    return (list_folder if origin.is_dir() else list_manifest)(origin, findings, leaves)


def _checked(listing: list[Listed], origin: Path, findings: Findings) -> _Part:
    files = check_files(dict.fromkeys(chain.from_iterable(some.paths for some in listing)), origin, findings)
    part = _Part(defaultdict(list), defaultdict(list))
    for category, held_out, paths in listing:
        if readable := list(filter(None, map(files.get, paths))):
            (part.held_out if held_out else part.train)[category] += readable
    return part


@contextmanager
def logged_problems(problems: list[str]) -> Iterator[None]:
    """On leaving, also by an error, which they may explain."""
    try:
        yield
    finally:
        for problem in problems[:_MOST_LOGGED]:
            _log.warning("%s", printable(problem))
        if len(problems) > _MOST_LOGGED:
            _log.warning("There are %d more problems; `hitfast inspect` lists them all.", len(problems) - _MOST_LOGGED)
