"""A photograph with its instances, upright and in register."""

import math
import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage

from hitfast.data.coco import Annotation
from hitfast.data.images import ImageLike, decode, opened, orientation
from hitfast.data.instances import Box, Instance, union
from hitfast.data.masks import MOST_INSTANCES, Mask, read_mask
from hitfast.errors import InputError

MaskLike = ImageLike | Annotation

_EDGE_SIDE = 256
_CLEARLY_STRONGER = 1.25


class Scene(NamedTuple):
    picture: Image.Image
    instances: list[Instance]
    crowds: list[Instance]
    """Neither objects to translate nor background to learn from."""

    @property
    def frame(self) -> Box:
        return Box(0, 0, *self.picture.size)

    def reduced(self, side: int) -> "Scene":
        """For a preview: smaller by a whole factor, with a longer side of at least `side` if it had that."""
        factor = max(1, max(self.picture.size) // side)

        def sampled(instances: list[Instance]) -> list[Instance]:
            kept = []
            for (left, top, *_), mask in instances:
                rows, columns = slice(-top % factor, None, factor), slice(-left % factor, None, factor)
                kept.append(Instance.of(mask[rows, columns], math.ceil(left / factor), math.ceil(top / factor)))
            return list(filter(None, kept))

        return Scene(self.picture.reduce(factor), sampled(self.instances), sampled(self.crowds))


def read_scene(image: ImageLike, masks: Sequence[MaskLike], values: Sequence[int] = ()) -> Scene:
    """A mask with no EXIF turn of its own takes its photograph's, unless it was drawn on the upright picture."""
    if isinstance(image, str | os.PathLike):
        with opened(image) as file:
            turn = orientation(file)
    else:
        turn = orientation(image) if isinstance(image, Image.Image) else 1
    scene = Scene(decode(image).image, [], [])
    upright = scene.picture.size
    stored = upright[::-1] if turn > 4 else upright
    read = [_read(source, values, upright, stored) for source in masks]
    if (count := sum(len(mask.instances) for mask in read)) > MOST_INSTANCES:
        raise InputError(f"the masks have {count:,} instances, over the limit of {MOST_INSTANCES:,}")
    loose = [one for mask in read if not mask.is_upright for one in mask.instances]
    keeps = turn == 1 or (stored == upright and _fits_as_it_is(loose, turn, scene))
    for source, mask in zip(masks, read, strict=True):
        as_it_is = keeps or mask.is_upright or mask.size != stored
        instances = mask.instances if as_it_is else [one.turned(turn, *stored) for one in mask.instances]
        (scene.crowds if isinstance(source, Annotation) and source.is_crowd else scene.instances).extend(instances)
    return scene


def _read(source: MaskLike, values: Sequence[int], upright: tuple[int, int], stored: tuple[int, int]) -> Mask:
    def check(size: tuple[int, int], allowed: Sequence[tuple[int, int]]) -> None:
        if size not in allowed:
            name = source if isinstance(source, str | os.PathLike | Annotation) else "a mask"
            raise InputError(f"{name} is {size[0]}x{size[1]}, and its image {upright[0]}x{upright[1]}")

    if isinstance(source, Annotation):
        check(source.size, (upright, stored))
        return source.mask()
    mask = read_mask(source, values)
    check(mask.size, (upright,) if mask.is_upright else (upright, stored))
    return mask


def _fits_as_it_is(instances: list[Instance], turn: int, scene: Scene) -> bool:
    """Where sizes cannot tell, as after a half turn: whether the unturned outlines lie on clearly stronger edges."""
    factor = max(1, max(scene.picture.size) // _EDGE_SIDE)

    def edges(image: Image.Image) -> np.ndarray:
        levels = np.atleast_3d(np.asarray(image.reduce(factor), np.float32))
        return ndimage.morphological_gradient(levels, (3, 3, 1)).sum(2)

    def strength(candidates: list[Instance]) -> float:
        outline = edges(Image.fromarray(union(candidates, scene.frame)).convert("L"))
        return float((outline * of_picture).sum())

    of_picture = edges(scene.picture)
    return strength(instances) > _CLEARLY_STRONGER * strength([i.turned(turn, *scene.picture.size) for i in instances])
