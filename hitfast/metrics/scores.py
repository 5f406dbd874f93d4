"""The formulas, on features with a row for each image. Memory stays linear in the number of rows."""

import torch
import torch.nn.functional as F
from torch import Tensor

_ROWS_A_BLOCK = 1024
_PROBE_STEPS = 300


def frechet_distance(a: Tensor, b: Tensor) -> float:
    """Between the Gaussians that fit two sets: |mean gap|² + tr(A + B - 2 √(AB)) for covariances A and B."""
    a, b = a.double(), b.double()
    root_a, root_b = _covariance_root(a), _covariance_root(b)
    # tr √(AB) is the sum of the singular values of this product, so singular covariances need no special care.
    overlap = torch.linalg.svdvals(root_a @ root_b.T).sum()
    gap = (a.mean(0) - b.mean(0)).square().sum()
    return max(0.0, float(gap + root_a.square().sum() + root_b.square().sum() - 2 * overlap))


def _covariance_root(rows: Tensor) -> Tensor:
    """R with RᵀR the covariance, and no more rows than columns."""
    centred = (rows - rows.mean(0)) / (len(rows) - 1) ** 0.5
    return centred if len(rows) <= rows.shape[1] else torch.linalg.qr(centred, mode="r").R


def kernel_distance(a: Tensor, b: Tensor) -> float:
    """KID: the unbiased squared MMD under the kernel (x·y / d + 1)³, over the whole of both sets."""
    a, b = a.double(), b.double()

    def kernel(products: Tensor) -> Tensor:
        return (products / a.shape[1] + 1) ** 3

    def total(x: Tensor, y: Tensor) -> float:
        return sum(float(kernel(block @ y.T).sum()) for block in x.split(_ROWS_A_BLOCK))

    def within(x: Tensor) -> float:
        return (total(x, x) - float(kernel(x.square().sum(1)).sum())) / (len(x) * (len(x) - 1))

    return within(a) + within(b) - 2 * total(a, b) / (len(a) * len(b))


def nearest_distances(rows: Tensor, known: Tensor, rank: int = 1) -> Tensor:
    """The cosine distance from each row to its nearest in `known`, or to its second nearest with `rank=2`."""
    known = F.normalize(known, dim=1)
    blocks = F.normalize(rows, dim=1).split(_ROWS_A_BLOCK)
    return 1 - torch.cat([(block @ known.T).topk(rank).values[:, -1] for block in blocks])


def class_means(rows: Tensor, members: Tensor) -> Tensor:
    """A row for each class, where `members` numbers them from 0 without a gap."""
    counts = members.bincount()
    return rows.new_zeros(len(counts), rows.shape[1]).index_add(0, members, rows) / counts[:, None]


def within_classes(rows: Tensor, classes: Tensor) -> Tensor:
    """Each row less the mean of its class."""
    members = classes.unique(return_inverse=True)[1]
    return rows - class_means(rows, members)[members]


def variance_within_classes(rows: Tensor, classes: Tensor) -> float:
    """Pooled over the classes, and unbiased, so that sets of different sizes compare."""
    return float(within_classes(rows, classes).square().sum() / (len(rows) - len(classes.unique())))


def correlated_rows(rows: Tensor) -> Tensor:
    """Rows whose dot products are their correlations."""
    return F.normalize(rows - rows.mean(1, keepdim=True), dim=1)


class LinearProbe:
    """Multinomial logistic regression. It starts from zero, so that it needs no seed."""

    @torch.enable_grad()
    def __init__(self, rows: Tensor, classes: Tensor) -> None:
        self._classes, members = classes.unique(return_inverse=True)
        self._scale = rows.std()
        self._weight = rows.new_zeros(len(self._classes), rows.shape[1], requires_grad=True)
        self._bias = rows.new_zeros(len(self._classes), requires_grad=True)
        optimizer = torch.optim.Adam([self._weight, self._bias], 1e-2, weight_decay=1e-3)
        for _ in range(_PROBE_STEPS):
            F.cross_entropy(self._logits(rows), members).backward()
            optimizer.step()
            optimizer.zero_grad()

    def __call__(self, rows: Tensor, barred: Tensor | None = None) -> Tensor:
        """The likeliest class of each row. `barred`: [rows, classes in order], true at those that it may not get."""
        logits = self._logits(rows).detach()
        return self._classes[(logits if barred is None else logits.masked_fill(barred, -torch.inf)).argmax(1)]

    def _logits(self, rows: Tensor) -> Tensor:
        return F.linear(rows / self._scale, self._weight, self._bias)
