"""From any DATA argument to a tree, and the readable images of each leaf for training and held out."""

import hashlib
import logging
import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from torch.utils.data import Dataset

from hitfast.data.checking import ImageFile, check_files
from hitfast.data.datasets import DatasetItem, list_dataset
from hitfast.data.files import Findings
from hitfast.data.images import ImageLike
from hitfast.data.layouts import Entry, list_folder
from hitfast.data.manifests import list_manifest
from hitfast.data.tree import Category, CategoryTree, as_category, inner_nodes, loosely
from hitfast.errors import InputError, listed, printable

Location = str | os.PathLike[str]
Data = Location | Sequence[Location] | Dataset[Any] | Sequence[tuple[ImageLike, str | Sequence[str]]]
Source = ImageFile | DatasetItem
Groups = dict[Category, list[Source]]

HELD_OUT_SHARE = 0.1
FEW_IMAGES = 8
"""Holding out never leaves a leaf with fewer, and fewer beside subcategories are strays."""
_OTHER = "other"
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
        names = "\n".join(f"{leaf} {_name(source)}" for source, leaf in self.train)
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
    with _logged(found.problems if findings is None else []):
        parts = _read_parts(data, found, [as_category(leaf) for leaf in leaves], size)
        train, held_out = _on_leaves(_merged(part.train for part in parts), _merged(p.held_out for p in parts), found)
        held_out = _unseen(held_out, train, found)
        given = _sources(held_out)
        unsplit = _merged(part.train for part in parts if given.isdisjoint(_sources(part.held_out)))
        train, made = _hold_out(train, _sources(unsplit), held_out_share)
        train, held_out = _merged([train], depth), _merged([held_out, made], depth)
        tree = CategoryTree(train)
        _note_twins(tree, found)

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
        part = _Part(defaultdict(list), {})
        for item, category in list_dataset(data, size):
            part.train[category].append(item)
        return [part]
    listings = {origin: _list(origin, findings, leaves) for origin in origins}
    categories = {entry.category for entries in listings.values() for entry in entries if not entry.held_out}
    inner = inner_nodes(categories)
    CategoryTree({_leaf_for(category, inner) for category in categories} - inner)  # refuse before the slow part
    parts = [_checked(entries, origin, findings) for origin, entries in listings.items()]
    for category in sorted(categories.difference(*(part.train for part in parts)) - inner):
        findings.problems.append(f"Not a category: no image of {_spelled(category)} can be read")
    return parts


def _list(origin: Path, findings: Findings, leaves: list[Category]) -> list[Entry]:
    if not origin.exists():
        raise InputError(f"{origin} does not exist; give a folder with one subfolder for each category, or a manifest")
    return list_folder(origin, findings, leaves) if origin.is_dir() else list_manifest(origin, findings)


def _checked(entries: list[Entry], origin: Path, findings: Findings) -> _Part:
    files = check_files(list(dict.fromkeys(entry.path for entry in entries)), origin, findings)
    part = _Part(defaultdict(list), defaultdict(list))
    for entry in entries:
        if entry.path in files:
            (part.held_out if entry.held_out else part.train)[entry.category].append(files[entry.path])
    return part


def _merged(several: Iterable[Groups], depth: int = 0) -> Groups:
    merged: Groups = defaultdict(list)
    for groups in several:
        for category in sorted(groups):
            merged[category[: depth or None]] += groups[category]
    return {category: list(dict.fromkeys(sources)) for category, sources in merged.items()}


def _sources(groups: Groups) -> set[Source]:
    return set().union(*groups.values())


def _on_leaves(train: Groups, held_out: Groups, findings: Findings) -> tuple[Groups, Groups]:
    """Images beside subcategories become a leaf of their own, and held-out ones need a leaf that is trained."""
    inner = inner_nodes(train)
    placed: Groups = {category: sources for category, sources in train.items() if category not in inner}
    for category in sorted(inner & train.keys()):
        sources, leaf = train[category], _leaf_for(category, inner)
        if category and len(sources) >= FEW_IMAGES:
            placed[leaf] = placed.get(leaf, []) + sources
            findings.problems.append(
                f"{len(sources):,} images of {_spelled(category)} are in none of its subcategories, and are trained "
                f"as {_spelled(leaf)}"
            )
        else:
            cause = f"are in no subcategory of {_spelled(category)}" if category else "have no category"
            findings.problems.append(f"Not used, because they {cause}: {listed(sources, FEW_IMAGES)}")
    kept: Groups = defaultdict(list)
    for category, sources in sorted(held_out.items()):
        if (leaf := _leaf_for(category, inner)) in placed:
            kept[leaf] += sources
        else:
            cause = f"{_spelled(category)} is not a leaf in training" if category else "they have no category"
            findings.problems.append(f"Held-out images not used, because {cause}: {listed(sources, 3)}")
    return placed, kept


def _leaf_for(category: Category, inner: set[Category]) -> Category:
    while category and category in inner:
        category = (*category, _OTHER)
    return category


def _note_twins(tree: CategoryTree, findings: Findings) -> None:
    for children in tree.children:
        alike = defaultdict(list)
        for child in children:
            alike[loosely(tree.nodes[child])].append(repr(tree.path(child)))
        for paths in alike.values():
            if len(paths) > 1:
                findings.problems.append(f"{listed(paths)} differ only in spelling, and are separate categories")


def _unseen(held_out: Groups, train: Groups, findings: Findings) -> Groups:
    trained = _sources(train) if held_out else set()
    if both := sorted({str(source) for sources in held_out.values() for source in sources if source in trained}):
        findings.problems.append(f"Not held out, because they are also listed for training: {listed(both, 10)}")
    return {leaf: [source for source in sources if source not in trained] for leaf, sources in held_out.items()}


def _hold_out(groups: Groups, candidates: set[Source], share: float) -> tuple[Groups, Groups]:
    """An image's name decides its side, so that adding, removing or refiling images moves no other one."""
    chosen: set[Source] = set()
    for sources in groups.values():
        names = {source: _name(source) for source in sources if source in candidates}
        namesakes = Counter(names.values())
        for source, name in names.items():
            key = name if namesakes[name] == 1 else unicodedata.normalize("NFC", "/".join(Path(str(source)).parts[-2:]))
            if int.from_bytes(hashlib.sha256(os.fsencode(key)).digest()[:4]) < share * 2**32:
                chosen.add(source)
    small = [sources for sources in groups.values() if sum(source not in chosen for source in sources) < FEW_IMAGES]
    chosen.difference_update(*small)
    return (
        {leaf: [source for source in sources if source not in chosen] for leaf, sources in groups.items()},
        {leaf: [source for source in sources if source in chosen] for leaf, sources in groups.items()},
    )


def _name(source: Source) -> str:
    return unicodedata.normalize("NFC", str(source).rpartition(os.sep)[2])


def _spelled(category: Category) -> str:
    return repr("/".join(category))


@contextmanager
def _logged(problems: list[str]) -> Iterator[None]:
    """On leaving, also by an error, which they may explain."""
    try:
        yield
    finally:
        for problem in problems[:_MOST_LOGGED]:
            _log.warning("%s", printable(problem))
        if len(problems) > _MOST_LOGGED:
            _log.warning("There are %d more problems; `hitfast inspect` lists them all.", len(problems) - _MOST_LOGGED)
