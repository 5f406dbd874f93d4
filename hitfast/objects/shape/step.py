"""One step of the `shape` method. The two models share no gradient, so a GPU runs their updates side by side."""

import numpy as np
import torch
from torch import nn

from hitfast.objects.shape.colour import ColourStep
from hitfast.objects.shape.config import ShapeConfig
from hitfast.objects.shape.outline_step import OutlineStep
from hitfast.objects.shape.transformer import ShapeTransformer
from hitfast.objects.step import Step, Terms, Tools
from hitfast.objects.windows import Crops


class ShapeStep(Step):
    def __init__(
        self, transformer: ShapeTransformer, painters: nn.ModuleList, config: ShapeConfig, tools: Tools
    ) -> None:
        by_class = [torch.from_numpy(np.stack(points)) for points in tools.batches.examples.extras]
        self._outlines = OutlineStep(config, transformer, by_class, tools.rng, tools.dtype)
        self._colours = ColourStep(painters, config, tools)
        self.state = self._outlines.state | self._colours.state

    def __call__(self, crops: Crops, with_r1: bool) -> Terms:
        # Outlines have their own batch size, so they sit out all but the last batch of an accumulated step.
        losses = {} if self._outlines.adam.pool.holding else self._outlines()
        return losses | self._colours(crops.cutouts(), with_r1)
