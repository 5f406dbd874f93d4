"""Choosing the real photographs that a model is scored against."""

import logging
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from hitfast.data.catalog import Catalog, Data, Example, data_paths, read_catalog
from hitfast.data.datasets import spread
from hitfast.data.files import Findings
from hitfast.data.tree import CategoryTree
from hitfast.errors import InputError, listed
from hitfast.training import storage
from hitfast.training.records import data_of_run, run_around

_FEW = 40
_log = logging.getLogger(__name__)


class Photographs(NamedTuple):
    training: list[Example]
    held_out: list[Example]
    trained_on: bool = True
    """False if the model is known to have learned from other images than `training`."""


def choose(data: Data | Catalog, tree: CategoryTree, held_out_share: float, size: int, run: Path | None) -> Photographs:
    """`run`: where the model came from, if that is known. Data other than its own supplies only the held-out side."""

    def read(some: Data, findings: Findings | None = None) -> Catalog:
        return read_catalog(some, held_out_share, findings=findings, leaves=tree.leaf_paths, size=size)

    if isinstance(data, Catalog):
        return _on_tree(data, tree)
    catalog, given, records = read(data), data_paths(data), run_around(run) if run else None
    if records is None or not given:
        return _on_tree(catalog, tree)
    own = data_of_run(records.path)
    if {path.resolve() for path in own} == {path.resolve() for path in given}:
        return _on_tree(catalog, tree)
    if own and all(path.exists() for path in own):
        training, others = _on_tree(read(own, Findings()), tree).training, _on_tree(catalog, tree, whole=False)
        trained = set(map(_identity, training))
        return Photographs(training, [x for x in others.held_out + others.training if _identity(x) not in trained])
    stored = storage.read_json(records.config, "run").get("images_digest")
    return _on_tree(catalog, tree)._replace(trained_on=stored in (None, catalog.digest()))


def _identity(photo: Example) -> tuple[str, int]:
    """The same for a copy of the file."""
    file = Path(str(photo.source))
    return file.name, file.stat().st_size


def _on_tree(catalog: Catalog, tree: CategoryTree, whole: bool = True) -> Photographs:
    """Each photograph under the leaf of `tree` that holds its category. `whole`: warn of leaves that have none."""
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
    if absent := [tree.path(leaf) for leaf in tree.leaves if whole and leaf not in known]:
        _log.warning("Not scored, because the data lacks them: %s", listed(absent, 10))

    def placed(examples: Sequence[Example]) -> list[Example]:
        return [Example(source, homes[leaf]) for source, leaf in examples if leaf in homes]

    return Photographs(placed(catalog.train), placed(catalog.held_out))


def each_once(photos: Sequence[Example]) -> list[Example]:
    """An image of several categories stands only for the first."""
    return list({photo.source: photo for photo in reversed(photos)}.values())[::-1]


def companions(photos: Sequence[Example], leaves: Sequence[int]) -> Tensor:
    """[leaves, leaves], true where two different ones share an image, as a hair colour and an age do."""
    places, by_image = {leaf: i for i, leaf in enumerate(leaves)}, defaultdict(list)
    for source, leaf in photos:
        if leaf in places:
            by_image[source].append(places[leaf])
    together = torch.zeros(len(leaves), len(leaves), dtype=torch.bool)
    for group in {tuple(group) for group in by_image.values() if len(group) > 1}:
        together[torch.tensor(group)[:, None], torch.tensor(group)] = True
    return together.fill_diagonal_(False)


def of_each_leaf(photos: Sequence[Example], count: int) -> list[Example]:
    """The first few of a small folder. Otherwise they are spread out, since files tend to be sorted by subject."""
    by_leaf: dict[int, list[Example]] = defaultdict(list)
    for photo in photos:
        by_leaf[photo.leaf].append(photo)
    chosen = []
    for own in by_leaf.values():
        one_folder = len({str(source).rpartition(os.sep)[0] for source, _ in own}) == 1
        small = one_folder and count <= _FEW and len(own) <= 5 * count
        chosen += own[:count] if small else [own[i] for i in spread(len(own), count)]
    return chosen
