"""Scores for the toy shapes that use no network: `python -m tests.objects.toy_scores RUN DATA`."""

import sys
from pathlib import Path

import numpy as np
from scipy import ndimage

import hitfast
from hitfast.data.instances import union
from hitfast.data.toy import BACKGROUNDS

COATS = {"circle": [(238, 222, 180), (130, 78, 36)], "triangle": [(245, 140, 25), (20, 16, 12)]}


def has_shape(mask, name):
    """An IoU of at least 0.85 with the ideal shape in the square around the mask."""
    side = max(mask.shape)
    mask = np.pad(mask, [((side - n) // 2, (side - n + 1) // 2) for n in mask.shape])
    x, y = np.meshgrid(*[(np.arange(side) + 0.5) / side * 2 - 1] * 2)
    ideal = np.hypot(x, y) < 1 if name == "circle" else 2 * abs(x) < y + 1
    return (mask & ideal).sum() / (mask | ideal).sum() >= 0.85


def has_texture(pixels, mask, name):
    """Blends of the coat's two colours, at least a tenth near each, in bands for a tiger and not for a giraffe."""
    inner, (light, dark) = ndimage.binary_erosion(mask), np.array(COATS[name], float)
    if inner.sum() < 20:
        return False
    darkness = ((pixels - light) @ (dark - light) / np.square(dark - light).sum()).clip(0, 1)
    off_colour = np.linalg.norm(pixels - light - darkness[..., None] * (dark - light), axis=2)[inner]
    down, across = (np.abs(slope)[inner].mean() for slope in np.gradient(darkness))
    contrast = min((darkness[inner] < 1 / 3).mean(), (darkness[inner] > 2 / 3).mean())
    return off_colour.mean() < 20 and contrast >= 0.1 and (down > 1.6 * across) == (name == "triangle")


def score(model, folder, source, target):
    rows = []
    for image in sorted((folder / source / "images").iterdir()):
        scene = model.read(image, folder / source / "masks" / image.name)
        result = model.render(scene, *model.direction(target))
        pixels, (new,) = np.asarray(result.picture).astype(float), result.instances
        shape = bool(new) and has_shape(new.mask, target)
        texture = bool(new) and has_texture(pixels[new.box.slices], new.mask, target)
        uncovered = union(scene.instances, scene.frame) & ~union([new] if new else [], scene.frame)
        rows.append((shape, texture, shape and texture, np.abs(pixels[uncovered] - BACKGROUNDS[source]).max(initial=0)))
    shares, worst = np.mean(rows, 0)[:3], np.max(rows, 0)[3]
    return dict(
        zip(("shape", "texture", "both", "worst background"), [*shares.round(3).tolist(), int(worst)], strict=True)
    )


if __name__ == "__main__":
    trained = hitfast.load(sys.argv[1])
    for direction in ("circle", "triangle"), ("triangle", "circle"):
        print(" to ".join(direction), score(trained, Path(sys.argv[2], "test"), *direction))
