"""Measuring a trainer's step."""

from collections.abc import Callable
from dataclasses import replace

import torch

from hitfast.bench.timing import Timing, measure


def measure_trainer(step: Callable[[], object], cycle: int, device: torch.device) -> Timing:
    """The mean over a `cycle` of steps, so that the rarer kinds, such as R1's, are averaged in."""
    on_gpu = device.type == "cuda"

    def steps() -> None:
        for _ in range(cycle):
            step()

    timing = measure(steps, device, repeats=cycle, graph=False, warm_up=3 * on_gpu)
    # The trainer replays its own graph, so a call is a replay.
    return replace(timing, graph_ms=timing.called_ms if on_gpu else None)
