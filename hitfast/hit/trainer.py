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

from hitfast.data.batches import Batches
from hitfast.data.catalog import Data, data_paths, read_catalog
from hitfast.data.datasets import spread
from hitfast.data.decoder import read_squares
from hitfast.data.files import Findings
from hitfast.data.images import from_pixels, to_images
from hitfast.errors import InputError
from hitfast.gan.resnet import ResNet
from hitfast.gan.trainer import GANTrainer
from hitfast.hit.config import HITConfig, configure
from hitfast.hit.hierarchy import Hierarchy
from hitfast.hit.model import HIT, load
from hitfast.hit.objective import Critics, Objective
from hitfast.hit.recogniser import Recogniser
from hitfast.hit.step import Step
from hitfast.training import resuming
from hitfast.training.devices import placed
from hitfast.training.sheets import contact_sheet

_SHEET_ROWS = 6
_SHEET_BRANCHES = 3
_SHEET_LEAVES = 8
_log = logging.getLogger(__name__)


class HITTrainer(GANTrainer[HITConfig, HIT]):
    """Trains a model that translates among the categories of a tree.

    Args:
        data: a folder with a subfolder for each category, nested to any depth; a manifest; a list of those; or a
            dataset of (image, category path). A resumed run remembers its folders and manifests.
        out: the run folder.
        config: a TOML or JSON file of settings.
        device: by default a GPU if there is one.
        compile: run `torch.compile` on the networks, in place of overlapping their ops on a GPU.
        loader: "dali" or "pillow". By default DALI decodes for a GPU if it is installed.
        stream: decode each batch as it is drawn, even if the set would fit on the device.
        resume: continue the run in `out`, with its settings and its `compile`, `loader` and `stream`.
        overwrite: replace the run in `out`.
        **settings: `recipe`, `size`, `batch_size`, `seed`, `backbone` or any other field of `HITConfig`.
            They take precedence over `config`. None means the default.
    """

    kind = "hit"
    batches: Batches

    def __init__(
        self,
        data: Data | None = None,
        out: str | os.PathLike[str] = "runs/hit",
        *,
        config: str | os.PathLike[str] | None = None,
        device: str | torch.device | None = None,
        compile: bool | None = None,
        loader: str | None = None,
        stream: bool | None = None,
        resume: bool = False,
        overwrite: bool = False,
        **settings: Any,
    ) -> None:
        super().__init__(
            out, config, settings, configure, device=device, compile=compile, resume=resume, overwrite=overwrite
        )

        if data is None and self._resumed:
            data = self._resumed["data"]
        if data is None:
            raise InputError("give the data to train on: a folder with one subfolder for each category")
        with self._memory_remedy():
            self._read_data(data, self.option("loader", loader, "auto"), self.option("stream", stream, False))
            self._build()
        paths = [str(path.resolve() if path.is_dir() else path) for path in data_paths(data)]
        facts = {"data": paths[0] if len(paths) == 1 else paths or None, "leaves": self.tree.leaf_paths}
        images = {"images": self.image_count, "images_digest": self.catalog.digest()}
        self._begin({**facts, **images, "backbone_digest": self._backbone_digest, "fidelity_of": "edges"})

    def _read_data(self, data: Data, loader: str, stream: bool) -> None:
        config, trained = self.config, self._resumed["leaves"] if self._resumed else []
        self.catalog = catalog = read_catalog(
            data,
            config.held_out,
            depth=config.depth,
            findings=None if self.world.leads else Findings(),  # one process reports
            leaves=trained,
            size=None if stream else config.size,
        )
        self.tree, self.image_count = catalog.tree, len(catalog.train)
        if self._resumed:
            resuming.check_leaves(trained, self.tree.leaf_paths)
        self.batches = Batches(
            catalog.train,
            config.size,
            config.batch_size,
            self.device,
            seed=(config.seed, self.world.rank),
            parts=config.accumulate,
            balanced=config.balance_leaves,
            emphasis=self._emphasis(),
            loader=loader,
            stream=stream,
        )
        shown = catalog.held_out or catalog.train
        self._previews, _ = read_squares([shown[i] for i in spread(len(shown), _SHEET_ROWS)], config.size)

    def _emphasis(self) -> Tensor | None:
        """By node, a factor on how often it is drawn, as a source and as a target."""
        return None

    def _build(self) -> None:
        config, device = self.config, self.device
        hierarchy = Hierarchy(self.tree, self._emphasis()).to(device)
        with self._seeded():
            backbone = self._load_backbone(config.backbone)
            self._trained = placed(HIT(config, self.tree), device)
            self._critics = placed(Critics(config, hierarchy, backbone), device)
        if config.gaussian_fit_steps:
            if not self._resumed:
                self._trained.gaussians.fit(hierarchy.nested, config.gaussian_fit_steps, config.alpha, config.margin)
            self._trained.gaussians.requires_grad_(False)

        if backbone:
            backbone = placed(backbone, device).to(self.dtype)
        objective = Objective(self._trained, self._critics, hierarchy, backbone, self.rng, self.compiler)
        self._step = Step(self._trained, self._critics, objective, self.dtype)
        self.state.update(self._step.state)
        self._result = self._step.result
        self._unused_resnet = backbone.resnet if backbone else None

    def _with_recogniser(self) -> HIT:
        """The result as it is handed out. Fitting takes seconds that the first step need not wait for."""
        if resnet := self._unused_resnet:
            self._result.recogniser = self._stored_recogniser() or self._new_recogniser(resnet)
            self._unused_resnet = None
        return self._result

    def _stored_recogniser(self) -> Recogniser | None:
        """A resumed run keeps its own, so that a reference image keeps its leaf."""
        try:
            return load(self.run.model, "cpu").recogniser if self._resumed else None
        except InputError:
            return None

    def _new_recogniser(self, resnet: ResNet) -> Recogniser | None:
        config = self.config
        try:
            with self._memory_remedy():
                return Recogniser.fit(resnet, self.catalog.train, config.size, config.backbone_size, self.device)
        except InputError as error:  # which must not cost the run
            _log.warning("--like finds categories less reliably until the run is resumed: %s.", error)
            return None

    def _kind_of_step(self, step: int) -> bool:
        return self.config.with_r1(step)

    def _update(self, kind: Hashable) -> dict[str, Tensor]:
        return self._step(*self.batches.current(self.rng), with_r1=bool(kind))

    def model(self) -> HIT:
        return copy.deepcopy(self._with_recogniser()).requires_grad_(True).eval()

    def _save_model(self, path: Path) -> None:
        if self._unused_resnet and not path.exists():  # a run that is killed during the fit still has a model
            self._result.save(path)
        self._with_recogniser().save(path)
        self._result.origin = path.absolute()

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
