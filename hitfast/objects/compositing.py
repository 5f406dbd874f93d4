"""Putting networks' squares into a photograph. Nothing here writes a pixel outside an old or a new mask."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from hitfast.data.instances import Box, Instance, union
from hitfast.data.scenes import Scene
from hitfast.objects.windows import Window

_EDGE_RAMP = 4.0  # a new instance starts where its mask passes a half, and is opaque from three quarters


class Translation(NamedTuple):
    source: Scene
    background: Image.Image
    """The photograph with the old instances inpainted."""
    picture: Image.Image
    instances: list[Instance | None]
    """What each old instance has become. None if the network drew nothing."""

    def changed(self) -> np.ndarray:
        """[H, W] booleans: the old and the new masks. Every other pixel of `picture` is the source's."""
        return union([*self.source.instances, *filter(None, self.instances)], self.source.frame)


def erase(pixels: np.ndarray, instance: Instance, window: Window, background: np.ndarray) -> None:
    """Fill an instance's mask from the [3, S, S] inpainting of its window."""
    box, mask = instance
    for channel, plane in zip(_channels(pixels, box), background, strict=True):
        channel[mask] = _to_levels(window.put(plane, box)[mask]).round()


def paste(pixels: np.ndarray, window: Window, cutout: np.ndarray) -> Instance | None:
    """Draw a [4, S, S] cutout into its window, and return its mask."""
    coverage = window.put(cutout[3], window.region)
    if not (instance := Instance.of(coverage > 0.5, *window.region[:2])):
        return None
    box, mask = instance
    coverage = coverage[box.within(window.region).slices][mask]
    opacity = np.minimum((coverage - 0.5) * _EDGE_RAMP, 1)
    for channel, plane in zip(_channels(pixels, box), cutout[:3], strict=True):
        colours, under = _to_levels(window.put(plane, box)[mask] / coverage), channel[mask]
        channel[mask] = (under + opacity * (colours - under)).round()
    return instance


def to_picture(pixels: np.ndarray, like: Image.Image) -> Image.Image:
    """With the colour profile of `like`, so that equal pixels also look equal."""
    picture, profile = Image.fromarray(pixels), like.info.get("icc_profile") or b""
    if profile[16:20] == b"RGB ":  # the header's colour space; a grey or CMYK original has been converted
        picture.info["icc_profile"] = profile
    return picture


def _channels(pixels: np.ndarray, part: Box) -> np.ndarray:
    """[3, H, W] views. NumPy applies a mask several times as fast where it has the array's whole shape."""
    return np.moveaxis(pixels[part.slices], 2, 0)


def _to_levels(colours: np.ndarray) -> np.ndarray:
    return (colours * 127.5 + 127.5).clip(0, 255)
