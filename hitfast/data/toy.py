"""Small sets that are drawn, not downloaded: a category tree, and shapes with masks."""

import math
import random
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

_CORNERS = {"circle": 48, "square": 4, "triangle": 3}
# Every shape comes in every colour, so that colour alone does not tell the branches apart.
_COLOURS = {"blue": (70, 140, 250), "orange": (250, 150, 40)}
_SUPERSAMPLING = 4

BACKGROUNDS = {"circle": (200, 40, 40), "triangle": (40, 70, 200)}
_GIRAFFE = (238, 222, 180), (130, 78, 36)
_TIGER = (245, 140, 25), (20, 16, 12)
_PATCHES = 5  # across a circle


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


def draw_shapes(folder: Path, train: int = 525, test: int = 225, size: int = 64, seed: int = 0) -> None:
    """Write `split/class/{images,masks}/*.png`: giraffe-patterned circles on red, tiger-striped triangles on blue."""
    rng = np.random.default_rng(seed)
    for split, count in ("train", train), ("test", test):
        for name in BACKGROUNDS:
            for kind in ("images", "masks"):
                (folder / split / name / kind).mkdir(parents=True)
            for i in range(count):
                for kind, image in zip(("images", "masks"), draw_object(name, size, rng), strict=True):
                    image.save(folder / split / name / kind / f"{i:04d}.png")


def draw_object(name: str, size: int, rng: np.random.Generator) -> tuple[Image.Image, Image.Image]:
    """A picture and its mask. The outline is hard, so that the background has one colour."""
    radius = rng.uniform(0.22, 0.34) * size
    centre = rng.uniform(radius + 1, size - radius - 1, 2)
    # Each pixel's place, where the shape's box runs from -1 to 1.
    x, y = np.meshgrid(*((np.arange(size) + 0.5 - middle) / radius for middle in centre))
    if name == "circle":
        inside, (light, dark), darkness = np.hypot(x, y) < 1, _GIRAFFE, _patches(x, y, rng)
    else:
        inside, (light, dark), darkness = (y < 1) & (2 * abs(x) < y + 1), _TIGER, _stripes(x, y, rng)
    coat = np.add(light, np.subtract(dark, light) * (darkness * radius + 0.5).clip(0, 1)[..., None])
    pixels = np.where(inside[..., None], coat, BACKGROUNDS[name]).round().astype(np.uint8)
    return Image.fromarray(pixels), Image.fromarray(inside).convert("L")


def _patches(x: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """How far inside a Voronoi cell of a jittered grid."""
    grid = np.stack(np.meshgrid(*[np.linspace(-1, 1, _PATCHES)] * 2)).reshape(2, -1)
    across, down = grid + rng.uniform(-0.16, 0.16, grid.shape)
    distances = np.sort(np.hypot(x[..., None] - across, y[..., None] - down), 2)
    return (distances[..., 1] - distances[..., 0]) / 2 - 0.045


def _stripes(x: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """How far inside one of some wavy bands."""
    period, slant, phase, wave = rng.uniform((0.38, -0.3, 0, 0), (0.48, 0.3, 1, 2 * np.pi))
    along = (y + slant * x + 0.05 * np.sin(5 * x + wave)) / period + phase
    return (0.18 - abs(along % 1 - 0.5)) * period
