"""Training any object method, on the shared engine."""

import copy
import os
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager, suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageOps
from torch import Tensor

from hitfast.data.catalog import Location, logged_problems
from hitfast.data.datasets import spread
from hitfast.data.files import Findings
from hitfast.data.masked import MaskedSet, map_scenes, read_masked
from hitfast.data.masks import parse_values
from hitfast.data.scenes import Scene
from hitfast.errors import InputError, listed
from hitfast.gan.trainer import GANTrainer
from hitfast.objects.batches import CropBatches, class_fills, read_examples
from hitfast.objects.config import ObjectConfig
from hitfast.objects.inpainting import InpaintingStep
from hitfast.objects.methods import METHODS, configure
from hitfast.objects.model import ObjectModel
from hitfast.objects.step import Tools
from hitfast.training.devices import out_of_memory_remedy, placed
from hitfast.training.optimizer import Average
from hitfast.training.sheets import contact_sheet

_SHEET_ROWS = 6


class ObjectTrainer(GANTrainer[ObjectConfig, ObjectModel]):
    """Trains a model that turns the masked objects of one class into another, and back.

    Args:
        data: a folder of images and masks, or COCO annotations. A resumed run remembers it.
        out: the run folder.
        classes: those of the data to train on; by default all. For `trainA` and `trainB`, names to give them.
        config: a TOML or JSON file of settings.
        device: by default a GPU if there is one.
        compile: run `torch.compile` on the networks, in place of overlapping their ops on a GPU.
        resume: continue the run in `out`, with its settings.
        overwrite: replace the run in `out`.
        **settings: `method`, `recipe`, `size`, `batch_size`, `seed`, `backbone`, `mask_values` or any other of the
            method's settings. They take precedence over `config`. None means the default.
    """

    batches: CropBatches
    kind = "objects"

    def __init__(
        self,
        data: Location | None = None,
        out: str | os.PathLike[str] = "runs/objects",
        *,
        classes: Sequence[str] | None = None,
        config: str | os.PathLike[str] | None = None,
        device: str | torch.device | None = None,
        compile: bool | None = None,
        resume: bool = False,
        overwrite: bool = False,
        **settings: Any,
    ) -> None:
        if settings.get("mask_values") is not None:
            settings["mask_values"] = ",".join(map(str, parse_values(settings["mask_values"])))
        options: dict[str, Any] = {"device": device, "compile": compile, "resume": resume, "overwrite": overwrite}
        super().__init__(out, config, settings, configure, **options)
        if self._resumed:
            data, classes = data or self._resumed["data"], classes or self._resumed["classes"]
        if not isinstance(data, str | os.PathLike):
            raise InputError("give the data to train on: a folder of images and masks, or COCO annotations")
        findings = Findings()
        with logged_problems(findings.problems if self.world.leads else []), self._memory_remedy():
            self.data = self._list(data, classes or (), findings)
            fills = self._resumed["fills"] if self._resumed else class_fills(self.data, self.config)
            with self._seeded():
                self._trained = placed(METHODS[self.config.method](self.config, self.data.classes, fills), self.device)
            examples = read_examples(self.data, self.config, self._trained.training_crop, findings)
            self.batches = CropBatches(examples, self.config, self.device, (self.config.seed, self.world.rank))
            self._build()
        self._previews = [self._preview_scenes(name) for name in self.data.classes]
        facts = {"data": str(Path(data).expanduser().resolve()), "classes": self.data.classes, "fills": fills}
        self._begin({**facts, "images": examples.counts, "backbone_digest": self._backbone_digest})

    def _list(self, data: Location, classes: Sequence[str], findings: Findings) -> MaskedSet:
        found = read_masked(data, [classes] if isinstance(classes, str) else classes, findings, self.config.held_out)
        if self._resumed and found.classes != self._resumed["classes"]:
            raise InputError(f"a resumed run keeps its classes, which are {listed(self._resumed['classes'])}")
        most = METHODS[self.config.method].most_classes
        if not 2 <= len(found.classes) <= (most or len(found.classes)):
            raise InputError(
                f"the method {self.config.method!r} takes {'' if most else 'at least '}two classes, not "
                f"{listed(found.classes)}; name them with --classes"
            )
        return found

    def _build(self) -> None:
        config, model = self.config, self._trained
        with self._seeded():
            backbone = self._load_backbone(config.backbone)
        with self._seeded():
            backbone = placed(backbone, self.device).to(self.dtype) if backbone else None
            tools = Tools(self.batches, backbone, self.rng, self.compiler, self.dtype)
            self._step, self._inpainting = model.training_step(tools), InpaintingStep(model.inpainters, config, tools)
        self.state.update({"model": model, **self._step.state, **self._inpainting.state})
        self._result, self._average = model, None
        if config.ema_rate < 1:
            self._result = copy.deepcopy(model)
            self._average = self.state["average"] = Average(self._result, config.ema_rate)

    def _kind_of_step(self, step: int) -> bool:
        return self.config.with_r1(step)

    def _update(self, kind: Hashable) -> dict[str, Tensor]:
        crops = self.batches.current(self.rng, self.dtype)
        losses = self._step(crops, with_r1=bool(kind)) | self._inpainting(crops)
        if self._average and not self._optimizers()[0].pool.holding:
            self._average.follow(self._trained.parameters())
        return losses

    def _memory_remedy(self) -> AbstractContextManager[None]:
        return out_of_memory_remedy(self.device, "train with a smaller --batch-size or --size")

    def model(self) -> ObjectModel:
        return copy.deepcopy(self._result).requires_grad_(True).eval()

    def _save_model(self, path: Path) -> None:
        self._result.save(path)

    def _preview_scenes(self, name: str) -> list[Scene]:
        """Held out if there are any that can be read."""
        values, side = parse_values(self.config.mask_values), 3 * self.config.size
        for held_out in (True, False):
            photos = [photo for photo in self.data.side(held_out) if photo.category == name]
            chosen = [photos[i] for i in spread(len(photos), _SHEET_ROWS)]
            with suppress(InputError):
                read = map_scenes(lambda _, scene: scene.reduced(side), chosen, values, Findings(), sampled=True)
                if scenes := list(read):
                    return scenes
        return []

    def sample_sheet(self) -> Image.Image:
        """For each class in turn, three columns: photographs, their inpainted backgrounds, and their translations."""
        model, cell, columns, labels = self._result, (self.config.size,) * 2, [], []
        for source, scenes in enumerate(self._previews):
            target = (source + 1) % len(model.classes)
            results = [model.render(scene, source, target) for scene in scenes]
            for pictures in zip(*((one.source.picture, one.background, one.picture) for one in results), strict=True):
                columns.append([ImageOps.pad(picture, cell, color="white") for picture in pictures])
            labels += [model.classes[source], "background", f"to {model.classes[target]}"] if results else []
        return contact_sheet(list(zip_longest(*columns, fillvalue=Image.new("RGB", cell, "white"))), labels)
