"""Images grouped by category: putting them on leaves, and holding some out."""

import hashlib
import math
import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Set
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from hitfast.data.files import Findings
from hitfast.data.tree import Category, CategoryTree, inner_nodes, loosely
from hitfast.errors import listed

if TYPE_CHECKING:
    from torch import Tensor


class Source(Protocol):
    """A file, or an item of a dataset. As text, it is its name."""

    def square(self, size: int) -> "Tensor": ...


Groups = dict[Category, list[Source]]

FEW_IMAGES = 8
"""Holding out never leaves a leaf with fewer, and fewer beside subcategories are strays."""
_OTHER = "other"


def merged(several: Iterable[Groups], depth: int = 0) -> Groups:
    """As one, with the categories cut to `depth` levels if that is not 0."""
    joined: Groups = defaultdict(list)
    for groups in several:
        for category in sorted(groups):
            joined[category[: depth or None]] += groups[category]
    return {category: list(dict.fromkeys(sources)) for category, sources in joined.items()}


def sources_of(groups: Groups) -> set[Source]:
    return set().union(*groups.values())


def on_leaves(train: Groups, held_out: Groups, findings: Findings) -> tuple[Groups, Groups]:
    """Images beside subcategories become a leaf of their own, and held-out ones need a leaf that is trained."""
    inner = inner_nodes(train)
    placed: Groups = {category: sources for category, sources in train.items() if category not in inner}
    for category in sorted(inner & train.keys()):
        sources, leaf = train[category], leaf_for(category, inner)
        if category and len(sources) >= FEW_IMAGES:
            placed[leaf] = placed.get(leaf, []) + sources
            findings.problems.append(
                f"{len(sources):,} images of {spelled(category)} are in none of its subcategories, and are trained "
                f"as {spelled(leaf)}"
            )
        else:
            cause = f"are in no subcategory of {spelled(category)}" if category else "have no category"
            findings.problems.append(f"Not used, because they {cause}: {listed(sources, FEW_IMAGES)}")
    kept: Groups = defaultdict(list)
    for category, sources in sorted(held_out.items()):
        if (leaf := leaf_for(category, inner)) in placed:
            kept[leaf] += sources
        else:
            cause = f"{spelled(category)} is not a leaf in training" if category else "they have no category"
            findings.problems.append(f"Held-out images not used, because {cause}: {listed(sources, 3)}")
    return placed, kept


def leaf_for(category: Category, inner: set[Category]) -> Category:
    while category and category in inner:
        category = (*category, _OTHER)
    return category


def note_twins(tree: CategoryTree, findings: Findings) -> None:
    for children in tree.children:
        alike = defaultdict(list)
        for child in children:
            alike[loosely(tree.nodes[child])].append(repr(tree.path(child)))
        for paths in alike.values():
            if len(paths) > 1:
                findings.problems.append(f"{listed(paths)} differ only in spelling, and are separate categories")


def unseen(held_out: Groups, train: Groups, findings: Findings) -> Groups:
    trained = sources_of(train) if held_out else set()
    if both := sorted({str(source) for sources in held_out.values() for source in sources if source in trained}):
        findings.problems.append(f"Not held out, because they are also listed for training: {listed(both, 10)}")
    return {leaf: [source for source in sources if source not in trained] for leaf, sources in held_out.items()}


def hold_out(groups: Groups, share: float, kept: Set[Source] = frozenset()) -> tuple[Groups, Groups]:
    """An image's name decides its side, so that adding, removing or refiling images moves no other one.

    None of `kept` is held out.
    """
    chosen: set[Source] = set()
    for sources in groups.values() if share else ():
        chosen.update(_drawn([source for source in sources if source not in kept] if kept else sources, share))
    small = (sources for sources in groups.values() if len(sources) - len(chosen.intersection(sources)) < FEW_IMAGES)
    chosen.difference_update(*small)
    return (
        {leaf: [source for source in sources if source not in chosen] for leaf, sources in groups.items()},
        {leaf: [source for source in sources if source in chosen] for leaf, sources in groups.items()},
    )


def _drawn(sources: list[Source], share: float) -> Iterator[Source]:
    names = list(map(file_name, sources))
    namesakes, limit = Counter(names), math.ceil(share * 2**32).to_bytes(4)
    for source, name in zip(sources, names, strict=True):
        key = name if namesakes[name] == 1 else unicodedata.normalize("NFC", "/".join(Path(str(source)).parts[-2:]))
        if hashlib.sha256(os.fsencode(key)).digest() < limit:
            yield source


def file_name(source: Source) -> str:
    return unicodedata.normalize("NFC", str(source).rpartition(os.sep)[2])


def spelled(category: Category) -> str:
    return repr("/".join(category))
