"""Paths through the style space."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from hitfast.data.files import IMAGE_NAME
from hitfast.data.images import ImageLike
from hitfast.errors import InputError
from hitfast.hit.styles import checked_styles, is_style_file, load_styles

if TYPE_CHECKING:
    from hitfast.hit.model import HIT

MOST_FRAMES = 100_000


class Route(NamedTuple):
    styles: Tensor
    """[frames, D]"""
    labels: list[str]
    """For each frame, the name of its stop, or how far it is towards the next."""


def route(
    model: "HIT", image: ImageLike, stops: Sequence[ImageLike], steps: int, seed: int | None, loop: bool
) -> Route:
    """Straight lines through the stops, each cut into `steps`. A lone stop is reached from `image`'s own style."""
    if steps < 1:
        raise InputError(f"steps must be at least 1, not {steps}")
    named = list(_resolved(model, [stops] if isinstance(stops, str | os.PathLike) else stops, seed))
    if not named:
        raise InputError("give at least one stop: a category, a reference image or saved styles")
    if len(named) == 1:
        named.insert(0, ("own style", model.style_of(image)[0]))
    names, styles = zip(*named, *named[: int(loop)], strict=True)
    frames = (len(names) - 1) * steps + (not loop)  # a loop's last frame would repeat its first
    if frames > MOST_FRAMES:
        raise InputError(f"that makes {frames:,} frames; the limit is {MOST_FRAMES:,}")
    corners, frame = torch.stack([*styles, styles[-1]]), torch.arange(frames, device=model.device)
    shares = (frame % steps / steps).to(corners)[:, None]
    labels = [f"{i % steps / steps:.0%}" if i % steps else names[i // steps] for i in range(frames)]
    return Route(corners[frame // steps].lerp(corners[frame // steps + 1], shares), labels)


def _resolved(model: "HIT", stops: Sequence[ImageLike], seed: int | None) -> Iterator[tuple[str, Tensor]]:
    visits: Counter[int] = Counter()
    for stop in stops:
        if isinstance(stop, str) and (node := _node(model, stop)) is not None:
            # The first visit has the style that `translate` draws for this seed, and each later one another.
            yield model.tree.label(node), model.sample_style(stop, 1, None if seed is None else seed ^ visits[node])[0]
            visits[node] += 1
        elif isinstance(stop, str | os.PathLike):
            styles = load_styles(model, stop) if is_style_file(stop) else model.style_of(stop)
            name = Path(stop).stem
            yield from ((f"{name} {i}" if len(styles) > 1 else name, style) for i, style in enumerate(styles, 1))
        elif isinstance(stop, Tensor) and stop.ndim in (1, 2):
            yield from (("style", style) for style in checked_styles(model, torch.atleast_2d(stop), "a stop"))
        else:
            yield "reference", model.style_of(stop)[0]


def _node(model: "HIT", stop: str) -> int | None:
    """None if the text names a file instead."""
    try:
        return model.tree.find(stop)
    except InputError:
        if is_style_file(stop) or IMAGE_NAME.fullmatch(stop) or Path(stop).is_file():
            return None
        raise
