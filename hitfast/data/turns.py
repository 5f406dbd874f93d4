"""What each EXIF orientation does to a stored image to put it upright."""

from typing import NamedTuple

from PIL.Image import Transpose

Edges = tuple[float, float, float, float]
"""Left, top, right and bottom."""


class Turn(NamedTuple):
    method: Transpose
    swaps: bool
    """Whether rows become columns."""
    reverses: tuple[int, ...]
    """After that: 0 for the order of the rows, and 1 for that of the columns."""

    def size(self, stored: tuple[int, int]) -> tuple[int, int]:
        return stored[::-1] if self.swaps else stored

    def edges(self, box: Edges, stored: tuple[int, int]) -> Edges:
        """Where a box in an image of the `stored` size ends up."""
        (left, top, right, bottom), (width, height) = box, self.size(stored)
        if self.swaps:
            left, top, right, bottom = top, left, bottom, right
        if 0 in self.reverses:
            top, bottom = height - bottom, height - top
        if 1 in self.reverses:
            left, right = width - right, width - left
        return left, top, right, bottom


TURNS = {
    2: Turn(Transpose.FLIP_LEFT_RIGHT, False, (1,)),
    3: Turn(Transpose.ROTATE_180, False, (0, 1)),
    4: Turn(Transpose.FLIP_TOP_BOTTOM, False, (0,)),
    5: Turn(Transpose.TRANSPOSE, True, ()),
    6: Turn(Transpose.ROTATE_270, True, (1,)),
    7: Turn(Transpose.TRANSVERSE, True, (0, 1)),
    8: Turn(Transpose.ROTATE_90, True, (0,)),
}
