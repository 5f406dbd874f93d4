"""What the layout of a mask's pixels says about its encoding."""

from collections.abc import Sequence

import numpy as np
import scipy  # which imports the slow ndimage on first use

_JPEG_DRIFT = 8  # of a flat region's level
_JPEG_RINGING = 96


def border_share(pixels: np.ndarray) -> float:
    return float(np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]]).mean())


def _flat(levels: np.ndarray) -> np.ndarray:
    """Which pixels equal their right and lower neighbours: most in a region, and few on a soft edge."""
    here = levels[:-1, :-1]
    return np.asarray((here == levels[1:, :-1]) & (here == levels[:-1, 1:]))


def flat_share(levels: np.ndarray, among: np.ndarray) -> float:
    chosen = _flat(levels)[among[:-1, :-1]]
    return float(chosen.mean()) if chosen.size else 0.0


def count_regions(labels: np.ndarray) -> int:
    """How many labels other than 0 are flat anywhere."""
    return int(np.count_nonzero(np.unique(labels[:-1, :-1][_flat(labels)])))


def _steps(levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The lower and the higher level of each pair of neighbours that differ."""
    pairs = [np.stack([a[a != b], b[a != b]]) for a, b in ((levels[1:], levels[:-1]), (levels[:, 1:], levels[:, :-1]))]
    both = np.concatenate(pairs, axis=1).astype(float)
    return both.min(0), both.max(0)


def rises_gradually(levels: np.ndarray, present: Sequence[float]) -> bool:
    """Many levels in small steps from a wide background, as on a blurred edge of any width. Ids jump."""
    least, most = present[0], present[-1]
    if len(present) <= 8 or most < 128 or (levels == least).mean() < 2 / len(present):
        return False
    low, high = _steps(levels)
    return bool(np.quantile(high - low, 0.99) < 0.7 * most and np.median(high[low == least]) < most / 8)


def is_trimap(levels: np.ndarray, present: Sequence[float]) -> bool:
    """Whether one of two ids is a band that parts the other from the background, and follows its outline."""
    if len(present) != 3:
        return False
    low, high = _steps(levels)
    inner, outer = sorted(int((high[low == 0] == level).sum()) for level in present[1:])
    between = int((low > 0).sum())
    return inner < between / 20 and between > outer / 2


def _plateaus(levels: np.ndarray) -> np.ndarray:
    """The levels of a JPEG's pixels that lie inside flat regions."""
    return np.asarray(levels[scipy.ndimage.morphological_gradient(levels, (7, 7)) <= 4], int)


def has_middle_regions(levels: np.ndarray) -> bool:
    """Whether a JPEG has sharp edges, and flat regions that are neither background nor its brightest."""
    flat, most, (low, high) = _plateaus(levels), int(levels.max()), _steps(levels)
    return bool(((flat > most / 8) & (flat < 0.8 * most)).sum() >= 16 and (high - low).max(initial=0) > most / 8)


def snaps_to(levels: np.ndarray, values: Sequence[int]) -> np.ndarray:
    """The pixels of a grey JPEG that are nearer to one of `values` than to the level of any other region."""

    def distances(anchors: Sequence[int]) -> np.ndarray:
        return np.asarray(np.abs(np.arange(256)[:, None] - np.array(anchors, int)).min(1, initial=256))

    to_named = distances(values)
    others = [level for level in np.unique(_plateaus(levels)) if to_named[level] > _JPEG_DRIFT]
    return np.asarray((to_named < np.minimum(distances(others), _JPEG_RINGING))[levels])
