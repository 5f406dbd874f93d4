"""The square around an instance that the networks see, and the way back into the photograph."""

from typing import NamedTuple, Self

import numpy as np
import torch
from PIL import Image
from scipy import ndimage
from torch import Tensor

from hitfast.data.instances import Box, Instance, union
from hitfast.data.scenes import Scene

CHANNELS = 5
"""Of a crop: red, green, blue, the instance's mask, and where the background cannot be seen."""


class Window(NamedTuple):
    """`region` of the photograph fills `cell` of the square. The rest of the square lies outside the photograph."""

    region: Box
    cell: Box
    size: int

    @classmethod
    def around(cls, box: Box, frame: Box, fill: float, size: int) -> Self:
        """Centred on `box`, whose longer side takes the share `fill` of the square."""
        side, centre = max(box.size) / fill, np.add(box[:2], box[2:]) / 2
        corner = np.tile(centre - side / 2, 2)
        region = (corner + np.array([0, 0, side, side])).round().clip(0, frame[2:] * 2)
        left, top, right, bottom = ((region - corner) * (size / side)).round().clip(0, size).astype(int).tolist()
        cell = Box(left, top, max(right, left + 1), max(bottom, top + 1))
        return cls(Box(*region.astype(int).tolist()), cell, size)

    def take(self, part: Image.Image, outside: int = 0) -> np.ndarray:
        """An image of the region as a square, [size, size] or [size, size, 3]."""
        square = Image.new(part.mode, (self.size, self.size), outside)
        resampling = Image.Resampling.BICUBIC if part.mode == "RGB" else Image.Resampling.BILINEAR
        square.paste(part.resize(self.cell.size, resampling), self.cell[:2])
        return np.asarray(square)

    def put(self, plane: np.ndarray, part: Box) -> np.ndarray:
        """The inverse of `take` for one channel of floats, on this part of the region."""
        scale = np.tile(np.divide(self.cell.size, self.region.size), 2)
        left, top, right, bottom = (scale * part.within(self.region)).clip(0, self.cell.size * 2).tolist()
        cell = Image.fromarray(plane[self.cell.slices])
        return np.asarray(cell.resize(part.size, Image.Resampling.BICUBIC, (left, top, right, bottom)))


def cut(scene: Scene, instance: Instance, fill: float, size: int) -> tuple[Window, np.ndarray]:
    """The window around an instance, and its crop: [size, size, CHANNELS] uint8."""
    window = Window.around(instance.box, scene.frame, fill, size)

    own, hidden = (union(some, window.region) for some in ([instance], [*scene.instances, *scene.crowds]))
    if max(window.region.size) < 2 * size:  # colours are resampled bicubically, which reaches a pixel further
        hidden = ndimage.maximum_filter(hidden, 3)
    own, hidden = (window.take(Image.fromarray(mask).convert("L"), out) for mask, out in ((own, 0), (hidden, 255)))
    return window, np.dstack([window.take(scene.picture.crop(window.region)), own, (hidden > 0) * np.uint8(255)])


class Crops(NamedTuple):
    """Crops as the networks take them: channels-last floats."""

    colours: Tensor
    """[N, 3, S, S] in [-1, 1]"""
    masks: Tensor
    """[N, 1, S, S] in [0, 1]"""
    hidden: Tensor
    """[N, 1, S, S], 1 on every instance and outside the photograph."""

    @classmethod
    def of(cls, pixels: Tensor, dtype: torch.dtype) -> Self:
        """From [N, S, S, CHANNELS] uint8."""
        planes = pixels[..., :3] / 127.5 - 1, pixels[..., 3:4] / 255, pixels[..., 4:] / 255
        return cls(*(plane.to(dtype).permute(0, 3, 1, 2) for plane in planes))

    def cutouts(self) -> Tensor:
        return cutout(self.colours, self.masks)


def cutout(colours: Tensor, masks: Tensor) -> Tensor:
    """[N, 4, S, S]: the colours times the mask, which leaves the object on mid-grey, and the mask."""
    return stacked(colours * masks, masks)


def stacked(*images: Tensor) -> Tensor:
    """Their channels together, channels-last even where a single channel leaves the layout open."""
    return torch.cat([image.permute(0, 2, 3, 1) for image in images], 3).permute(0, 3, 1, 2)
