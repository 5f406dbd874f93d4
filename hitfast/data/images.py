"""The one decoding rule: any image, as people have it, becomes upright 8-bit RGB."""

import os
from typing import NamedTuple

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from hitfast.errors import InputError

ImageLike = str | os.PathLike[str] | Image.Image | np.ndarray | Tensor
ValueRange = tuple[float, float]

_BACKGROUND = "white"
_TURNS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_RANGE_SLACK = 0.05  # resampling overshoots a little


class Decoded(NamedTuple):
    image: Image.Image
    full_size: tuple[int, int]
    """Width and height of the upright original; `image` may be smaller."""


def decode(source: ImageLike, *, at_least: int | None = None, value_range: ValueRange | None = None) -> Decoded:
    """With `at_least`, a large JPEG is decoded at a fraction of its size that keeps so long a short side."""
    if isinstance(source, np.ndarray | Tensor):
        source = _from_array(source, value_range)
    if isinstance(source, Image.Image):
        image = _upright_rgb(source)
        return Decoded(image, image.size)
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"an image must be a path, a PIL image, an array or a tensor, not {type(source).__name__}")
    try:
        with Image.open(source) as file:
            stored = file.size
            if at_least and file.format in ("JPEG", "MPO"):
                file.draft(None, (2 * at_least, 2 * at_least))  # twice over: the last halving is then antialiased
                sideways = _orientation(file) in (5, 6, 7, 8)
                return Decoded(_upright_rgb(file), (stored[1], stored[0]) if sideways else stored)
            image = _upright_rgb(file)
            return Decoded(image, image.size)
    except UnidentifiedImageError as error:
        raise InputError(f"cannot read {source}: it is not an image in a format that Pillow knows") from error
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read {source}: {getattr(error, 'strerror', None) or error}") from error


def square(source: ImageLike, size: int, value_range: ValueRange | None = None) -> Tensor:
    """What training sees: the short side resized to `size`, the centre cropped. [size, size, 3] uint8."""
    image = decode(source, at_least=size, value_range=value_range).image
    return to_pixels(ImageOps.fit(image, (size, size), Image.Resampling.BICUBIC))


def to_pixels(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(image))


def from_pixels(pixels: Tensor) -> Tensor:
    """[N, H, W, 3] uint8 to channels-last [N, 3, H, W] float32 in [-1, 1]."""
    return (pixels / 127.5 - 1).permute(0, 3, 1, 2)


def to_images(batch: Tensor) -> list[Image.Image]:
    """[N, 3, H, W] in [-1, 1] to pictures."""
    pixels = (batch.detach().float() * 127.5 + 127.5).round().clamp(0, 255).byte().permute(0, 2, 3, 1)
    return [Image.fromarray(one) for one in pixels.cpu().numpy()]


def _upright_rgb(image: Image.Image) -> Image.Image:
    if 0 in image.size:
        raise InputError("the image has no pixels")
    image.load()  # which turns a TIFF, and drops its orientation
    # Not ImageOps.exif_transpose: it writes the other tags back, and fails on the malformed ones that cameras leave.
    if (turn := _TURNS.get(_orientation(image))) is not None:
        image = image.transpose(turn)
    if image.mode.startswith(("I", "F")):
        image = _narrowed_grey(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, _BACKGROUND), image.convert("RGBA"))
    return image.convert("RGB")


def _orientation(image: Image.Image) -> int:
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def _narrowed_grey(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips 16-bit grey to white."""
    values = np.asarray(image)
    grey = Image.fromarray(_to_bytes(values, None if image.mode == "F" else (0, 65535)))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey


def _from_array(array: np.ndarray | Tensor, value_range: ValueRange | None) -> Image.Image:
    shape, channels_first = tuple(array.shape), isinstance(array, Tensor)
    if isinstance(array, Tensor):
        array = (array.detach().float() if array.is_floating_point() else array).cpu().numpy()
    if array.ndim == 4 and len(array) == 1:
        array = array[0]
    if array.ndim == 2:
        array, channels_first = array[..., None], False
    axes = (0, 2) if channels_first else (2, 0)  # where both would fit, each library's own habit decides
    axis = next((axis for axis in axes if array.ndim == 3 and array.shape[axis] in (1, 3, 4)), None)
    if axis is None or array.size == 0:
        raise InputError(f"an image must have shape [H, W], [H, W, C] or [C, H, W] with C = 1, 3 or 4, not {shape}")
    pixels = _to_bytes(np.moveaxis(array, axis, 2), value_range)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _to_bytes(values: np.ndarray, value_range: ValueRange | None) -> np.ndarray:
    if value_range is None and values.dtype == np.uint8:
        return values
    least, most = float(values.min()), float(values.max())
    if value_range is not None:
        low, high = value_range
    elif values.dtype.kind in "fb":
        low, high = (-1 if least < -_RANGE_SLACK else 0), 1
    else:
        low, high = 0, (65535 if values.dtype == np.uint16 else 255)
    slack = _RANGE_SLACK * (high - low)
    if not low - slack <= least <= most <= high + slack:
        raise InputError(f"the image's values run from {least:g} to {most:g}; expected {low:g} to {high:g}")
    return ((values.astype(np.float32) - low) * (255 / (high - low))).round().clip(0, 255).astype(np.uint8)
