"""The one decoding rule: any image, as people have it, becomes upright 8-bit RGB."""

import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Union, cast

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from hitfast.data.turns import TURNS, Edges
from hitfast.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor  # checking files needs no torch, which takes seconds to import

ImageLike = Union[str, os.PathLike[str], Image.Image, np.ndarray, "Tensor"]
ValueRange = tuple[float, float]

MAX_PIXELS = 250_000_000
_BACKGROUND = "white"
_ORIENTATION_HOLDERS = "exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp"
_RANGE_SLACK = 0.05  # resampling overshoots a little
_LARGE_PIXELS = 32_000_000
_one_large_image = threading.Lock()  # so that memory does not grow with the number of threads


class Decoded(NamedTuple):
    image: Image.Image
    full_size: tuple[int, int]
    """Width and height of the upright original; `image` may be smaller."""
    extent: Edges
    """Of the original in `image`, whose sides were rounded up if it was reduced."""

    def resized(self, size: tuple[int, int]) -> Image.Image:
        return self.image.resize(size, Image.Resampling.BICUBIC, self.extent, reducing_gap=3)


class _PixelLimit:
    """Pillow has one limit for the process, below a phone's largest photographs. It is ours only while we decode."""

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        warnings.filterwarnings("ignore", f".* limit of {MAX_PIXELS} pixels", Image.DecompressionBombWarning)

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._usual, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                Image.MAX_IMAGE_PIXELS = self._usual


_pixel_limit = _PixelLimit()
if _READS_HEIC := bool(find_spec("pillow_heif")):
    import_module("pillow_heif").register_heif_opener()


def decode(source: ImageLike, *, at_least: int | None = None, value_range: ValueRange | None = None) -> Decoded:
    """With `at_least`, a JPEG or a very large file comes at a fraction of its size that keeps so long a short side."""
    if (array := as_array(source)) is not None:
        source = _from_array(array, value_range, channels_first=array is not source)
    if isinstance(source, Image.Image):
        image = _upright_rgb(source)
        return Decoded(image, image.size, (0, 0, *image.size))
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"an image must be a path, a PIL image, an array or a tensor, not {type(source).__name__}")
    with opened(source) as file:
        stored = file.size
        drafted = at_least and file.draft(None, (2 * at_least, 2 * at_least))  # twice over, to antialias the rest
        large = file.width * file.height > _LARGE_PIXELS
        with _one_large_image if large else nullcontext():
            image = _upright_rgb(file)
            full_size = image.size
            extent: tuple[float, ...] = (0, 0, *image.size)
            if drafted:
                turn, box = TURNS.get(orientation(file)), drafted[1]
                full_size, extent = (turn.size(stored), turn.edges(box, file.size)) if turn else (stored, box)
            if large and at_least:
                factor = max(1, min(image.size) // (4 * at_least))
                image, extent = image.reduce(factor), tuple(edge / factor for edge in extent)
        return Decoded(image, full_size, cast(Edges, extent))


@contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[Image.Image]:
    """The file with only its header read. Whatever goes wrong with it, here or in the block, is an `InputError`."""
    path = os.path.expanduser(path)  # noqa: PTH111 (Path's raises for a name such as ~copy.jpg)
    too_large = f"over the limit of {MAX_PIXELS // 10**6} megapixels"
    try:
        with _pixel_limit, Image.open(path) as file:
            if file.width * file.height > MAX_PIXELS:
                raise ValueError(f"{file.width}x{file.height} is {too_large}")
            yield file
    except UnidentifiedImageError as error:
        cause = "it is not an image in a format that Pillow knows" if Path(path).stat().st_size else "it is empty"
        if not _READS_HEIC and Path(path).suffix.lower() in (".heic", ".heif"):
            cause = "HEIC needs hitfast's heic extra; run pip install pillow-heif"
        raise InputError(f"cannot read {path}: {cause}") from error
    except Image.DecompressionBombError as error:
        raise InputError(f"cannot read {path}: it is {too_large}") from error
    except InputError as error:
        raise type(error)(f"cannot read {path}: {error}") from error
    except Exception as error:  # on damaged files, Pillow's plug-ins raise nearly every kind
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def square(source: ImageLike, size: int, value_range: ValueRange | None = None) -> "Tensor":
    """What training sees: the short side resized to `size`, the centre cropped. [size, size, 3] uint8."""
    image, _, (left, top, right, bottom) = decode(source, at_least=size, value_range=value_range)
    across, down = (max(0, excess) / 2 for excess in (right - left - (bottom - top), bottom - top - (right - left)))
    centre = left + across, top + down, right - across, bottom - down
    return to_pixels(image.resize((size, size), Image.Resampling.BICUBIC, centre))


def as_array(source: Any) -> np.ndarray | None:
    """The values of an array or a tensor. None for anything else."""
    if hasattr(source, "is_floating_point"):
        return (source.detach().float() if source.is_floating_point() else source).cpu().numpy()
    return source if isinstance(source, np.ndarray) else None


def to_pixels(image: Image.Image) -> "Tensor":
    import torch

    return torch.from_numpy(np.array(image))


def from_pixels(pixels: "Tensor") -> "Tensor":
    """[N, H, W, 3] uint8 to channels-last [N, 3, H, W] float32 in [-1, 1]."""
    return (pixels / 127.5 - 1).permute(0, 3, 1, 2)


def to_images(batch: "Tensor") -> list[Image.Image]:
    """[N, 3, H, W] in [-1, 1] to pictures."""
    pixels = (batch.detach().float() * 127.5 + 127.5).round().clamp(0, 255).byte().permute(0, 2, 3, 1)
    return [Image.fromarray(one) for one in pixels.cpu().numpy()]


def _upright_rgb(image: Image.Image) -> Image.Image:
    if 0 in image.size:
        raise InputError("the image has no pixels")
    image.load()  # which turns a TIFF, and drops its orientation
    # Not ImageOps.exif_transpose: it writes the other tags back, and fails on the malformed ones that cameras leave.
    if turn := TURNS.get(orientation(image)):
        image = image.transpose(turn.method)
    if image.mode.startswith(("I", "F")):
        image = _narrowed_grey(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, _BACKGROUND), image.convert("RGBA"))
    image = image.convert("RGB")
    for key in _ORIENTATION_HOLDERS:  # or it would be turned again when it is next read
        image.info.pop(key, None)
    return image


def orientation(image: Image.Image) -> int:
    """By EXIF, from 1 to 8."""
    stated = image.getexif().get(ExifTags.Base.Orientation)
    return int(stated) if stated in TURNS else 1


def _narrowed_grey(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips 16-bit grey to white."""
    values = np.asarray(image)
    grey = Image.fromarray(_to_bytes(values, None if image.mode == "F" else (0, 65535)))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey


def _from_array(array: np.ndarray, value_range: ValueRange | None, channels_first: bool) -> Image.Image:
    shape = array.shape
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
