"""From a mask to a ring of points, and back."""

import math
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw
from skimage.measure import find_contours

from hitfast.errors import InputError

POINTS = 32
_CHORDS_A_POINT = 3
_SAMPLES_A_POINT = 16
_FITS = 9
_ANCHORING = 0.1  # in samples; holds a corner that all its samples have slid away from
_LONGEST_TRACED = 512  # pixels; a larger mask is reduced first
_COMPARED_SIDE = 128
_LEAST_DRAWN = 1024  # subpixels across a drawing, which keeps the bias of Pillow's edges under 0.1%


@dataclass(frozen=True, eq=False)
class Outline:
    """A closed polygon, and its place in a picture.

    Attributes:
        points: [K, 2] as (x, y), with y downwards. The first is at 12 o'clock and they run counter-clockwise.
            Their box is centred on 0, and its long side runs from -1 to 1.
        centre: of that box, in the picture. Pixel (0, 0) covers the square from (0, 0) to (1, 1).
        radius: half of the box's long side, in pixels.
    """

    points: np.ndarray
    centre: tuple[float, float]
    radius: float

    @classmethod
    def through(cls, pixels: np.ndarray) -> "Outline":
        """The outline with these corners, [K, 2] in a picture's coordinates."""
        low, high = pixels.min(0), pixels.max(0)
        centre, radius = (low + high) / 2, float((high - low).max()) / 2
        return cls(((pixels - centre) / radius).astype(np.float32), (float(centre[0]), float(centre[1])), radius)

    @classmethod
    def trace(cls, mask: np.ndarray, points: int = POINTS, corner: tuple[int, int] = (0, 0)) -> "Outline":
        """The outer edge of the piece of a boolean [H, W] mask that encloses the most. Holes count as inside.

        `corner` is where the mask's top left corner lies in the picture.
        """
        if (mask := np.asarray(mask)).ndim != 2 or mask.dtype != bool:
            raise InputError(f"the mask must be [H, W] booleans, as from mask > 127, not {mask.dtype} {[*mask.shape]}")
        if not mask.any():
            raise InputError("an outline needs a mask with at least one pixel set")
        if points < 3:
            raise InputError(f"an outline needs at least 3 points, not {points}")
        return cls.through(_fitted(_from_noon(_outer_edge(mask)), points) + corner)

    @property
    def pixels(self) -> np.ndarray:
        """The points in the picture's coordinates."""
        return self.points * self.radius + np.array(self.centre)

    def coverage(self, size: tuple[int, int]) -> np.ndarray:
        """How much of each pixel of a (width, height) picture is inside, from 0 to 255."""
        corners, picture = self.pixels, Image.new("L", size)
        low, high = np.floor(corners.min(0)).astype(int), np.ceil(corners.max(0)).astype(int)
        width, height = np.maximum(high - low, 1).tolist()
        fine = math.ceil(_LEAST_DRAWN / max(width, height, 16))
        drawing = Image.new("L", (width * fine, height * fine))
        ImageDraw.Draw(drawing).polygon(((corners - low) * fine).ravel().tolist(), fill=255)
        picture.paste(drawing.reduce(fine), tuple(low.tolist()))
        return np.array(picture)

    def mask(self, size: tuple[int, int]) -> np.ndarray:
        """The pixels that are at least half inside. Of an outline too thin for any, those that it covers most."""
        coverage = self.coverage(size)
        return coverage >= np.clip(coverage.max(), 1, 128)

    def iou(self, other: "Outline") -> float:
        """Of the two shapes, at one place and size."""
        side = _COMPARED_SIDE
        a, b = (Outline(one.points, (side / 2, side / 2), side / 2).mask((side, side)) for one in (self, other))
        return float((a & b).sum() / max((a | b).sum(), 1))


def _outer_edge(mask: np.ndarray) -> np.ndarray:
    """Corners (x, y), counter-clockwise on the screen, with the first not repeated."""
    (top, bottom), (left, right) = (np.flatnonzero(mask.any(axis))[[0, -1]] for axis in (1, 0))
    mask = mask[top : bottom + 1, left : right + 1]
    step = math.ceil(max(mask.shape) / _LONGEST_TRACED)
    levels = np.asarray(Image.fromarray(mask).convert("L").reduce(step))
    inside = np.pad(levels >= min(128, levels.max()), 1)
    rings = (ring[:-1, ::-1] for ring in find_contours(inside, 0.5, fully_connected="high"))
    edge = max(rings, key=lambda ring: abs(_clockwise_area(ring)))
    return ((edge[::-1] if _clockwise_area(edge) > 0 else edge) - 0.5) * step + (left, top)


def _clockwise_area(ring: np.ndarray) -> float:
    x, y = ring.T
    return float(x @ np.roll(y, -1) - y @ np.roll(x, -1)) / 2


def _from_noon(ring: np.ndarray) -> np.ndarray:
    """The ring, begun and ended at its highest crossing of the vertical through the middle of its box."""
    offsets = ring[:, 0] - (ring[:, 0].min() + ring[:, 0].max()) / 2
    following = np.roll(np.arange(len(ring)), -1)
    starts = np.flatnonzero((offsets > 0) & (offsets[following] <= 0))
    ends = following[starts]
    shares = offsets[starts] / (offsets[starts] - offsets[ends])
    crossings = ring[starts] + shares[:, None] * (ring[ends] - ring[starts])
    noon = crossings[:, 1].argmin()
    return np.vstack([crossings[noon], np.roll(ring, -ends[noon], 0), crossings[noon]])


def _resampled(path: np.ndarray, steps: int) -> np.ndarray:
    """The ends of equal steps along a path, its start included."""
    along = np.concatenate([[0], np.linalg.norm(np.diff(path, axis=0), axis=1).cumsum()])
    return np.stack([np.interp(np.linspace(0, along[-1], steps + 1), along, axis) for axis in path.T], 1)


def _fitted(path: np.ndarray, points: int) -> np.ndarray:
    """The polygon nearest to a closed path, by least squares, with a corner for each equal step along it.

    Corners on the path itself would cut off every bulge. Samples then slide along the polygon to where it is nearest,
    by up to half a step, which draws corners into the path's own sharp turns.
    """
    smooth = _resampled(path, points * _CHORDS_A_POINT)  # a staircase of pixels is longer than the edge that it shows
    samples = _resampled(smooth, 2 * points * _SAMPLES_A_POINT)[1::2]  # none at a corner, so each has one side
    places = even = (np.arange(len(samples)) + 0.5) / _SAMPLES_A_POINT
    anchors = smooth[:-1:_CHORDS_A_POINT]
    for _ in range(_FITS):
        start = np.floor(places).astype(int)
        ends, shares = np.stack([start, start + 1]) % points, np.stack([start + 1 - places, places - start])
        products, sums = _ANCHORING * np.eye(points), _ANCHORING * anchors
        np.add.at(products, (ends[:, None], ends), shares[:, None] * shares)
        np.add.at(sums, ends, shares[..., None] * samples)
        corners = np.linalg.solve(products, sums)
        sides, gaps = corners[ends[1]] - corners[ends[0]], samples - (shares[..., None] * corners[ends]).sum(0)
        slides = (gaps * sides).sum(1) / np.maximum(np.square(sides).sum(1), 1e-12)
        places = np.clip(places + slides, even - 0.5, even + 0.5)
    return corners
