"""A small category tree that is drawn, not downloaded."""

import math
import random
from pathlib import Path

from PIL import Image, ImageDraw

_CORNERS = {"circle": 48, "square": 4, "triangle": 3}
# Every shape comes in every colour, so that colour alone does not tell the branches apart.
_COLOURS = {"blue": (70, 140, 250), "orange": (250, 150, 40)}
_SUPERSAMPLING = 4


def draw_tree(folder: Path, per_leaf: int = 200, size: int = 64, seed: int = 0) -> None:
    """Write `shape/colour/*.png`. Place and size vary within a category, so a translation has something to keep."""
    rng = random.Random(seed)
    for shape, corners in _CORNERS.items():
        for name, colour in _COLOURS.items():
            leaf = folder / shape / name
            leaf.mkdir(parents=True)
            for i in range(per_leaf):
                _draw_shape(corners, colour, size, rng).save(leaf / f"{i:04d}.png")


def _draw_shape(corners: int, colour: tuple[int, int, int], size: int, rng: random.Random) -> Image.Image:
    side = size * _SUPERSAMPLING
    # The circumradius that gives every shape the same area.
    radius = rng.uniform(0.17, 0.23) * side * math.sqrt(2 * math.pi / (corners * math.sin(2 * math.pi / corners)))
    centre = (rng.uniform(0.33, 0.67) * side, rng.uniform(0.36, 0.7) * side)
    grey, brightness = rng.randint(25, 60), rng.uniform(0.85, 1.0)
    image = Image.new("RGB", (side, side), (grey, grey, grey + 8))
    fill = tuple(round(channel * brightness) for channel in colour)
    ImageDraw.Draw(image).regular_polygon((centre, radius), corners, fill=fill)
    return image.reduce(_SUPERSAMPLING)
