"""Choosing the real photographs that a model is scored against."""

import logging
from collections import Counter
from collections.abc import Sequence

from hitfast.data.catalog import Data, Example, read_catalog
from hitfast.data.tree import CategoryTree
from hitfast.errors import InputError, listed

_log = logging.getLogger(__name__)


def split(data: Data, tree: CategoryTree, held_out_share: float, size: int) -> tuple[list[Example], list[Example]]:
    """The training and the held-out photographs, each under the leaf of `tree` that holds its category."""
    catalog = read_catalog(data, held_out_share, leaves=tree.leaf_paths, size=size)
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


def first_of_each_leaf(photos: Sequence[Example], count: int) -> list[Example]:
    seen: Counter[int] = Counter()
    chosen = []
    for photo in photos:
        seen[photo.leaf] += 1
        if seen[photo.leaf] <= count:
            chosen.append(photo)
    return chosen
