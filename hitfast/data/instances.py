"""One object's pixels in a photograph, kept no larger than its box."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np

_TURNS = {2: "x", 3: "xy", 4: "y", 5: "t", 6: "tx", 7: "txy", 8: "ty"}  # by EXIF orientation: transpose, then flips


class Box(NamedTuple):
    left: int
    top: int
    right: int
    bottom: int

    @property
    def size(self) -> tuple[int, int]:
        return self.right - self.left, self.bottom - self.top

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.bottom), slice(self.left, self.right)

    def overlap(self, other: "Box") -> "Box | None":
        box = Box(*map(max, self[:2], other[:2]), *map(min, self[2:], other[2:]))
        return box if min(box.size) > 0 else None

    def within(self, other: "Box") -> "Box":
        """Measured from the other's top left corner."""
        return Box(self.left - other.left, self.top - other.top, self.right - other.left, self.bottom - other.top)


class Instance(NamedTuple):
    box: Box
    mask: np.ndarray
    """Booleans, of the box's size."""

    @classmethod
    def of(cls, mask: np.ndarray, left: int = 0, top: int = 0) -> Self | None:
        """The true pixels of a mask whose corner lies at (left, top). None if there are none."""
        rows, columns = (np.flatnonzero(mask.any(axis)).tolist() for axis in (1, 0))
        if not rows:
            return None
        box = Box(left + columns[0], top + rows[0], left + columns[-1] + 1, top + rows[-1] + 1)
        return cls(box, mask[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1].astype(bool))

    def turned(self, orientation: int, width: int, height: int) -> "Instance":
        """As it lies once a stored image of this size has been put upright."""
        (left, top, right, bottom), mask, turn = self.box, self.mask, _TURNS.get(orientation, "")
        if "t" in turn:
            left, top, right, bottom, width, height, mask = top, left, bottom, right, height, width, mask.T
        if "x" in turn:
            left, right, mask = width - right, width - left, mask[:, ::-1]
        if "y" in turn:
            top, bottom, mask = height - bottom, height - top, mask[::-1]
        return Instance(Box(left, top, right, bottom), mask)


def union(instances: Iterable[Instance], region: Box) -> np.ndarray:
    """Which pixels of `region` any of them covers."""
    covered = np.zeros(region.size[::-1], bool)
    for box, mask in instances:
        if shared := box.overlap(region):
            covered[shared.within(region).slices] |= mask[shared.within(box).slices]
    return covered
