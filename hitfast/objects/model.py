"""The trained model: what `hitfast.load` and `ObjectTrainer.fit` return. Each method is a subclass."""

import dataclasses
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from hitfast.data.catalog import Location
from hitfast.data.images import ImageLike
from hitfast.data.instances import Instance
from hitfast.data.masked import find_class
from hitfast.data.masks import parse_values
from hitfast.data.scenes import MaskLike, Scene, read_scene
from hitfast.errors import InputError, listed
from hitfast.objects import compositing
from hitfast.objects.batches import Example
from hitfast.objects.compositing import Translation
from hitfast.objects.config import ObjectConfig
from hitfast.objects.inpainting import Inpainter, with_fringe
from hitfast.objects.step import Step, Tools
from hitfast.objects.windows import Crops, Window, cut
from hitfast.training import storage
from hitfast.training.devices import choose_dtype

if TYPE_CHECKING:
    from hitfast.objects.evaluation import ObjectReport

_PIXELS_A_PASS = 2**19

Masks = Sequence[MaskLike] | MaskLike


class ObjectModel(nn.Module, ABC):
    """Turns the masked objects of a photograph into another of `classes`.

    Attributes:
        fills: by class, the share of the networks' square that an instance's longer side takes.
    """

    most_classes: ClassVar[int | None] = 2

    def __init__(self, config: ObjectConfig, classes: Sequence[str], fills: Sequence[float]) -> None:
        super().__init__()
        self.config, self.classes, self.fills = config, list(classes), list(fills)
        self.inpainters = nn.ModuleList(Inpainter(config.inpainter_width) for _ in classes)

    @staticmethod
    @abstractmethod
    def configure(settings: Mapping[str, Any], device_type: str) -> ObjectConfig:
        """The recipe that `settings` names, for this method and kind of device, with `settings` on top."""

    @abstractmethod
    def forward(self, cutouts: Tensor, source: int, target: int) -> Tensor:
        """Cutouts [N, 4, size, size] of one class to those of another: colours times the mask, and the mask."""

    @abstractmethod
    def training_step(self, tools: Tools) -> Step:
        """The update of all networks but the inpainters. The model is on its device."""

    def training_crop(self, scene: Scene, instance: Instance, label: int) -> Example:
        return Example(cut(scene, instance, self.fills[label], self.config.size)[1])

    def redrawn(
        self, instances: Sequence[Instance], windows: Sequence[Window], crops: Crops, source: int, target: int
    ) -> Tensor:
        """The cutouts that replace some instances."""
        return self(crops.cutouts(), source, target)

    def translate(
        self,
        image: ImageLike,
        masks: Masks,
        to: str,
        *,
        source: str | None = None,
        mask_values: str | Sequence[int] | None = None,
    ) -> list[Image.Image]:
        """A list of one picture, of the image's own size. Outside the old and new masks its pixels are the image's.

        Args:
            image: a path, PIL image, array or tensor.
            masks: any number of the same, each with one instance or with several as ids; or an [N, H, W] stack.
            to: the class to turn every instance into.
            source: the class that they have. With two classes it is the other one.
            mask_values: the values that mark the object, where a mask does not make that clear, as in a trimap.
        """
        return [self.render(*self._request(image, masks, to, source=source, mask_values=mask_values)).picture]

    def read(self, image: ImageLike, masks: Masks, mask_values: str | Sequence[int] | None = None) -> Scene:
        is_stack = isinstance(masks, np.ndarray | Tensor) and masks.ndim > 2 and masks.shape[-1] > 4
        several: Any = list(masks) if is_stack or isinstance(masks, list | tuple) else [masks]  # type: ignore[arg-type]
        return read_scene(image, several, parse_values(mask_values))

    def direction(self, to: str, source: str | None = None) -> tuple[int, int]:
        """The numbers of the source's and the target's class."""
        target = self._label(to)
        if source is None and len(self.classes) > 2:
            raise InputError(f"name the class that the objects have, with --from: one of {listed(self.classes)}")
        label = 1 - target if source is None else self._label(source)
        if label == target:
            raise InputError(f"the objects are of the class {to!r} already")
        return label, target

    @torch.no_grad()
    def render(self, scene: Scene, source: int, target: int) -> Translation:
        """`translate`, with the inpainted background and the new masks too."""
        pixels, drawn = np.array(scene.picture), list[tuple[Window, np.ndarray]]()
        count = max(1, _PIXELS_A_PASS // self.config.size**2)
        for start in range(0, len(scene.instances), count):
            instances = scene.instances[start : start + count]
            windows, crops = self.crops(scene, instances, source)
            backgrounds = self.inpainters[source](crops.colours, with_fringe(crops.hidden))
            for instance, window, background in zip(instances, windows, _on_host(backgrounds), strict=True):
                compositing.erase(pixels, instance, window, background)
            drawn += zip(windows, _on_host(self.redrawn(instances, windows, crops, source, target)), strict=True)
        background, new = compositing.to_picture(pixels.copy(), scene.picture), {}
        # What stands lower in a photograph is usually nearer, and so is drawn later.
        for i in sorted(range(len(drawn)), key=lambda i: scene.instances[i].box.bottom):
            new[i] = compositing.paste(pixels, *drawn[i])
        picture = compositing.to_picture(pixels, scene.picture)
        return Translation(scene, background, picture, [new[i] for i in range(len(drawn))])

    def crops(self, scene: Scene, instances: Sequence[Instance], label: int) -> tuple[Sequence[Window], Crops]:
        """The windows around instances of a class, and what the networks see of them."""
        windows, pixels = zip(*(cut(scene, one, self.fills[label], self.config.size) for one in instances), strict=True)
        dtype = choose_dtype(self.config.precision, self.device)
        return windows, Crops.of(torch.from_numpy(np.stack(pixels)).to(self.device), dtype)

    def own_scores(self, scene: Scene, source: int, target: int) -> list[dict[str, float]]:
        """For each instance, any scores that only this method has."""
        return []

    def evaluate(self, data: Location, **options: Any) -> "ObjectReport":
        """Score translations of `data`'s held-out objects. The options are those of `hitfast.ObjectEvaluator`."""
        from hitfast.objects.evaluation import ObjectEvaluator  # timm takes seconds to import

        return ObjectEvaluator(self, data, **options)(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the one file that `hitfast.load` needs."""
        facts = {"settings": dataclasses.asdict(self.config), "classes": self.classes, "fills": self.fills}
        storage.write_tensors(Path(path).expanduser(), "model", {"model": "objects", **facts}, self.state_dict())

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def _request(
        self, image: ImageLike, masks: Masks, to: str, *, source: str | None = None, mask_values: Any = None
    ) -> tuple[Scene, int, int]:
        return self.read(image, masks, mask_values), *self.direction(to, source)

    def _label(self, name: str) -> int:
        if (found := find_class(name, self.classes)) is None:
            raise InputError(f"the model has no class {name!r}; choose from {listed(self.classes)}")
        return self.classes.index(found)


def _on_host(images: Tensor) -> np.ndarray:
    return images.float().contiguous().cpu().numpy()
