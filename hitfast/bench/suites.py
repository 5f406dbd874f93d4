"""The things to measure. Each suite yields comparisons that are run only when asked."""

import gc
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from hitfast.bench import plain_ops, streaming
from hitfast.bench.object_steps import object_steps
from hitfast.bench.op_cases import OpCase, headline_cases, two_level_tree
from hitfast.bench.plain_hit import PlainNetworks, plain_step
from hitfast.bench.timing import Timing, measure
from hitfast.bench.trainers import measure_trainer
from hitfast.hit.config import configure
from hitfast.hit.hierarchy import Hierarchy
from hitfast.hit.model import HIT
from hitfast.hit.objective import Critics
from hitfast.hit.trainer import HITTrainer
from hitfast.training.devices import choose_dtype, placed

OURS = "hitfast"
OTHER_FUNCTION = "compiled-zeros"
"""PyTorch's best case, but with zero padding: shown, and never counted as the best baseline."""
BASELINES = ("eager", "compiled", "compiled-moments", OTHER_FUNCTION)

_TREE = two_level_tree(3, 4)


@dataclass(frozen=True)
class Comparison:
    case: str
    variants: dict[str, Callable[[], Timing]]
    bytes: int | None = None
    flop: int | None = None
    images: int | None = None


@dataclass(frozen=True)
class Result:
    comparison: Comparison
    timings: dict[str, Timing] = field(default_factory=dict)


def run(comparison: Comparison, baselines: Sequence[str]) -> Result:
    """Time hitfast, and those of `baselines` that the comparison has."""
    result = Result(comparison)
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=True):
        for name, variant in comparison.variants.items():
            if name == OURS or name in baselines:
                torch.compiler.reset()
                gc.collect()  # so that an earlier variant's tensors are not in this one's peak
                result.timings[name] = variant()
    return result


def ops_suite(device: torch.device) -> Iterator[Comparison]:
    copies = 8 if device.type == "cuda" else 2

    def time(case: OpCase, function: Callable[..., Any], compiled: bool) -> Timing:
        work = case.forward_and_backward(torch.compile(function) if compiled else function, copies)
        return measure(work, device, repeats=copies)

    for case in headline_cases(device, choose_dtype("auto", device)):
        plain = case.baselines()
        variants: dict[str, Callable[[], Timing]] = {OURS: partial(time, case, case.ours, False)}
        variants["eager"] = partial(time, case, plain[""], False)
        variants |= {f"compiled{suffix}": partial(time, case, function, True) for suffix, function in plain.items()}
        yield Comparison(case.name, variants, case.bytes, case.flop)


def step_suite(device: torch.device, backbone: str | None = None, **settings: Any) -> Iterator[Comparison]:
    """`backbone` is for the `fast` recipe; `settings` go over both recipes' own."""
    on_gpu = device.type == "cuda"
    bf16 = choose_dtype("auto", device) == torch.bfloat16

    def ours(recipe: str, backbone: str | None = None) -> Timing:
        data = [(streaming.photograph(i, 128), leaf) for i, leaf in enumerate(_TREE.leaf_paths)]
        with tempfile.TemporaryDirectory() as folder:
            trainer = HITTrainer(data, folder, device=device, recipe=recipe, backbone=backbone, **settings)
            return measure_trainer(trainer.step, trainer.config.r1_every if trainer.config.r1_gamma else 1, device)

    def plain(bf16: bool, compiled: bool, padding: str = "reflect") -> Timing:
        networks = _paper_networks(device, {**settings, "padding": padding})
        return measure(plain_step(*networks, bf16=bf16, compiled=compiled), device)

    paper, fast = (configure({**settings, "recipe": recipe}, device.type) for recipe in ("paper", "fast"))
    variants: dict[str, Callable[[], Timing]] = {
        OURS: partial(ours, "paper"),
        "eager": partial(plain, bf16, False),
        "compiled": partial(plain, bf16, True),
    }
    if on_gpu:
        variants[OTHER_FUNCTION] = partial(plain, bf16, True, "zeros")
    yield Comparison(f"paper step {paper.batch_size}x{paper.size}", variants, images=paper.batch_size)
    variants = {OURS: partial(ours, "fast", backbone)}
    yield Comparison(f"fast step {fast.batch_size}x{fast.size}", variants, images=fast.batch_size)


def object_suite(device: torch.device, backbone: str | None = None, **settings: Any) -> Iterator[Comparison]:
    for case in object_steps(device, backbone, **settings):
        yield Comparison(case.name, {OURS: case.ours, **case.baselines}, images=case.images)


def translate_suite(device: torch.device, shapes: Sequence[tuple[int, int]] = ()) -> Iterator[Comparison]:
    """The paper's generator, tensor in and out, for each (batch, side)."""
    bf16 = choose_dtype("auto", device) == torch.bfloat16

    @torch.no_grad()
    def time(batch: int, side: int, norm: plain_ops.Norm | None, compiled: bool = False) -> Timing:
        model, critics, _ = _paper_networks(device, {})
        images = torch.rand(batch, side, side, 3, device=device).permute(0, 3, 1, 2) * 2 - 1
        styles = model.sample_style("root", batch)
        if norm is None:
            return measure(partial(model, images, styles), device, warm_up=3 * (device.type == "cuda"))
        networks = PlainNetworks(model, critics, norm)

        def translate() -> torch.Tensor:
            with torch.autocast(device.type, torch.bfloat16, enabled=bf16, cache_enabled=False):
                return networks.decode(networks.content(images), styles)

        return measure(torch.compile(translate) if compiled else translate, device)

    usual = [(1, 128), (64, 128), (1, 1024)] if device.type == "cuda" else [(1, 128), (1, 512)]
    for batch, side in shapes or usual:
        variants: dict[str, Callable[[], Timing]] = {
            OURS: partial(time, batch, side, None),
            "eager": partial(time, batch, side, plain_ops.builtin_norm),
            "compiled": partial(time, batch, side, plain_ops.moments_norm, True),
        }
        yield Comparison(f"translate {batch}x{side}", variants, images=batch)


def data_suite(device: torch.device, files: int = 512, batch: int = 64) -> Iterator[Comparison]:
    timers = {OURS: streaming.time_batches, "eager": streaming.time_data_loader}
    variants: dict[str, Callable[[], Timing]] = {name: partial(f, device, files, batch) for name, f in timers.items()}
    yield Comparison(f"stream {batch} JPEGs, {streaming.FILE_SIDE} to {streaming.SIZE} px", variants, images=batch)


SUITES: dict[str, Callable[..., Iterator[Comparison]]] = {
    "ops": ops_suite,
    "step": step_suite,
    "translate": translate_suite,
    "data": data_suite,
    "objects": object_suite,
}


def _paper_networks(device: torch.device, settings: dict[str, Any]) -> tuple[HIT, Critics, Hierarchy]:
    config, tree = configure({**settings, "recipe": "paper"}, device.type), Hierarchy(_TREE)
    return placed(HIT(config, _TREE), device), placed(Critics(config, tree, None), device), tree.to(device)
