"""The entropy loss as a module."""

from collections.abc import Sequence

from torch import Tensor, nn

from hitfast import ops


class HierarchicalEntropyLoss(nn.Module):
    """`ops.entropy_loss` over a tree with this many classes on each level."""

    def __init__(self, level_sizes: Sequence[int]) -> None:
        super().__init__()
        self.level_sizes = tuple(level_sizes)

    def extra_repr(self) -> str:
        return f"level_sizes={self.level_sizes}"

    def forward(self, logits: Tensor, below: Tensor) -> Tensor:
        """logits: [B, S, C], S samples for each target. below: [B, C], true for each target's proper descendants."""
        return ops.entropy_loss(logits, below, self.level_sizes)
