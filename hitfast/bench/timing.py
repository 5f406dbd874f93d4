"""Measuring one piece of work, and the device's ceilings."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter

import torch

from hitfast.nn.capturing import capture, on_first_lane

Work = Callable[[], object]

_ROUND_SECONDS = 0.05
_ROUNDS = 7
_ENOUGH_SECONDS = 5  # slow work gets fewer rounds


@dataclass(frozen=True)
class Timing:
    first_call_s: float
    called_ms: float
    """Back-to-back calls from Python, so host time counts."""
    graph_ms: float | None = None
    """Replayed as a CUDA graph, so only device time counts."""
    peak_gib: float | None = None
    reserved_gib: float | None = None
    """The peak with the allocator's free lists, which is what the device must have."""


@dataclass(frozen=True)
class Ceilings:
    bytes_per_s: float
    flop_per_s: float


def measure(work: Work, device: torch.device, *, repeats: int = 1, graph: bool = True, warm_up: int = 0) -> Timing:
    """Median times for one of the `repeats` pieces that a call of `work` does. `warm_up` more calls go untimed."""
    on_gpu = device.type == "cuda"
    first = _seconds(work, 1, device)
    if on_gpu:
        torch.cuda.empty_cache()  # of what cuDNN's search left
        torch.cuda.reset_peak_memory_stats(device)
    for _ in range(warm_up):
        work()
    called = _median_ms(work, device) / repeats
    if not on_gpu:
        return Timing(first, called)
    peaks = torch.cuda.max_memory_allocated(device) / 2**30, torch.cuda.max_memory_reserved(device) / 2**30
    return Timing(first, called, _replayed_ms(work, device) / repeats if graph else None, *peaks)


def ceilings(device: torch.device, dtype: torch.dtype) -> Ceilings:
    """What a large copy and a large matrix product reach."""
    on_gpu = device.type == "cuda"
    source = torch.rand(2**28 if on_gpu else 2**25, device=device)
    target = torch.empty_like(source)
    side = 8192 if on_gpu else 1536
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    copy, product = (
        measure(work, device, graph=False) for work in (lambda: target.copy_(source), lambda: matrix @ matrix)
    )
    return Ceilings(2 * source.nbytes / copy.called_ms * 1e3, 2 * side**3 / product.called_ms * 1e3)


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def _seconds(work: Work, calls: int, device: torch.device) -> float:
    synchronize(device)
    started = perf_counter()
    for _ in range(calls):
        work()
    synchronize(device)
    return (perf_counter() - started) / calls


def _replayed_ms(work: Work, device: torch.device) -> float:
    with torch.cuda.device(device):
        with on_first_lane():
            work()
        graph, _ = capture(work)
    return _median_ms(graph.replay, device)


def _median_ms(work: Work, device: torch.device) -> float:
    rounds = [_seconds(work, 1, device)]
    calls = max(1, round(_ROUND_SECONDS / rounds[0]))
    while len(rounds) < _ROUNDS and (len(rounds) < 2 or sum(rounds) * calls < _ENOUGH_SECONDS):
        rounds.append(_seconds(work, calls, device))
    return statistics.median(rounds) * 1e3
