"""Timing a kernel against PyTorch's own, once for each shape, so that the slower one need not run again."""

from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from hitfast.ops.dispatch import Op, unsupported_context
from hitfast.ops.launch import is_capturing
from hitfast.ops.paths import settings
from hitfast.ops.selfcheck import checking

Contender = Callable[..., Tensor]

_ROUNDS = 5
_MARGIN = 1.03  # a closer result is noise, and should not make two runs differ
_HEAD_START_CYCLES = 4_000_000  # about 2 ms


def _cuda_seconds(work: Callable[[], object], device: torch.device) -> float:
    """Device time. The GPU spins while the host queues the work, so the host's pace does not count."""
    with torch.cuda.device(device):
        torch.cuda.synchronize()  # the operands may come from another stream
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(_HEAD_START_CYCLES)
        start.record()
        work()
        end.record()
        end.synchronize()
    return start.elapsed_time(end) / 1000


CLOCKS = {"cuda": _cuda_seconds}
_kernel_lost: dict[Hashable, bool] = {}


def kernel_is_slower(
    op: Op, kernel: Contender, rival: Contender, operands: Sequence[Tensor | None], *options: Hashable
) -> bool:
    """Whether `rival` beats `kernel` on `(*operands, *options)`, counting the gradients that the operands now need.

    False wherever a timing must not decide. Under capture or a dispatch mode, only an earlier timing does.
    """
    x = operands[0]
    assert x is not None
    if torch.compiler.is_compiling() or x.device.type not in CLOCKS or _choice_is_fixed() or unsupported_context(x):
        return False
    differentiates = torch.is_grad_enabled()
    signature = [None if t is None else (t.shape, t.dtype, differentiates and t.requires_grad) for t in operands]
    key = op.name, x.device, options, *signature
    if key not in _kernel_lost:
        if is_capturing(x.device) or torch._C._len_torch_dispatch_stack() or op.verdict(x.device).reason:
            return False
        # A new thread has none of the caller's autocast, grad mode or checkpoint hooks.
        with ThreadPoolExecutor(1) as fresh:
            race = fresh.submit(_race, kernel, rival, operands, options, differentiates, x.device)
            _kernel_lost[key] = race.result()
    return _kernel_lost[key]


def _choice_is_fixed() -> bool:
    deterministic = torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic
    return settings.strict or settings.reference_only or checking.running or deterministic


def _race(
    kernel: Contender,
    rival: Contender,
    operands: Sequence[Tensor | None],
    options: Sequence[Hashable],
    differentiates: bool,
    device: torch.device,
) -> bool:
    checking.side = "kernel"  # keeps these calls out of the caller's record of paths
    leaves = [None if x is None else x.detach().requires_grad_(differentiates and x.requires_grad) for x in operands]
    wanted = [x for x in leaves if x is not None and x.requires_grad]

    def seconds(contender: Contender) -> float:
        def work() -> None:
            y = contender(*leaves, *options)
            if wanted:
                torch.autograd.grad(y, wanted, y.detach())

        return CLOCKS[device.type](work, device)

    # The caller may be the device's autograd thread, which cannot serve our backward while it waits for us.
    with torch.autograd.set_multithreading_enabled(False):
        try:
            # In turns, so that a drifting clock rate favours neither. The best time leaves the warm-up out.
            ours, theirs = map(min, zip(*[(seconds(kernel), seconds(rival)) for _ in range(_ROUNDS)], strict=True))
        except torch.OutOfMemoryError:
            return False  # the kernel needs no padded copy, and so less memory
    return ours > _MARGIN * theirs
