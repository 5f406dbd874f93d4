"""Which translations a HIT model is scored by."""

import math
import os
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from hitfast.console import tracked
from hitfast.data.catalog import Catalog, Data
from hitfast.data.images import from_pixels
from hitfast.errors import InputError, listed
from hitfast.metrics import scores
from hitfast.metrics.judge import SAMPLES, Judge, level_names, share
from hitfast.metrics.networks import DINO, INCEPTION, VGG, Lpips
from hitfast.metrics.photographs import choose
from hitfast.metrics.report import Report
from hitfast.training.devices import placed

if TYPE_CHECKING:
    from hitfast.hit.model import HIT

OPTIONAL = ("fid", "like", "diversity", "memorisation")
_MOST_SAMPLES = 100_000


class Evaluator:
    """Prepares the real photographs once. Calling it scores a model, always on the same sources, targets and noise.

    Args:
        model: gives the tree, the size and the device. Any model with these categories can then be scored.
        data: the training data, whose held-out part is translated, or other photographs of its categories.
        samples: how many translations to score, rounded up to the same number for each leaf.
        seed: of the targets and styles.
        skip: any of "fid" (with KID), "like", "diversity" and "memorisation".
        dino, inception, vgg: the networks, each by its Hugging Face name or as local weights.
    """

    @torch.inference_mode(False)  # the probe is fitted
    def __init__(
        self,
        model: "HIT",
        data: Data | Catalog,
        *,
        samples: int = SAMPLES,
        seed: int = 0,
        skip: Collection[str] = (),
        dino: str | os.PathLike[str] = DINO,
        inception: str | os.PathLike[str] = INCEPTION,
        vgg: str | os.PathLike[str] = VGG,
    ) -> None:
        self._skip = {skip} if isinstance(skip, str) else set(skip)
        if unknown := sorted(self._skip - set(OPTIONAL)):
            raise InputError(f"cannot skip {unknown[0]!r}; choose from {listed(OPTIONAL)}")
        if not 8 <= samples <= _MOST_SAMPLES:
            raise InputError(f"samples must be from 8 to {_MOST_SAMPLES:,}, not {samples}")
        model.sample_style("/", seed=seed)  # a bad seed is reported before the slow part
        self._seed = seed
        self._lpips = None if "diversity" in self._skip else placed(Lpips(os.fspath(vgg)), model.device)
        self._judge = Judge(
            choose(data, model.tree, model.config.held_out, model.config.size, model.origin),
            model.tree,
            model.config.size,
            model.device,
            samples=samples,
            dino=os.fspath(dino),
            inception=None if "fid" in self._skip else os.fspath(inception),
            memorisation="memorisation" not in self._skip,
        )
        self._samples = self._judge.per_leaf * len(self._judge.leaves)

    @torch.no_grad()
    def __call__(self, model: "HIT", progress: bool = False) -> Report:
        judge = self._judge
        draws = _Draws(model, judge, self._seed, progress)
        targets, sources = draws.evenly(judge.leaves, self._samples), torch.arange(self._samples) % len(judge.sources)
        features = judge.describe(draws.translations(sources, draws.styles(targets), "Scoring"))
        found, named = judge.score(features, targets, sources), judge.is_named(features, targets)
        networks = {name: network.source for name, network in judge.networks.items()}
        counts = {"translations": self._samples, **judge.counts}
        if "like" not in self._skip:
            counts["like_translations"] = 2 * len(judge.examples)
            found |= self._like(_Draws(model, judge, self._seed, progress), counts["like_translations"])
        if self._lpips:
            networks["vgg"], counts["diversity_pairs"] = self._lpips.source, math.ceil(self._samples / 6)
            found |= self._diversity(_Draws(model, judge, self._seed, progress), self._lpips, counts["diversity_pairs"])
        by_leaf = {judge.tree.path(leaf): share(named[targets == leaf]) for leaf in judge.leaves.tolist()}
        return Report(found, judge.held_out, by_leaf, networks, counts, judge.warnings(found))

    def _like(self, draws: "_Draws", count: int) -> dict[str, float]:
        """Whether results take a reference's leaf, and the colour that sets it apart from others of that leaf."""
        judge, colours = self._judge, []
        references = torch.arange(count) % len(judge.examples)
        sources = draws.evenly(torch.arange(len(judge.sources)), count)
        batches = (from_pixels(part.to(judge.device)) for part in judge.examples.split(judge.batch_size))
        styles = torch.cat(list(map(draws.model.styles_of, batches)))

        def noting_colours() -> Iterator[Tensor]:
            for pixels in draws.translations(sources, styles[references], "Scoring references"):
                colours.append(_central_colour(pixels).cpu())
                yield pixels

        features, leaves = judge.describe(noting_colours(), dino_only=True), judge.example_leaves[references]
        both = _central_colour(judge.examples)[references], torch.cat(colours)
        wanted, got = (scores.within_classes(colour, leaves).flatten() for colour in both)
        return {
            "like/accuracy": share(judge.is_named(features, leaves)),
            "like/colour": float(torch.cosine_similarity(wanted, got, 0)),
            "like/source_match": share(features["source"] == sources),
        }

    def _diversity(self, draws: "_Draws", lpips: Lpips, pairs: int) -> dict[str, float]:
        """For each level, the mean LPIPS between two translations of one source to one node."""
        tree, found = self._judge.tree, {}
        sources = draws.evenly(torch.arange(len(self._judge.sources)), pairs)
        for depth, name in enumerate(["root", *level_names(tree)]):
            level = {tree.index[tree.nodes[leaf][:depth]] for leaf in self._judge.leaves.tolist()}
            nodes = draws.evenly(torch.tensor(sorted(level)), pairs)
            first = draws.translations(sources, draws.styles(nodes), f"Scoring diversity: {name}")
            second = draws.translations(sources, draws.styles(nodes))
            distances = [lpips(*pair) for pair in zip(first, second, strict=True)]
            found[f"diversity/{name}"] = float(torch.cat(distances).mean())
        return found


class _Draws:
    """One seeded stream of targets, styles and translations. Each score has its own, so skipping one moves no other."""

    def __init__(self, model: "HIT", judge: Judge, seed: int, progress: bool) -> None:
        self.model, self._judge, self._progress = model, judge, progress
        self._rng = torch.Generator().manual_seed(seed)

    def evenly(self, choices: Tensor, count: int) -> Tensor:
        """`count` of `choices`, each as often as any other, in random order."""
        shuffled = choices[torch.randperm(len(choices), generator=self._rng)]
        return shuffled[torch.randperm(count, generator=self._rng) % len(choices)]

    def styles(self, nodes: Tensor) -> Tensor:
        kinds, counts = (values.tolist() for values in nodes.unique(return_counts=True))
        seeds = torch.randint(2**62, (len(kinds),), generator=self._rng).tolist()
        by_node = map(self.model.sample_style, map(self._judge.tree.address, kinds), counts, seeds)
        return torch.cat(list(by_node))[nodes.argsort(stable=True).argsort()]

    def translations(self, sources: Tensor, styles: Tensor, doing: str | None = None) -> Iterator[Tensor]:
        """Batches of pixels, rounded as a saved result would be."""
        judge = self._judge
        batches = list(zip(sources.split(judge.batch_size), styles.split(judge.batch_size), strict=True))
        for rows, some in tracked(batches, len(batches), doing) if doing and self._progress else batches:
            images = self.model(from_pixels(judge.sources[rows].to(judge.device)), some)
            yield (images * 127.5 + 127.5).round().clamp(0, 255).byte().permute(0, 2, 3, 1)


def _central_colour(pixels: Tensor) -> Tensor:
    """[N, 3], the mean over the middle half of each side."""
    quarter = pixels.shape[1] // 4
    return pixels[:, quarter:-quarter, quarter:-quarter].float().mean((1, 2))
