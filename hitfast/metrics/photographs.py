"""Choosing the real photographs that a model is scored against."""

import logging
from collections import defaultdict
from collections.abc import Sequence

from hitfast.data.catalog import Catalog, Data, Example, read_catalog
from hitfast.data.datasets import spread
from hitfast.data.tree import CategoryTree
from hitfast.errors import InputError, listed

_FEW = 40
_log = logging.getLogger(__name__)


def split(
    data: Data | Catalog, tree: CategoryTree, held_out_share: float, size: int
) -> tuple[list[Example], list[Example]]:
    """The training and the held-out photographs, each under the leaf of `tree` that holds its category."""
    catalog = (
        data if isinstance(data, Catalog) else read_catalog(data, held_out_share, leaves=tree.leaf_paths, size=size)
    )
    theirs, ours = catalog.tree, {tree.nodes[leaf]: leaf for leaf in tree.leaves}
    homes = {
        leaf: ours[theirs.nodes[node]]
        for leaf in theirs.leaves
        for node in (*theirs.ancestors(leaf), leaf)
        if theirs.nodes[node] in ours
    }
    known = set(homes.values())
    if len(known) < 2:
        raise InputError(
            f"scoring needs photographs of at least two of the model's categories ({listed(tree.leaf_paths, 5)}), "
            f"and the data has {listed(theirs.leaf_paths, 5)}"
        )
    if strangers := [theirs.path(leaf) for leaf in theirs.leaves if leaf not in homes]:
        _log.warning("Not scored, because the model lacks them: %s", listed(strangers, 10))
    if absent := [tree.path(leaf) for leaf in tree.leaves if leaf not in known]:
        _log.warning("Not scored, because the data lacks them: %s", listed(absent, 10))

    def placed(examples: Sequence[Example]) -> list[Example]:
        return [Example(source, homes[leaf]) for source, leaf in examples if leaf in homes]

    return placed(catalog.train), placed(catalog.held_out)


def of_each_leaf(photos: Sequence[Example], count: int) -> list[Example]:
    """The first few. Many are spread out, since the files of a large leaf tend to be sorted by what they show."""
    by_leaf: dict[int, list[Example]] = defaultdict(list)
    for photo in photos:
        by_leaf[photo.leaf].append(photo)
    if count <= _FEW:
        return [photo for own in by_leaf.values() for photo in own[:count]]
    return [own[i] for own in by_leaf.values() for i in spread(len(own), count)]
