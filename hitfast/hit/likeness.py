"""Finding, within a leaf, the style that looks most like a reference image."""

from collections.abc import Callable

import torch
from torch import Tensor

_LEAST_RIDGE = 1e-4
_REACH = 1.6  # in deviations: how far a typical sample lies in the three directions that change the colour


def closest_style(render: Callable[[Tensor], Tensor], reference: Tensor, mean: Tensor, deviation: Tensor) -> Tensor:
    """The style [D] of a Gaussian in which the reference's own content takes the reference's colour.

    One Gauss-Newton step from the mean, with the slope along each axis taken from a rendering one deviation away.

    Args:
        render: draws the reference's content in [S, D] styles.
        reference: [1, 3, H, W].
    """
    axes = torch.cat([torch.zeros_like(mean)[None], deviation.diag()])
    colours = _subject_colour(render(mean + axes))
    slopes, gap = (colours[1:] - colours[:1]).cpu(), (_subject_colour(reference)[0] - colours[0]).cpu()
    # The least damping that stays within reach: beyond it, results stop being of the leaf.
    ridges = _LEAST_RIDGE * 1.5 ** torch.arange(32)[:, None]
    curvatures, directions = torch.linalg.eigh(slopes @ slopes.T)
    steps = (slopes @ gap @ directions / (curvatures + ridges)) @ directions.T
    within_reach = steps.norm(dim=1) <= _REACH
    return mean + deviation * steps[within_reach.byte().argmax()].to(mean)


def _subject_colour(images: Tensor) -> Tensor:
    """[N, 3], weighted towards the centre. A grid of colours would be matched by washing out the leaf's markings."""
    down, across = (torch.linspace(-2, 2, side, device=images.device).square().neg() for side in images.shape[2:])
    return images.float() @ across.softmax(0) @ down.softmax(0)
