"""Training HIT: its networks and its one step, on the shared engine."""

import copy
import logging
import os
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from hitfast.data.images import from_pixels, to_images
from hitfast.data.photos import Data, Sampler, load_photos, spread
from hitfast.errors import InputError, listed
from hitfast.hit.backbone import Backbone, load_backbone
from hitfast.hit.config import NO_BACKBONE, HITConfig, configure
from hitfast.hit.hierarchy import Hierarchy
from hitfast.hit.model import HIT
from hitfast.hit.objective import Critics
from hitfast.hit.step import Step
from hitfast.training.config import read_settings
from hitfast.training.devices import placed
from hitfast.training.sheets import contact_sheet
from hitfast.training.trainer import Trainer

_SHEET_BRANCHES = 3
_SHEET_LEAVES = 8
_log = logging.getLogger(__name__)


class HITTrainer(Trainer[HITConfig, HIT]):
    """Trains a model that translates among the categories of a tree.

    Args:
        data: a folder with a subfolder for each category, nested to any depth, or a dataset of
            (image, category path). A resumed run remembers its folder.
        out: the run folder.
        config: a TOML or JSON file of settings.
        device: by default a GPU if there is one.
        compile: True compiles the networks too, and False compiles nothing.
        resume: continue the run in `out`, with its settings.
        overwrite: replace the run in `out`.
        **settings: `recipe`, `size`, `batch_size`, `seed`, `backbone` or any other field of `HITConfig`.
            They take precedence over `config`. None means the default.
    """

    def __init__(
        self,
        data: Data | None = None,
        out: str | os.PathLike[str] = "runs/hit",
        *,
        config: str | os.PathLike[str] | None = None,
        device: str | torch.device | None = None,
        compile: bool | None = None,
        resume: bool = False,
        overwrite: bool = False,
        **settings: Any,
    ) -> None:
        given = read_settings(Path(config).expanduser()) if config else {}
        if settings.get("recipe") not in (None, given.get("recipe")) and "recipe" in given:
            raise InputError(
                f"{config} holds settings of the recipe {given['recipe']!r}, not of {settings['recipe']!r}"
            )
        given |= {name: value for name, value in settings.items() if value is not None}
        if isinstance(source := given.get("backbone"), str | os.PathLike):
            local = Path(source).expanduser()  # stored in full, so that the run resumes from any folder
            given["backbone"] = str(local.resolve() if source != NO_BACKBONE and local.exists() else source)
        # A resumed run may find its backbone elsewhere; that it is the same one is checked by its weights.
        self._moved_backbone = (
            given.pop("backbone") if resume and given.get("backbone", NO_BACKBONE) != NO_BACKBONE else None
        )
        super().__init__(out, given, configure, device=device, compile=compile, resume=resume, overwrite=overwrite)

        if data is None and self._resumed:
            data = self._resumed["data"]
        if data is None:
            raise InputError("give the data to train on: a folder with one subfolder for each category")
        photos = load_photos(data, self.config.size, self.device)
        self.tree, self.image_count, self._previews = photos.tree, len(photos.leaves), photos.previews
        self._check_same_data()
        self._sampler = Sampler(photos, self.config.balance_leaves, self.device)
        self._build()
        folder = str(Path(data).expanduser().resolve()) if isinstance(data, str | os.PathLike) else None
        facts = {"data": folder, "images": self.image_count, "leaves": self.tree.leaf_paths}
        self._begin({"model": "hit", **facts, "backbone_digest": self._backbone_digest})

    def _check_same_data(self) -> None:
        if not self._resumed:
            return
        if changed := sorted(set(self._resumed["leaves"]) ^ set(self.tree.leaf_paths)):
            raise InputError(f"a resumed run keeps its categories, but these were added or removed: {listed(changed)}")
        if self._resumed["images"] != self.image_count:
            _log.warning(
                "The run began with %d images, and goes on with %d.", self._resumed["images"], self.image_count
            )

    def _load_backbone(self) -> Backbone | None:
        source = self._moved_backbone or self.config.backbone
        backbone = None if source == NO_BACKBONE else load_backbone(source)
        self._backbone_digest = backbone.digest if backbone else None
        if self._resumed and self._resumed["backbone_digest"] != self._backbone_digest:
            raise InputError(
                f"a resumed run keeps its backbone, and {source!r} is not {self.config.backbone!r} as it was"
            )
        return backbone

    def _build(self) -> None:
        config, device = self.config, self.device
        hierarchy = Hierarchy(self.tree).to(device)
        with self._seeded():
            backbone = self._load_backbone()
            self._trained = placed(HIT(config, self.tree), device)
            self._critics = placed(Critics(config, hierarchy, backbone), device)
        if config.gaussian_fit_steps:
            if not self._resumed:
                self._trained.gaussians.fit(hierarchy.nested, config.gaussian_fit_steps, config.alpha, config.margin)
            self._trained.gaussians.requires_grad_(False)

        if backbone:
            backbone = placed(backbone, device).to(self.dtype)
        self._step = Step(self._trained, self._critics, hierarchy, backbone, self.rng, self.compiler, self.dtype)
        self.state.update(self._step.state)
        self._result = self._step.result

    def _kind_of_step(self, step: int) -> bool:
        """Whether the step has the R1 penalty."""
        return self.config.r1_gamma > 0 and step % self.config.r1_every == 0

    def _update(self, kind: Hashable) -> dict[str, Tensor]:
        return self._step(*self._sampler.draw(self.config.batch_size, self.rng), with_r1=bool(kind))

    def model(self) -> HIT:
        return copy.deepcopy(self._result).requires_grad_(True).eval()

    def _save_model(self, path: Path) -> None:
        self._result.save(path)

    @torch.no_grad()
    def sample_sheet(self) -> Image.Image:
        """A row for each preview image: the source, then a few top-level branches, then leaves across the tree."""
        tree, model = self.tree, self._result
        branches = [node for node in tree.children[0] if tree.children[node]]
        nodes = [branches[i] for i in spread(len(branches), _SHEET_BRANCHES)]
        nodes += [tree.leaves[i] for i in spread(len(tree.leaves), _SHEET_LEAVES)]
        sources = from_pixels(self._previews)
        columns = [model(sources, model.sample_style(tree.address(node), len(sources), seed=node)) for node in nodes]
        rows = list(zip(*map(to_images, [sources, *columns]), strict=True))
        return contact_sheet(rows, ["source", *map(tree.label, nodes)])
