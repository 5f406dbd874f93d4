"""The training steps of the object methods."""

import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch

from hitfast.bench.outline_updates import time_outline_updates, time_plain_outline_updates
from hitfast.bench.plain_objects import plain_object_step
from hitfast.bench.timing import Timing, measure
from hitfast.bench.trainers import measure_trainer
from hitfast.data.toy import draw_shapes
from hitfast.objects.methods import configure
from hitfast.objects.shape.config import configure as configure_shape
from hitfast.objects.trainer import ObjectTrainer

_BASELINES = {"eager": False, "compiled": True}
"""Whether each is compiled."""


class StepCase(NamedTuple):
    name: str
    ours: Callable[[], Timing]
    baselines: Mapping[str, Callable[[], Timing]]
    images: int


@contextmanager
def toy_trainer(device: torch.device, settings: dict[str, Any]) -> Iterator[ObjectTrainer]:
    with tempfile.TemporaryDirectory() as folder:
        draw_shapes(Path(folder, "data"), train=8, test=0)
        yield ObjectTrainer(Path(folder, "data"), Path(folder, "run"), device=device, **settings)


def object_steps(device: torch.device, backbone: str | None = None, **settings: Any) -> Iterator[StepCase]:
    """`backbone` is for the `fast` recipe; `settings` go over both recipes' own."""

    def ours(chosen: dict[str, Any]) -> Timing:
        with toy_trainer(device, chosen) as trainer:
            return measure_trainer(trainer.step, trainer.config.r1_every if trainer.config.r1_gamma else 1, device)

    def plain(chosen: dict[str, Any], compiled: bool) -> Timing:
        with toy_trainer(device, chosen) as trainer:
            return measure(plain_object_step(trainer, bf16=trainer.dtype == torch.bfloat16, compiled=compiled), device)

    for method, recipe in [*product(("split", "pyramid"), ("paper", "fast")), ("shape", "fast")]:
        chosen = {**settings, "method": method, "recipe": recipe}
        config, baselines = configure(chosen, device.type), _BASELINES
        if recipe == "fast":
            chosen, baselines = chosen | {"backbone": backbone}, {}
        timers = {name: partial(plain, chosen, compiled) for name, compiled in baselines.items()}
        images = 2 * config.batch_size
        yield StepCase(f"{method} step {images}x{config.size}, {recipe}", partial(ours, chosen), timers, images)

    for recipe in ("paper", "fast"):
        shape = configure_shape({"recipe": recipe}, device.type)
        timers = {name: partial(time_plain_outline_updates, shape, device, on) for name, on in _BASELINES.items()}
        name = f"outline updates {shape.outline_updates}x{shape.outline_batch_size}x{shape.points}, {recipe}"
        outlines = shape.outline_updates * shape.outline_batch_size
        yield StepCase(name, partial(time_outline_updates, shape, device), timers, outlines)
