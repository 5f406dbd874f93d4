"""Stretched and leaning shapes, and scores that judge an outline by geometry alone.

`python -m tests.objects.toy_outlines FOLDER STEPS [MOST_DEGREES]` draws a set in FOLDER, trains on it and scores.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from hitfast import ObjectTrainer
from hitfast.objects.shape.outlines import Outline

CORNERS = {"ellipse": 64, "triangle": 3, "box": 4}
COLOURS = {"ellipse": (240, 200, 40), "triangle": (40, 200, 90), "box": (220, 60, 200)}
BACKGROUND = 30, 40, 90
SIDE = 96


def shape_mask(kind, elongation=1.0, angle=0.0):
    """A regular shape, stretched along the axis through a corner (a box: along a side), and then turned."""
    turns = 2 * np.pi * (np.arange(CORNERS[kind]) + (kind == "box") / 2) / CORNERS[kind]
    corners = (np.cos(turns) + 1j * np.sin(turns) / elongation) * np.exp(1j * angle) * 0.45 * SIDE
    return Outline.through(np.stack([corners.real, corners.imag], 1) + SIDE / 2).mask((SIDE, SIDE))


def masks(kind, count, seed, most_degrees=60):
    """Stretched 1.2 to 2.5 times, and leaning up to `most_degrees` from upright."""
    rng = np.random.default_rng([seed, CORNERS[kind]])
    poses = zip(rng.uniform(1.2, 2.5, count), rng.uniform(-most_degrees, most_degrees, count), strict=True)
    return [shape_mask(kind, elongation, np.radians(lean - 90)) for elongation, lean in poses]


def outlines(kind, count, seed, most_degrees=60):
    return torch.from_numpy(np.stack([Outline.trace(mask).points for mask in masks(kind, count, seed, most_degrees)]))


def write_set(folder, count, most_degrees=60):
    for kind, colour in COLOURS.items():
        for i, mask in enumerate(masks(kind, count, 0, most_degrees)):
            mask = np.pad(mask, SIDE // 6)
            for part, pixels in ("images", np.where(mask[..., None], colour, BACKGROUND)), ("masks", mask * 255):
                (folder / kind / part).mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels.astype(np.uint8)).save(folder / kind / part / f"{i}.png")
    return folder


def translator(transformer, kinds):
    @torch.no_grad()
    def translate(points, kind):
        new = transformer(points, torch.eye(len(kinds))[kinds.index(kind)].expand(len(points), -1))
        return torch.from_numpy(np.stack([Outline.through(ring).points for ring in new.numpy()]))

    return translate


def filled(points):
    return Outline(np.asarray(points), (SIDE / 2, SIDE / 2), 0.4 * SIDE).mask((SIDE, SIDE))


def iou(a, b):
    return (a & b).sum() / (a | b).sum()


def _spread(mask):
    pixels = np.argwhere(mask)[:, ::-1]
    return pixels - pixels.mean(0), *np.linalg.eigh(np.cov(pixels.T))


def pose(mask):
    """The elongation, and the long axis's angle."""
    _, variances, axes = _spread(mask)
    return np.sqrt(variances[1] / variances[0]), np.arctan2(axes[1, 1], axes[0, 1])


def _symmetries(mask):
    """How three-fold and how four-fold a shape is once its stretch is undone."""
    pixels, variances, axes = _spread(mask)
    z = (pixels @ axes / np.sqrt(variances)) @ [1, 1j]
    return np.array([abs((z**k).mean()) / (abs(z) ** k).mean() for k in (3, 4)])


_PROTOTYPES = {kind: _symmetries(shape_mask(kind)) for kind in CORNERS}


def kind_of(mask):
    found = _symmetries(mask)
    return min(_PROTOTYPES, key=lambda kind: np.linalg.norm(found - _PROTOTYPES[kind]))


def scores(translate, held_out):
    """`translate(outlines, kind)` on every pair of the kinds in `held_out`: each score's worst figure."""
    pairs = [_pair_scores(translate, held_out[a], a, b) for a in held_out for b in held_out if a != b]
    return {name: (max if name == "degrees_off" else min)(float(pair[name]) for pair in pairs) for name in pairs[0]}


def _pair_scores(translate, sources, source_kind, target_kind):
    translations = translate(sources, target_kind)
    before, after, back = (
        [filled(p) for p in x] for x in (sources, translations, translate(translations, source_kind))
    )
    (elongations, angles), (new_elongations, new_angles) = (np.array([pose(m) for m in x]).T for x in (before, after))
    apart = np.abs((new_angles - angles + np.pi / 2) % np.pi - np.pi / 2)
    return {
        "as_target": np.mean([kind_of(mask) == target_kind for mask in after]),
        "back_iou": np.mean(list(map(iou, before, back))),
        "elongation_correlation": np.corrcoef(elongations, new_elongations)[0, 1],
        "degrees_off": np.degrees(apart[elongations > 1.3].mean()),  # a rounder shape has no axis to speak of
    }


if __name__ == "__main__":
    home, steps, degrees = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]) if sys.argv[3:] else 60
    trainer = ObjectTrainer(write_set(home / "data", 260, degrees), home / "run", method="shape", device="cpu")
    model, unseen = trainer.fit(steps=steps), {kind: outlines(kind, 200, 1, degrees) for kind in CORNERS}
    print(f"{trainer.seconds:.0f} s", scores(translator(model.transformer, model.classes), unseen))
