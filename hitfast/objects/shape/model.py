"""The `shape` method's trained model: mask to outline, outline to outline, outline to colours."""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from hitfast.data.images import ImageLike
from hitfast.data.instances import Instance
from hitfast.data.scenes import Scene
from hitfast.objects.batches import Example
from hitfast.objects.model import Masks, ObjectModel
from hitfast.objects.shape.colour import GRAIN, Painter
from hitfast.objects.shape.config import ShapeConfig, configure
from hitfast.objects.shape.outlines import Outline
from hitfast.objects.shape.stages import draw_stages
from hitfast.objects.shape.step import ShapeStep
from hitfast.objects.step import Step, Tools
from hitfast.objects.windows import Crops, Window, cut

_OUTLINES_A_PASS = 256


class ShapeModel(ObjectModel):
    """Of a source object it sees only the outline. One transformer serves all classes, and each has a painter."""

    config: ShapeConfig
    most_classes = None

    def __init__(self, config: ShapeConfig, classes: Sequence[str], fills: Sequence[float]) -> None:
        super().__init__(config, classes, fills)
        self.transformer = config.transformer(len(classes))
        self.painters = nn.ModuleList(Painter(config) for _ in classes)

    @staticmethod
    def configure(settings: Mapping[str, Any], device_type: str) -> ShapeConfig:
        return configure(settings, device_type)

    def outlines(self, image: ImageLike, masks: Masks, to: str, **options: Any) -> list[Outline]:
        """Each instance's new outline, at its place in the image. The arguments are those of `translate`."""
        return self.render_outlines(*self._request(image, masks, to, **options))

    def stages(self, image: ImageLike, masks: Masks, to: str, **options: Any) -> dict[str, Image.Image]:
        """A picture of each stage of `translate`, by name, in order."""
        return self.render_stages(*self._request(image, masks, to, **options))

    def render_outlines(self, scene: Scene, source: int, target: int) -> list[Outline]:
        return self._reshaped([self.trace(one) for one in scene.instances], source, target)

    def render_stages(self, scene: Scene, source: int, target: int) -> dict[str, Image.Image]:
        old = [self.trace(one) for one in scene.instances]
        return draw_stages(old, self._reshaped(old, source, target), self.render(scene, source, target))

    def own_scores(self, scene: Scene, source: int, target: int) -> list[dict[str, float]]:
        old = [self.trace(one) for one in scene.instances]
        new = self._reshaped(old, source, target)
        trips = zip(old, new, self._reshaped(new, target, source), strict=True)
        return [{"outline/source_iou": a.iou(b), "outline/back_iou": a.iou(c)} for a, b, c in trips]

    def trace(self, instance: Instance) -> Outline:
        return Outline.trace(instance.mask, self.config.points, instance.box[:2])

    def forward(self, cutouts: Tensor, source: int, target: int) -> Tensor:
        """Outlines are traced on the host, so no gradient reaches `cutouts`."""
        masks, size = (cutouts[:, 3] > 0.5).cpu().numpy(), self.config.size
        present, coverages = masks.any((1, 2)), np.zeros(masks.shape, np.uint8)
        new = self._reshaped([Outline.trace(mask, self.config.points) for mask in masks[present]], source, target)
        for row, outline in zip(np.flatnonzero(present), new, strict=True):
            coverages[row] = outline.coverage((size, size))
        return self._painted(coverages, masks, target, cutouts.dtype)

    def redrawn(
        self, instances: Sequence[Instance], windows: Sequence[Window], crops: Crops, source: int, target: int
    ) -> Tensor:
        new = self._reshaped([self.trace(one) for one in instances], source, target)
        coverages = np.stack(list(map(_filled, new, windows)))
        return self._painted(coverages, (one.mask for one in instances), target, crops.colours.dtype)

    def training_crop(self, scene: Scene, instance: Instance, label: int) -> Example:
        """With the outline in place of the mask, since that is what a painter will be given."""
        (window, crop), outline = cut(scene, instance, self.fills[label], self.config.size), self.trace(instance)
        crop[..., 3] = _filled(outline, window)
        return Example(crop, outline.points)

    def training_step(self, tools: Tools) -> Step:
        return ShapeStep(self.transformer, self.painters, self.config, tools)

    @torch.no_grad()
    def _reshaped(self, outlines: Sequence[Outline], source: int, target: int) -> list[Outline]:
        if not outlines:
            return []
        points = torch.from_numpy(np.stack([outline.points for outline in outlines])).to(self.device)
        flag = torch.eye(len(self.classes), device=self.device)[target]
        new = torch.cat([self.transformer(run, flag.expand(len(run), -1)) for run in points.split(_OUTLINES_A_PASS)])
        growth = self.fills[target] / self.fills[source]
        return [
            Outline(Outline.through(ring).points, old.centre, old.radius * growth)
            for ring, old in zip(new.cpu().numpy(), outlines, strict=True)
        ]

    def _painted(self, coverages: np.ndarray, old: Iterable[np.ndarray], target: int, dtype: torch.dtype) -> Tensor:
        """Each `old` mask seeds a grain, so that objects get different markings and a translation can be repeated."""
        grains = np.stack([np.random.default_rng(zlib.crc32(mask.tobytes())).standard_normal(GRAIN) for mask in old])
        masks = torch.from_numpy(coverages).to(self.device)[:, None] / 255
        return self.painters[target](masks.to(dtype), torch.from_numpy(grains).float().to(self.device))


def _filled(outline: Outline, window: Window) -> np.ndarray:
    """An outline of the photograph, as a window's square shows it."""
    scale = np.divide(window.cell.size, window.region.size)
    corners = (outline.pixels - window.region[:2]) * scale + window.cell[:2]
    return Outline.through(corners).coverage((window.size, window.size))
