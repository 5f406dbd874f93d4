"""The one rule by which a mask, as people have it, becomes instances. docs/masks.md states it."""

import os
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage
from torch import Tensor

from hitfast.data.images import ImageLike, opened, orientation
from hitfast.data.instances import Box, Instance
from hitfast.errors import InputError, listed

MOST_INSTANCES = 1000
_VOID = 255  # PASCAL VOC's and DAVIS's unlabelled band
_MOST_IDS_BESIDE_VOID = 63
_MOST_FLAT_IF_SOFT = 0.5
_GREY_SPREAD = 8


class Mask(NamedTuple):
    instances: list[Instance]
    size: tuple[int, int]
    is_upright: bool = False
    """Whether it had an EXIF turn of its own, which has been made."""


def parse_values(text: str | Collection[int] | None) -> tuple[int, ...]:
    """`mask_values` as the command line, a settings file or Python gives it. Empty means: by the usual rule."""
    try:
        return tuple(map(int, text.replace(",", " ").split() if isinstance(text, str) else text or ()))
    except (ValueError, TypeError):
        raise InputError(f"mask_values must be whole numbers, such as 1,3, not {text!r}") from None


def read_mask(source: ImageLike, values: Sequence[int] = ()) -> Mask:
    """With `values`, the pixels that have one of them are a single instance."""
    if isinstance(source, str | os.PathLike):
        with opened(source) as file:
            return _from_image(file, values)
    if isinstance(source, Image.Image):
        return _from_image(source, values)
    if isinstance(source, Tensor):
        source = (source.detach().float() if source.is_floating_point() else source).cpu().numpy()
    if not isinstance(source, np.ndarray):
        raise InputError(f"a mask must be a path, a PIL image, an array or a tensor, not {type(source).__name__}")
    if source.ndim == 3 and source.shape[2] in (3, 4) and source.dtype == np.uint8:
        return _from_image(Image.fromarray(source), values)
    levels = source.squeeze() if source.ndim > 2 else source
    if levels.ndim != 2 or not levels.size:
        raise InputError(f"a mask must have shape [H, W], not {list(source.shape)}")
    return Mask(_instances(_labels(levels, values)), (levels.shape[1], levels.shape[0]))


def _from_image(image: Image.Image, values: Sequence[int]) -> Mask:
    stated = orientation(image)
    image.load()  # which turns a TIFF, and drops its orientation
    turn, (width, height) = orientation(image), image.size
    instances = [one.turned(turn, width, height) for one in _instances(_image_labels(image, values))]
    return Mask(instances, (height, width) if turn > 4 else (width, height), stated > 1)


def _image_labels(image: Image.Image, values: Sequence[int]) -> np.ndarray:
    if image.mode in ("1", "L", "F") or image.mode.startswith("I") or (image.mode == "P" and values):
        return _labels(np.asarray(image), values, lossy=image.format == "JPEG")
    pixels = np.asarray(image.convert("RGBA"))
    red, green, blue, alpha = np.moveaxis(pixels, 2, 0)
    brightest, darkest = np.maximum(np.maximum(red, green), blue), np.minimum(np.minimum(red, green), blue)
    is_grey = (brightest - darkest).max() <= _GREY_SPREAD
    if image.mode == "P" and not is_grey and _has_background_index(image, brightest, alpha):
        indices = np.asarray(image)
        return np.where(indices == _VOID, 0, indices)
    if alpha.min() < 128 and alpha.max() > 0 and not values:  # a cut-out, or paint on a clear layer
        return alpha > alpha.max() / 2
    if is_grey:
        return _labels(brightest, values, lossy=image.format == "JPEG")
    colours = (red.astype(np.int32) << 16) | (green.astype(np.int32) << 8) | blue
    if values:
        return np.isin(colours, values)
    if image.format != "JPEG" and not brightest.min() and _flat_share(colours, colours > 0) > _MOST_FLAT_IF_SOFT:
        return colours
    raise InputError(
        "the mask has colours, but is not flat colours on black; save it in grey, or name the object's colours with "
        "--mask-values, each as 65536 R + 256 G + B"
    )


def _has_background_index(image: Image.Image, brightest: np.ndarray, alpha: np.ndarray) -> bool:
    """False if an optimiser has reordered the palette, so that index 0 is some object's colour."""
    first = np.asarray(image) == 0
    return bool(first.any() and not (brightest[first].any() and alpha[first].any()))


def _labels(levels: np.ndarray, values: Sequence[int], lossy: bool = False) -> np.ndarray:
    """A number for each instance, and 0 elsewhere."""
    if levels.dtype == bool:
        return levels > 0 if not values else np.isin(levels * 255, values) | np.isin(levels * 1, values)
    if values:
        return np.isin(levels, values)
    least, most = float(levels.min()), float(levels.max())
    if not least >= 0:
        raise InputError(f"the mask's values run from {least:g} to {most:g}; expected 0 for the background, and more")
    if most <= 1:
        return levels > 0.5
    if least == most == 255:
        return levels > 0
    between = (levels > least) & (levels < most)
    if not least and not between.any():
        return levels > 0
    present = np.unique(levels).tolist()
    may_be_soft = len(present) > 3 or (most == 255 and not 64 <= present[1] < 192)  # and not a trimap's thin band
    is_soft = lossy or (may_be_soft and _flat_share(levels, between) < _MOST_FLAT_IF_SOFT)
    if is_soft and most >= 128 and least < most / 8:
        return levels > most / 2
    if not least and not is_soft and (most != _VOID or present[-2] <= _MOST_IDS_BESIDE_VOID):
        return np.where(levels == _VOID, 0, levels) if most == _VOID else levels
    example = " (1,3 for the Oxford pets' trimaps)" if set(present) <= {1, 2, 3} else ""
    raise InputError(
        f"the mask holds the values {listed(present, 8)}, and which of them are the object is not clear; "
        f"name those with --mask-values{example}"
    )


def _flat_share(levels: np.ndarray, among: np.ndarray) -> float:
    """How many of these pixels equal their right and lower neighbours: most in a region, and few on a soft edge."""
    here, among = levels[:-1, :-1], among[:-1, :-1]
    flat = (here == levels[1:, :-1]) & (here == levels[:-1, 1:])
    return float(flat[among].mean()) if among.any() else 0.0


def _instances(labels: np.ndarray) -> list[Instance]:
    if labels.dtype == bool:
        return [one] if (one := Instance.of(labels)) else []
    ids = np.unique(labels)
    if len(ids) > MOST_INSTANCES + 1:
        raise InputError(f"the mask has {len(ids) - 1:,} instances, over the limit of {MOST_INSTANCES:,}")
    numbers = np.searchsorted(ids, labels) + int(ids[0] != 0)
    return [
        Instance(Box(columns.start, rows.start, columns.stop, rows.stop), numbers[rows, columns] == number)
        for number, (rows, columns) in enumerate(ndimage.find_objects(numbers), 1)
    ]
