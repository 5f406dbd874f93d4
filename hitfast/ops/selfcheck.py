"""Measuring an op against its own reference in float64, without a trace on the caller's state."""

import math
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

# On the relative error. Rounding stays well below these, and a wrong index or a lost partial sum far above.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 4e-3, torch.bfloat16: 3e-2}


class Sample(NamedTuple):
    """One call that exercises an op. Its result, and the gradient of every float input, are compared."""

    call: Callable[..., Tensor]
    inputs: Sequence[Tensor]  # on the CPU, in the dtype and layout to try
    tolerance: float | None = None  # by default, that of the first input's dtype


# Draws from the generator that it is given, never from the global one.
Samples = Callable[[torch.Generator], Iterable[Sample]]


class Accuracy(NamedTuple):
    error: float  # the largest relative error seen
    ok: bool


class _Checking(threading.local):
    side = ""  # "kernel" or "reference" while this thread runs a check: that path is then taken unasked
    running = False  # also in a check that forces no side


checking = _Checking()


def measure(samples: Samples, device: torch.device, side: str) -> Accuracy:
    """Run `samples` on `device`, by the path that `side` forces ("" for the usual choice), against float64.

    A new thread has none of the caller's autocast, grad mode, tracing, fake tensors or checkpoint hooks.
    """
    with ThreadPoolExecutor(1) as fresh:
        return fresh.submit(_measure, samples, device, side).result()


def _measure(samples: Samples, device: torch.device, side: str) -> Accuracy:
    checking.running, worst, ok = True, 0.0, True
    # The caller may be the device's autograd thread, which cannot serve our backward while it waits for us.
    with torch.autograd.set_multithreading_enabled(False):
        for call, inputs, tolerance in samples(torch.Generator().manual_seed(0)):
            inputs = [x.float() if x.dtype == torch.float64 else x for x in inputs]  # under that default dtype
            exact = _results(call, [x.double() if x.is_floating_point() else x for x in inputs], "reference")
            found = _results(call, [x.to(device) for x in inputs], side)
            error = max(map(relative_error, found, exact))
            worst, ok = max(worst, error), ok and error <= (tolerance or TOLERANCES[inputs[0].dtype])
    return Accuracy(worst, ok)


def _results(call: Callable[..., Tensor], inputs: list[Tensor], side: str) -> list[Tensor]:
    checking.side = side
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    out = call(*inputs)
    # Odd eighths between -2 and 2: exact in every dtype, so both sides get the same gradient.
    steps = torch.randint(-8, 8, out.shape, generator=torch.Generator().manual_seed(1)) + 0.5
    gradients = torch.autograd.grad(out, [x for x in inputs if x.requires_grad], (steps / 4).to(out))
    return [out.detach(), *gradients]


def relative_error(found: Tensor, exact: Tensor) -> float:
    """‖found - exact‖ / ‖exact‖, and infinite where there is a NaN."""
    error = ((found.to(exact) - exact).norm() / exact.norm().clamp_min(1e-30)).item()
    return math.inf if math.isnan(error) else error
