"""The category tree as tensors, for the losses and for drawing targets on the device."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hitfast.data.tree import CategoryTree


class Hierarchy(nn.Module):
    """With K nodes, and a classifier that has a column for each class of each level:

    Attributes:
        nested: [K, K], true where the second node is a proper ancestor of the first.
        paths: [K, K], one at each node's ancestors and at itself.
        classes_on_path: [K, columns], one at the classes that a node belongs to.
        classes_below: [K, columns], true at a node's proper descendants.
    """

    nested: Tensor
    paths: Tensor
    classes_on_path: Tensor
    classes_below: Tensor
    members: Tensor
    level_starts: Tensor
    level_counts: Tensor

    def __init__(self, tree: CategoryTree, emphasis: Tensor | None = None) -> None:
        """`emphasis`: [K], how many times as often as the others of its level each node is drawn as a target."""
        super().__init__()
        levels = tree.levels
        self.level_sizes = tuple(map(len, levels))
        nested = torch.zeros(len(tree), len(tree), dtype=torch.bool)
        for node in range(len(tree)):
            nested[node, tree.ancestors(node)] = True
        paths = nested.float().fill_diagonal_(1)
        classes = torch.tensor([node for level in levels for node in level])
        times = torch.ones(len(tree), dtype=torch.long) if emphasis is None else emphasis.round().long().clamp_min(1)
        members = [torch.tensor(level).repeat_interleave(times[level]) for level in ([0], *levels)]
        counts = torch.tensor(list(map(len, members)))
        tables = {
            "nested": nested,
            "paths": paths,
            "classes_on_path": paths[:, classes],
            "classes_below": nested[classes].T.contiguous(),
            "members": torch.cat(members),
            "level_starts": counts.cumsum(0) - counts,
            "level_counts": counts,
        }
        for name, table in tables.items():
            self.register_buffer(name, table, persistent=False)

    def draw_targets(self, count: int, leaves_only: bool, rng: torch.Generator, first_level: int = 0) -> Tensor:
        """Nodes of one level: the leaves', or else one drawn for the whole batch, from `first_level` down."""
        levels, device = len(self.level_counts), self.members.device
        first = levels - 1 if leaves_only else min(first_level, levels - 1)
        level = torch.randint(first, levels, (1,), generator=rng, device=device)
        draws = torch.randint(2**48, (count,), generator=rng, device=device)
        return self.members[self.level_starts[level] + draws % self.level_counts[level]]

    def classification_loss(self, logits: Tensor, nodes: Tensor) -> Tensor:
        """Eq. 7: cross-entropy summed over the levels from the top down to each image's node."""
        log_p = torch.cat([F.log_softmax(level, 1) for level in logits.split(list(self.level_sizes), 1)], 1)
        return -(log_p * self.classes_on_path[nodes]).sum() / len(nodes)
