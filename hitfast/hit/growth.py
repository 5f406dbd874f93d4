"""Carrying a checkpoint's tensors over to a tree with more nodes."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from hitfast.data.tree import CategoryTree

Rows = list[int | None]
"""For each row in the new tree, its row in the old one, if it has any."""


def grown(tensors: Mapping[str, Tensor], old: CategoryTree, new: CategoryTree) -> dict[str, Tensor]:
    """Weights and their optimizers' moments follow their node or class. A new one starts as the mean of the old."""
    nodes: Rows = [old.index.get(category) for category in new.nodes]
    classes = _class_rows(old, new)
    after_realness: Rows = [0, *(None if row is None else row + 1 for row in classes)]
    tables = [
        (r"\bgaussians\b", 0, nodes),
        (r"\bembeddings?\b", -2, nodes),
        (r"\bpixels\Wclassifier\b", 0, classes),
        (r"\bpixels\Wheads\b", 0, after_realness),
    ]
    result = dict(tensors)
    for name, tensor in tensors.items():
        for pattern, axis, rows in tables:
            if tensor.ndim and re.search(pattern, name):
                with_mean = torch.cat([tensor, tensor.mean(axis, keepdim=True)], axis)
                chosen = [tensor.shape[axis] if row is None else row for row in rows]
                result[name] = with_mean.index_select(axis, torch.tensor(chosen))
    return result


def _class_rows(old: CategoryTree, new: CategoryTree) -> Rows:
    """A leaf that is now divided hands its class to its parts, and a new level starts as the deepest old one."""
    old_levels = old.levels
    classes = [(depth, old.nodes[node]) for depth, level in enumerate(old_levels, 1) for node in level]
    columns = {key: column for column, key in enumerate(classes)}

    def column(depth: int, category: tuple[str, ...]) -> int | None:
        keys = ((min(depth, len(old_levels)), category[:length]) for length in range(len(category), 0, -1))
        return next((columns[key] for key in keys if key in columns), None)

    return [column(depth, new.nodes[node]) for depth, level in enumerate(new.levels, 1) for node in level]
