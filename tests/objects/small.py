"""Masked data and settings small enough to train on in a test."""

import numpy as np
import torch

from hitfast import ObjectTrainer
from hitfast.data.toy import draw_shapes
from hitfast.objects.cycle import CycleModel

_SMALL = {"batch_size": 2, "width": 8, "blocks": 1, "discriminator_width": 4, "inpainter_width": 4}
FAST = _SMALL | {"size": 32, "feature_width": 8, "backbone": "none", "r1_every": 2}
PAPER = _SMALL | {"size": 48, "recipe": "paper"}


def shapes(folder, train=3, test=2):
    if not folder.exists():
        draw_shapes(folder, train, test, size=32)
    return folder


def trainer(out, recipe=FAST, data=None, **settings):
    return ObjectTrainer(data or shapes(out.parent / "shapes"), out, **{"device": "cpu", **recipe, **settings})


class Copying(CycleModel):
    """Draws each cutout as it came, so that a test knows what must come out."""

    def __init__(self, fills=(0.75, 0.75), size=64):
        torch.manual_seed(0)
        super().__init__(self.configure(FAST | {"size": size}, "cpu"), ["cat", "dog"], fills)

    def forward(self, cutouts, source, target):
        return cutouts


def rectangle(size, left, top, right, bottom):
    mask = np.zeros(size[::-1], bool)
    mask[top:bottom, left:right] = True
    return mask
