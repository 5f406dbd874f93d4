"""A photograph with its instances, upright and in register."""

import math
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from PIL import Image

from hitfast.data.coco import Annotation
from hitfast.data.images import ImageLike, decode, opened, orientation
from hitfast.data.instances import Box, Instance
from hitfast.data.masks import MOST_INSTANCES, Mask, read_mask
from hitfast.data.turns import TURNS
from hitfast.errors import InputError

MaskLike = ImageLike | Annotation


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


def read_scene(
    image: ImageLike, masks: Sequence[MaskLike], values: Sequence[int] = (), *, in_a_set: bool = False
) -> Scene:
    """A mask with no EXIF turn of its own is taken to lie as its size says: as the photograph is stored, or upright."""
    if isinstance(image, str | os.PathLike):
        with opened(image) as file:
            turn = TURNS.get(orientation(file))
    else:
        turn = TURNS.get(orientation(image)) if isinstance(image, Image.Image) else None
    scene = Scene(decode(image).image, [], [])
    upright = scene.picture.size
    stored = turn.size(upright) if turn else upright
    reader = partial(read_mask, values=values, in_a_set=in_a_set)
    read = [_read(source, reader, upright, stored) for source in masks]
    if (count := sum(len(mask.instances) for mask in read)) > MOST_INSTANCES:
        raise InputError(f"the masks have {count:,} instances, over the limit of {MOST_INSTANCES:,}")
    for source, mask in zip(masks, read, strict=True):
        instances = mask.instances
        if turn and not mask.is_upright and mask.size == stored:
            instances = [one.turned(turn, stored) for one in instances]
            if stored == upright and any(map(_differ, instances, mask.instances)):
                raise InputError(
                    f"{_name(source)} fits its image both before and after the image's EXIF turn; save the image "
                    "without that tag, the same way up as the mask"
                )
        (scene.crowds if isinstance(source, Annotation) and source.is_crowd else scene.instances).extend(instances)
    return scene


def _read(
    source: MaskLike, reader: Callable[[ImageLike], Mask], upright: tuple[int, int], stored: tuple[int, int]
) -> Mask:
    def check(size: tuple[int, int], allowed: Sequence[tuple[int, int]]) -> None:
        if size not in allowed:
            raise InputError(f"{_name(source)} is {size[0]}x{size[1]}, and its image {upright[0]}x{upright[1]}")

    if isinstance(source, Annotation):
        check(source.size, (upright, stored))
        return source.mask()
    mask = reader(source)
    check(mask.size, (upright,) if mask.is_upright else (upright, stored))
    return mask


def _differ(a: Instance, b: Instance) -> bool:
    return a.box != b.box or not np.array_equal(a.mask, b.mask)


def _name(source: MaskLike) -> str:
    return str(source) if isinstance(source, str | os.PathLike | Annotation) else "a mask"
