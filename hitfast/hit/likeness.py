"""Finding, within a leaf, the style that looks most like a reference image."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

_GRID = 4
_LEAST_RIDGE = 1e-4
_REACH = 1.0


def closest_style(render: Callable[[Tensor], Tensor], reference: Tensor, mean: Tensor, deviation: Tensor) -> Tensor:
    """The style [D] of a Gaussian in which the reference's own content takes the reference's colours.

    One Gauss-Newton step from the mean, with the slope along each axis taken from a rendering one deviation away.

    Args:
        render: draws the reference's content in [S, D] styles.
        reference: [1, 3, H, W].
    """
    axes = torch.cat([torch.zeros_like(mean)[None], deviation.diag()])
    colours = _colours(render(mean + axes))
    slopes, gap = (colours[1:] - colours[:1]).cpu(), (_colours(reference)[0] - colours[0]).cpu()
    # The least damping that goes no further out than a typical sample: beyond, results stop being of the leaf.
    ridges = _LEAST_RIDGE * 1.5 ** torch.arange(32)[:, None]
    curvatures, directions = torch.linalg.eigh(slopes @ slopes.T)
    steps = (slopes @ gap @ directions / (curvatures + ridges)) @ directions.T
    within_reach = steps.norm(dim=1) <= _REACH * len(mean) ** 0.5
    return mean + deviation * steps[within_reach.byte().argmax()].to(mean)


def _colours(images: Tensor) -> Tensor:
    """A row for each image: a coarse grid of colours, weighted towards the centre, where the subject is."""
    offsets = torch.linspace(-1, 1, _GRID, device=images.device)
    weights = (-2 * (offsets[:, None] ** 2 + offsets**2)).exp()
    return (F.adaptive_avg_pool2d(images.float(), _GRID) * (weights / (3 * weights.sum())).sqrt()).flatten(1)
