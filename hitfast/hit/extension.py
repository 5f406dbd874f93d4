"""Adding categories to a trained run (section 5 of the paper)."""

import copy
import dataclasses
import os
from collections.abc import Hashable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hitfast.data.catalog import Data, data_paths, read_catalog
from hitfast.data.decoder import square_batches
from hitfast.data.files import Findings
from hitfast.data.groups import leaf_for
from hitfast.data.images import from_pixels
from hitfast.data.tree import CategoryTree
from hitfast.errors import InputError, listed
from hitfast.hit.config import HITConfig
from hitfast.hit.growth import grown
from hitfast.hit.hierarchy import Hierarchy
from hitfast.hit.trainer import HITTrainer
from hitfast.metrics.photographs import of_each_leaf
from hitfast.training import resuming, storage
from hitfast.training.config import read_settings
from hitfast.training.records import data_of_run
from hitfast.training.run_folder import RunFolder

_NEW_SHARE = 0.2
_TIME_SHARE = 0.25
_MOST_AVERAGED_UPDATES = 4000
_PLACING_IMAGES = 64
_PLACING_STEPS = 400


class HITExtender(HITTrainer):
    """Starts a new run from the networks of a trained one, on a tree that has more categories.

    Args:
        run: the trained run's folder, which is only read.
        data: as for `HITTrainer`: the run's categories and the new ones, or only the new ones if the run's own data
            is still where it was.
        out: the new run's folder.
        seen: the run has trained on the new categories' photographs under other labels, so that only the new
            Gaussians move. Otherwise their ancestors' do too.
        resume: continue the extension in `out`, which remembers the other arguments.
        config, **options: as for `HITTrainer`. The settings are the run's, with these on top.

    Attributes:
        added: the paths of the new leaves.
        default_minutes: how long `fit` trains with no limit: a quarter of the run's own time, and at least a minute.
    """

    def __init__(
        self,
        run: str | os.PathLike[str] | None = None,
        data: Data | None = None,
        out: str | os.PathLike[str] = "runs/extended",
        *,
        seen: bool = False,
        config: str | os.PathLike[str] | None = None,
        resume: bool = False,
        **options: Any,
    ) -> None:
        target = RunFolder(Path(out).expanduser())
        given = read_settings(Path(config).expanduser()) if config else {}
        given |= {name: value for name, value in options.items() if value is not None}
        if resume:
            description = resuming.read_description(target)
            if "extension" not in description:
                raise InputError(f"{out} is not an extension; continue it with hitfast train --resume")
            extension = description["extension"]
            self._old_tree, self._seen = CategoryTree(extension["leaves"]), extension["seen"]
            self.default_minutes = _minutes_of_extension(description)
            known = {path.resolve() for path in data_of_run(target.path)}
            if (paths := data_paths(data or [])) and {path.resolve() for path in paths} <= known:
                data = None  # the new part, given again
        elif run is None or data is None:
            raise InputError("give the trained run, and the data with the new categories")
        else:
            self._seen, given = seen, self._read_origin(RunFolder(Path(run).expanduser()), target) | given
            data = self._with_earlier_data(data, given["depth"])
        super().__init__(data, out, resume=resume, **given)
        both = dict.fromkeys([*self._trained.gaussians.parameters(), *self._result.gaussians.parameters()])
        self._anchors = [(moment, moment.detach().clone()) for moment in both]

    def _read_origin(self, origin: RunFolder, target: RunFolder) -> dict[str, Any]:
        """Returns its settings, with the learning rates that it had come down to."""
        if not origin.checkpoint.is_file():
            raise InputError(f"{origin.path} is not a run folder with a checkpoint; extending needs the discriminators")
        if target.path.resolve() == origin.path.resolve():
            raise InputError(f"the extended run needs a folder of its own, not {origin.path}")
        self._origin, self._description = origin, storage.read_json(origin.config, "run")
        if self._description["model"] != "hit":
            raise InputError(f"{origin.path} translates masked objects, and has no tree to extend")
        self._old_tree = CategoryTree(self._description["leaves"])
        position, self._inherited = storage.read_tensors(origin.checkpoint, "checkpoint")
        self.default_minutes = max(_TIME_SHARE * position["seconds"] / 60, _minutes_of_extension(self._description))
        old = HITConfig().updated(self._description["settings"])
        factor = 0.5 ** ((position["step"] - 1) // old.lr_halving_steps) if old.lr_halving_steps else 1
        return dataclasses.asdict(old) | {"lr": old.lr * factor, "feature_lr": old.feature_lr * factor}

    def _with_earlier_data(self, data: Data, depth: int) -> Data:
        """`data`, after the run's own if it has none of the run's leaves. Seen photographs would be there twice."""
        earlier, given = data_of_run(self._origin.path), data_paths(data)
        if self._seen or not given or not set(earlier).isdisjoint(path.resolve() for path in given):
            return data
        with suppress(InputError):  # a lone new category is no tree; any other fault will be met again
            found = read_catalog(data, depth=depth, findings=Findings()).tree.leaf_paths
            if not set(self._old_tree.leaf_paths).isdisjoint(found):
                return data
        return [*earlier, *given] if all(path.exists() for path in earlier) else data

    @property
    def added(self) -> list[str]:
        return [self.tree.path(leaf) for leaf in self._new_leaves()]

    def _new_leaves(self) -> list[int]:
        old, tree = self._old_tree, self.tree
        new = [leaf for leaf in tree.leaves if tree.nodes[leaf] not in old.index]
        # Photographs that lay loose in a folder were a leaf of their own, which goes once they are all sorted.
        folders = {tree.nodes[above] for leaf in new for above in tree.ancestors(leaf)}
        sorted_out = {leaf_for(folder, folders) for folder in folders}
        lost = [leaf for leaf in old.leaves if old.nodes[leaf] not in tree.index]
        if missing := [leaf for leaf in lost if not (self._seen and old.nodes[leaf] in sorted_out)]:
            hint = "; if its photographs are now in the new ones, pass --seen" * (old.nodes[missing[0]] in sorted_out)
            names = listed(list(map(old.path, missing)), 5)
            raise InputError(f"the data must hold the run's own categories too, and it lacks {names}{hint}")
        if not new:
            raise InputError(
                "the data has no category that the run lacks; a new one needs a folder at its place in "
                "the tree, such as dog/poodle/"
            )
        return new

    def _emphasis(self) -> Tensor:
        """A few new leaves get a fixed share of the batches, so that they catch up in a short run."""
        new, emphasis = self._new_leaves(), torch.ones(len(self.tree))
        emphasis[new] = max(1, round(_NEW_SHARE / (1 - _NEW_SHARE) * (len(self.tree.leaves) - len(new)) / len(new)))
        return emphasis

    def _build(self) -> None:
        super()._build()
        new = [node for node, category in enumerate(self.tree.nodes) if category not in self._old_tree.index]
        moving = torch.zeros(len(self.tree), 1, dtype=torch.bool)
        moving[new if self._seen else [*new, *{above for node in new for above in self.tree.ancestors(node)}]] = True
        self._moving = moving.to(self.device)
        if not self._resumed:
            self._inherit()
            self._place(new)

    def _begin(self, facts: Mapping[str, Any]) -> None:
        extension = {"leaves": self._old_tree.leaf_paths, "seen": self._seen, "minutes": self.default_minutes}
        super()._begin({**facts, "extension": extension})

    def _inherit(self) -> None:
        """State that only the new settings call for starts afresh, and state that they have no use for is dropped."""
        earlier = self._description["settings"]
        if self._backbone_digest != self._description["backbone_digest"]:
            raise InputError(
                f"an extended run keeps its backbone, and {self.config.backbone!r} is not {earlier['backbone']!r}"
            )
        old, fresh = grown(self._inherited, self._old_tree, self.tree), self.state.state_dict()
        del self._inherited
        weights = [name for name in fresh if name.startswith(("model.", "critics.pixels."))]
        if not all(name in old for name in weights) or any(old.get(k, v).shape != v.shape for k, v in fresh.items()):
            changed = [name for name, value in earlier.items() if getattr(self.config, name) != value]
            raise InputError(f"an extended run keeps the shapes of its networks; one of {listed(changed)} changes them")
        old = {f"average.{name}": old[name] for name in weights} | old
        if "average.updates" in old:  # a long average would hold the new leaves back
            old["average.updates"] = old["average.updates"].clamp_max(_MOST_AVERAGED_UPDATES)
        storage.restore(self.state, {k: old.get(k, v) for k, v in fresh.items()}, self._origin.checkpoint)

    def _place(self, new: list[int]) -> None:
        """Start each new Gaussian at the styles of its photographs, and fit those that move among the rest."""
        gaussians, hierarchy = self._trained.gaussians, Hierarchy(self.tree).to(self.device)
        new_leaves = set(self._new_leaves())
        photos = of_each_leaf([photo for photo in self.catalog.train if photo.leaf in new_leaves], _PLACING_IMAGES)
        sums, counts = torch.zeros_like(gaussians.mean), torch.zeros_like(self._moving, dtype=torch.float32)
        with torch.no_grad():
            for pixels, read in square_batches(photos, self.config.size, self.device):
                under = hierarchy.paths[[leaf for _, leaf in read]].T
                sums += under @ self._trained.generator.style(from_pixels(pixels))
                counts += under.sum(1, keepdim=True)
            with self._seeded():  # nodes with the same photographs would be pushed alike, and never part
                jitter = 0.1 * torch.randn(2, len(new), self.config.style_dim).to(self.device)
            gaussians.mean[new] = (sums / counts.clamp_min(1))[new] + jitter[0]
            gaussians.logvar[new] += jitter[1]

        fitted = copy.deepcopy(gaussians).requires_grad_(True)
        for moment in fitted.parameters():
            moment.register_hook(lambda gradient: gradient * self._moving)
        fitted.fit(hierarchy.nested, _PLACING_STEPS, self.config.alpha, self.config.margin)
        with torch.no_grad():
            for model in (self._trained, self._result):
                for moment, placed in zip(model.gaussians.parameters(), fitted.parameters(), strict=True):
                    moment.copy_(placed.where(self._moving, moment))

    def _update(self, kind: Hashable) -> dict[str, Tensor]:
        losses = super()._update(kind)
        if not self.config.gaussian_fit_steps:  # they learn with the networks, and Adam's momentum reaches every row
            with torch.no_grad():
                for moment, anchor in self._anchors:
                    moment.copy_(moment.where(self._moving, anchor))
        return losses


def _minutes_of_extension(description: Mapping[str, Any]) -> float:
    """Handed on, so that extending an extension does not get a quarter of a quarter."""
    return description.get("extension", {}).get("minutes", 1.0)
