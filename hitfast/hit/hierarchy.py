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

    def __init__(self, tree: CategoryTree) -> None:
        super().__init__()
        levels = tree.levels
        self.level_sizes = tuple(map(len, levels))
        nested = torch.zeros(len(tree), len(tree), dtype=torch.bool)
        for node in range(len(tree)):
            nested[node, tree.ancestors(node)] = True
        paths = nested.float().fill_diagonal_(1)
        members = torch.tensor([0, *(node for level in levels for node in level)])
        counts = torch.tensor([1, *self.level_sizes])
        tables = {
            "nested": nested,
            "paths": paths,
            "classes_on_path": paths[:, members[1:]],
            "classes_below": nested[members[1:]].T.contiguous(),
            "members": members,
            "level_starts": counts.cumsum(0) - counts,
            "level_counts": counts,
        }
        for name, table in tables.items():
            self.register_buffer(name, table, persistent=False)

    def draw_targets(self, count: int, leaves_only: bool, rng: torch.Generator) -> Tensor:
        """Uniform nodes of one level: the leaves', or else one drawn for the whole batch, the root's included."""
        levels, device = len(self.level_counts), self.members.device
        level = torch.randint(levels - 1 if leaves_only else 0, levels, (1,), generator=rng, device=device)
        draws = torch.randint(2**48, (count,), generator=rng, device=device)
        return self.members[self.level_starts[level] + draws % self.level_counts[level]]

    def classification_loss(self, logits: Tensor, nodes: Tensor) -> Tensor:
        """Eq. 7: cross-entropy summed over the levels from the top down to each image's node."""
        log_p = torch.cat([F.log_softmax(level, 1) for level in logits.split(list(self.level_sizes), 1)], 1)
        return -(log_p * self.classes_on_path[nodes]).sum() / len(nodes)
