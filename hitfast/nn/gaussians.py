"""The style space: one diagonal Gaussian for each node of the tree, a child's inside its parent's."""

import torch
from torch import Tensor, nn

from hitfast import ops
from hitfast.nn.adam import Moments, adam_update

_FIT_RATE = 0.05


class NestedGaussians(nn.Module):
    """Node 0, the root, is held at N(0, I)."""

    movable: Tensor

    def __init__(self, nodes: int, dim: int) -> None:
        super().__init__()
        self.register_buffer("movable", (torch.arange(nodes) > 0)[:, None], persistent=False)
        self.mean = nn.Parameter(torch.randn(nodes, dim) * self.movable)
        self.logvar = nn.Parameter(torch.randn(nodes, dim) * self.movable)

    def moments(self) -> tuple[Tensor, Tensor]:
        """Means and log-variances, through which no gradient reaches the root."""
        return self.mean * self.movable, self.logvar * self.movable

    def styles(self, nodes: Tensor, noise: Tensor) -> Tensor:
        """Turn standard normal noise into a style of each node, differentiably."""
        mean, logvar = self.moments()
        return mean[nodes] + noise * (logvar[nodes] / 2).exp()

    def mahalanobis(self, styles: Tensor, paths: Tensor) -> Tensor:
        """Half the squared distance from each style to the Gaussians marked in its row of `paths`, summed."""
        mean, logvar = self.moments()
        distances = ((styles[:, None] - mean).square() * (-logvar).exp()).sum(2)
        return (distances * paths).sum() / (2 * len(styles))

    def divergence(self, nested: Tensor, alpha: float = 50.0, margin: float = 200.0) -> Tensor:
        """`ops.divergence_loss` of these Gaussians. `nested` is true where the column is an ancestor of the row."""
        return ops.divergence_loss(*self.moments(), nested, alpha, margin)

    def fit(self, nested: Tensor, steps: int = 400, alpha: float = 50.0, margin: float = 200.0) -> None:
        """Arrange the Gaussians by the divergence loss alone."""
        trained = [(weight, Moments.of(weight)) for weight in self.parameters()]
        for _ in range(steps):
            # The paper's form has no gradient below alpha, which is where nearly all pairs start.
            ops.divergence_loss(*self.moments(), nested, alpha, margin, push_below_alpha=True).backward()
            adam_update(trained, _FIT_RATE)
            self.zero_grad()
