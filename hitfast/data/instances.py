"""One object's pixels in a photograph, kept no larger than its box."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np

from hitfast.data.turns import Turn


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

    def turned(self, turn: Turn, stored: tuple[int, int]) -> "Instance":
        """As it lies once an image of the `stored` size has been put upright."""
        box = Box(*map(int, turn.edges(self.box, stored)))
        return Instance(box, np.flip(self.mask.T if turn.swaps else self.mask, turn.reverses))


def union(instances: Iterable[Instance], region: Box) -> np.ndarray:
    """Which pixels of `region` any of them covers."""
    covered = np.zeros(region.size[::-1], bool)
    for box, mask in instances:
        if shared := box.overlap(region):
            covered[shared.within(region).slices] |= mask[shared.within(box).slices]
    return covered
