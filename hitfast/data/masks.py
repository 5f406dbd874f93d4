"""The one rule by which a mask, as people have it, becomes instances. docs/masks.md states it."""

import os
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import scipy  # which imports the slow ndimage on first use
from PIL import Image

from hitfast.data.images import ImageLike, as_array, opened, orientation
from hitfast.data.instances import Box, Instance
from hitfast.data.mask_evidence import (
    border_share,
    count_regions,
    flat_share,
    has_middle_regions,
    is_trimap,
    rises_gradually,
    snaps_to,
)
from hitfast.data.turns import TURNS
from hitfast.errors import InputError, listed

MOST_INSTANCES = 1000
_VOID = 255  # PASCAL VOC's and DAVIS's unlabelled band
_MOST_IDS_BESIDE_VOID = 63
_MOST_FLAT_IF_SOFT = 0.5
_MOST_WHITE_BORDER, _MOST_WHITE_BORDER_IN_A_SET = 0.5, 0.75
_GREY_SPREAD = 8
_MOST_PAINTS = 64
_JPEG_COLOUR_SPREAD = 48


class UnclearBackground(InputError):
    """A black object on white has the same pixels as a white one that fills most of the frame."""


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


def read_mask(source: ImageLike, values: Sequence[int] = (), *, in_a_set: bool = False) -> Mask:
    """With `values`, the pixels that have one of them are a single instance.

    `in_a_set`: other masks show that white is the object, so more of the border may be white.
    """
    most_white = _MOST_WHITE_BORDER_IN_A_SET if in_a_set else _MOST_WHITE_BORDER
    if isinstance(source, str | os.PathLike):
        with opened(source) as file:
            return _from_image(file, values, most_white)
    if isinstance(source, Image.Image):
        return _from_image(source, values, most_white)
    if (array := as_array(source)) is None:
        raise InputError(f"a mask must be a path, a PIL image, an array or a tensor, not {type(source).__name__}")
    if array.ndim == 3 and array.shape[2] in (3, 4) and array.dtype == np.uint8:
        return _from_image(Image.fromarray(array), values, most_white)
    levels = array.squeeze() if array.ndim > 2 else array
    if levels.ndim != 2 or not levels.size:
        raise InputError(f"a mask must have shape [H, W], not {list(array.shape)}")
    return Mask(_instances(_labels(levels, values, most_white)), (levels.shape[1], levels.shape[0]))


def _from_image(image: Image.Image, values: Sequence[int], most_white: float) -> Mask:
    stated = orientation(image)
    image.load()  # which turns a TIFF, and drops its orientation
    instances = _instances(_image_labels(image, values, most_white))
    if turn := TURNS.get(orientation(image)):
        return Mask([one.turned(turn, image.size) for one in instances], turn.size(image.size), is_upright=True)
    return Mask(instances, image.size, stated > 1)


def _image_labels(image: Image.Image, values: Sequence[int], most_white: float) -> np.ndarray:
    lossy = image.format == "JPEG"
    if image.mode == "1" and not values:
        return _labels(np.asarray(image.convert("L")), values, most_white)
    if image.mode in ("1", "L", "F") or image.mode.startswith("I") or (image.mode == "P" and values):
        return _labels(np.asarray(image), values, most_white, lossy)
    pixels = np.asarray(image.convert("RGBA"))
    red, green, blue, alpha = np.moveaxis(pixels, 2, 0)
    visible = alpha > alpha.max() / 2 if alpha.min() < 128 else np.ones(alpha.shape, bool)
    if not visible.any():
        return visible
    brightest, darkest = np.maximum(np.maximum(red, green), blue), np.minimum(np.minimum(red, green), blue)
    is_grey = (brightest - darkest).max() <= _GREY_SPREAD
    colours = (red.astype(np.int32) << 16) | (green.astype(np.int32) << 8) | blue
    if values and is_grey:
        return np.asarray((_labels(brightest, values, most_white, lossy) | np.isin(colours, values)) & visible)
    if values and lossy:
        named = [np.array([value >> 16, value >> 8 & 255, value & 255], np.int32) for value in values]
        return np.asarray(np.any([np.abs(pixels[..., :3] - one).max(2) <= _JPEG_COLOUR_SPREAD for one in named], 0))
    if values:
        return np.asarray(np.isin(colours, values) & visible)
    if image.mode == "P" and _has_background_index(np.asarray(image), brightest * visible, visible, is_grey):
        indices = np.asarray(image)
        return _ids(np.where(indices == _VOID, 0, indices))
    if not visible.all():
        black = visible & (brightest <= _GREY_SPREAD)
        if border_share(black) <= 0.5 or (black == visible).all():
            return _on_clear_layer(colours, visible)
        brightest, colours = brightest * visible, colours * visible
    if is_grey:
        return _labels(brightest, values, most_white, lossy)
    if not lossy and not brightest.min() and flat_share(colours, colours > 0) > _MOST_FLAT_IF_SOFT:
        _check_background(darkest >= 128, most_white)
        return _ids(colours)
    raise InputError(
        "the mask has colours, but is not flat colours on black; save it in grey, or name the object's colours with "
        "--mask-values, each as 65536 R + 256 G + B"
    )


def _on_clear_layer(colours: np.ndarray, visible: np.ndarray) -> np.ndarray:
    """A few flat paints are an instance each, and a cut-out is one."""
    paints = np.unique(colours[visible]).tolist()
    if paints == [0, 0xFFFFFF]:
        raise InputError("the mask has black, white and clear parts; name the object with --mask-values 255 or 0")
    labels = (colours + 1) * visible
    if len(paints) <= _MOST_PAINTS and all(
        flat_share(labels, labels == one + 1) > _MOST_FLAT_IF_SOFT for one in paints
    ):
        return np.asarray(labels)
    return visible


def _has_background_index(indices: np.ndarray, brightest: np.ndarray, visible: np.ndarray, is_grey: bool) -> bool:
    """False if the colours are to be read instead, as when an optimiser has made index 0 some object's."""
    first = indices == 0
    if not first.any() or not brightest[first].any():
        return bool(first.any() and not is_grey)
    if not visible.all() or border_share(brightest == 0) > 0.5 or (is_grey and brightest[~first].any()):
        return False
    # White on black is so usual that only the whole border overrules it.
    if border_share(first) == 1 or (not is_grey and border_share(first) > 0.5):
        return not (is_grey and first.all())
    raise InputError("the palette's background is not clear; name the object's indices with --mask-values")


def _check_background(white: np.ndarray, most_white: float) -> np.ndarray:
    if border_share(white) > most_white and not white.all():
        raise UnclearBackground(
            "most of the mask's border is white, which may be the background; give --mask-values 0 if the object is "
            "black, or 255 if it is white"
        )
    return white


def _ids(labels: np.ndarray) -> np.ndarray:
    present = np.unique(labels).tolist()
    if len(present) > 3 and 2 * count_regions(labels) < len(present) - 1:
        raise InputError(
            f"most of the mask's {len(present)} values lie only along edges, as after smoothing or resizing; save ids "
            "with hard edges, or one object in grey"
        )
    if is_trimap(labels, present):
        raise InputError(
            f"the mask holds the values {listed(present, 8)}, one as a band around another, like a trimap; "
            "name the object's with --mask-values"
        )
    return labels


def _labels(levels: np.ndarray, values: Sequence[int], most_white: float, lossy: bool = False) -> np.ndarray:
    """A number for each instance, and 0 elsewhere."""
    if levels.dtype == bool:
        return levels > 0 if not values else np.isin(levels * 255, values) | np.isin(levels * 1, values)
    if values:
        return snaps_to(levels, values) if lossy else np.isin(levels, values)
    least, most = float(levels.min()), float(levels.max())
    if not least >= 0:
        raise InputError(f"the mask's values run from {least:g} to {most:g}; expected 0 for the background, and more")
    if 0 < most <= 0.5:
        raise InputError(
            f"the mask's values reach only {most:g}, and floats are cut at 0.5; scale it to 0..1 or to ids"
        )
    if most <= 1:
        return levels > 0.5
    if least == most == 255:
        return levels > 0
    between = (levels > least) & (levels < most)
    if not least and not between.any():
        return _check_background(levels > 0, most_white) if most >= 128 else levels > 0
    present = np.unique(levels).tolist()
    may_be_soft = len(present) > 3 or (most == 255 and not 64 <= present[1] < 192)  # and not a trimap's thin band
    if lossy and has_middle_regions(levels):
        raise InputError(
            "the mask is a JPEG with several flat levels; save ids as PNG, or name some with --mask-values"
        )
    is_soft = (
        lossy or (may_be_soft and flat_share(levels, between) < _MOST_FLAT_IF_SOFT) or rises_gradually(levels, present)
    )
    if is_soft and most >= 128 and least < most / 8:
        return _check_background(levels > most / 2, most_white)
    has_void = most == _VOID and levels.dtype in (np.uint8, np.int64)  # loaders turn VOC masks into long tensors
    if not least and not is_soft and (not has_void or present[-2] <= _MOST_IDS_BESIDE_VOID):
        return _ids(np.where(levels == _VOID, 0, levels) if has_void else levels)
    example = " (1,3 for the Oxford pets' trimaps)" if set(present) <= {1, 2, 3} else ""
    raise InputError(
        f"the mask holds the values {listed(present, 8)}, and which of them are the object is not clear; "
        f"name those with --mask-values{example}"
    )


def _instances(labels: np.ndarray) -> list[Instance]:
    if labels.dtype == bool:
        return [one] if (one := Instance.of(labels)) else []
    ids = np.unique(labels)
    if len(ids) > MOST_INSTANCES + 1:
        raise InputError(f"the mask has {len(ids) - 1:,} instances, over the limit of {MOST_INSTANCES:,}")
    numbers = np.searchsorted(ids, labels) + int(ids[0] != 0)
    return [
        Instance(Box(columns.start, rows.start, columns.stop, rows.stop), numbers[rows, columns] == number)
        for number, (rows, columns) in enumerate(scipy.ndimage.find_objects(numbers), 1)
    ]
