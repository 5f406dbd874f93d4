"""Choosing between an op's kernel and its reference."""

import threading
import warnings
from collections.abc import Mapping
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from hitfast.ops.launch import emulation, extension_problem, is_capturing
from hitfast.ops.paths import FallbackError, FallbackWarning, note_fallback, note_path, record_paths, settings, strict
from hitfast.ops.selfcheck import Accuracy, Samples, checking, measure

OPS: dict[str, "Op"] = {}
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_first_use = threading.RLock()
_warned: set[str] = set()


class _Verdict(NamedTuple):
    path: str
    reason: str = ""
    failed: Accuracy | None = None  # set if the kernel got a wrong answer


class Op:
    """A public op: which kernel serves each kind of device, and the calls that prove it right.

    Args:
        paths: by device type, the kind of kernel: "cuda" or "cpu" from the extension, or "triton".
            Empty for an op that only composes others, which is then listed by `diagnose` and no more.
        samples: small calls that between them reach every kernel of the op. A GPU kernel must pass them
            on each device before its first use there.
    """

    def __init__(self, name: str, paths: Mapping[str, str], samples: Samples) -> None:
        self.name, self.paths, self.samples = name, paths, samples
        self.verdicts: dict[object, _Verdict] = {}
        OPS[name] = self

    def use_kernel(self, x: Tensor, unsupported: str = "") -> bool:
        """Whether this call should run the kernel for `x`'s device. Records the choice, and enforces `strict`.

        Args:
            unsupported: what about the call no kernel covers, if anything.
        """
        if not torch.compiler.is_compiling():
            unsupported = unsupported or unsupported_context(x)
        # Read here, the settings become guards of a compiled function, which is traced again when they change.
        return _use_kernel(self.name, x.device, unsupported, settings.reference_only, settings.strict)

    def use_backward_kernel(self, grad: Tensor, *others: Tensor, differentiable: bool = False) -> bool:
        """The same in a kernel's backward. Unless that is `differentiable`, a second derivative needs the reference."""
        name = self.name + " backward"
        if torch.is_grad_enabled() and not differentiable:
            note_fallback(name, "create_graph=True needs a differentiable backward")
            return False
        batched = any(map(torch._C._functorch.is_legacy_batchedtensor, (grad, *others)))
        if batched or torch._C._are_functorch_transforms_active():
            note_fallback(name, "the gradient is batched by vmap")
            return False
        if forward_ad._current_level >= 0:
            note_fallback(name, "forward-mode differentiation is active")
            return False
        if (settings.recordings or settings.log) and not checking.side:
            note_path(name, self.paths[_device_type(grad.device)])
        return True

    def verdict(self, device: torch.device) -> _Verdict:
        key = device if emulation.module is None else (device, emulation.device)
        if known := self.verdicts.get(key):
            return known
        if is_capturing(device):
            return _Verdict("reference", "its self-check cannot run during graph capture: call the op once before")
        with _first_use:
            if key not in self.verdicts:
                self.verdicts[key] = self._examine(device)
        return self.verdicts[key]

    def _examine(self, device: torch.device) -> _Verdict:
        path = self.paths.get(_device_type(device))
        if path is None:
            return _Verdict("reference", f"it has no kernel for {device.type} tensors")
        if path == "triton":
            problem = "" if find_spec("triton") else "Triton is not installed"
        else:
            problem = extension_problem(device)
        verdict = _Verdict("reference", problem) if problem else self._check(path, device)
        if verdict.reason and verdict.reason not in _warned and not settings.strict:
            _warned.add(verdict.reason)
            warnings.warn(f"hitfast is using plain PyTorch: {verdict.reason}", FallbackWarning, stacklevel=2)
        return verdict

    def _check(self, path: str, device: torch.device) -> _Verdict:
        if path == "cpu":
            return _Verdict(path)
        try:
            accuracy = measure(self.samples, device, "kernel")
            outcome = f"relative error {accuracy.error:.1e}"
        except torch.OutOfMemoryError:
            raise  # says nothing about the kernel
        except Exception as error:  # a refused launch, or Triton failing to compile
            accuracy, outcome = Accuracy(float("inf"), False), f"{type(error).__name__}: {error}".splitlines()[0]
        if accuracy.ok:
            return _Verdict(path)
        return _Verdict("reference", f"the {self.name} kernel failed its self-check on {device} ({outcome})", accuracy)


def _device_type(device: torch.device) -> str:
    return "cuda" if emulation.module is not None and device.type == "cpu" else device.type


def unsupported_context(x: Tensor) -> str:
    """What about this eager call rules out any hand-written derivative, if anything."""
    if type(x) not in _PLAIN_TYPES:
        return "the input is a tensor subclass"
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "torch.func or forward-mode differentiation is active"
    return "torch.jit is tracing" if torch._C._is_tracing() else ""


def runs_eagerly(x: Tensor) -> bool:
    """Whether a shortcut in an `autograd.Function` may stand in for the plain ops that tracers need."""
    return not (torch.compiler.is_compiling() or settings.reference_only or unsupported_context(x))


def _use_kernel(name: str, device: torch.device, unsupported: str, reference_only: bool, _strict: bool) -> bool:
    if checking.side == "reference":
        return False
    if checking.side == "kernel":
        if unsupported:
            raise FallbackError(f"a sample of {name} does not reach its kernel: {unsupported}")
        return True
    if reference_only:
        note_path(name, "reference", "kernels are switched off")
        return False
    path, reason, _ = _Verdict("reference", unsupported) if unsupported else OPS[name].verdict(device)
    if reason:
        note_fallback(name, reason)
    else:
        note_path(name, path)
    return not reason


# All that torch.compiler.assume_constant_result does, without the seconds it takes to import the compiler:
# while tracing, the function runs for real and its result is built in.
_use_kernel._dynamo_marked_constant = True  # type: ignore[attr-defined]


class Diagnosis(NamedTuple):
    op: str
    path: str  # "cuda", "triton", "cpu" or "reference"; joined by " + " for an op made of several
    reason: str  # why, for the reference
    error: float  # the largest relative error of its results and gradients against the float64 reference
    ok: bool  # False if that error is too large, or if its kernel was set aside for a wrong answer


def diagnose(device: torch.device | str) -> list[Diagnosis]:
    """Run every op on `device`, and report the path that it takes there and how accurate it is."""
    device = torch.empty(0, device=device).device  # "cuda" becomes the current device
    diagnoses = []
    for name, op in sorted(OPS.items()):
        with strict(False):
            failed = op.verdict(device).failed if op.paths and not settings.reference_only else None
            with record_paths() as taken:
                accuracy = measure(op.samples, device, "")
        paths = " + ".join(sorted({step.path for step in taken})) or "reference"
        reasons = "; ".join(sorted({step.reason for step in taken if step.reason}))
        diagnoses.append(Diagnosis(name, paths, reasons, *(failed or accuracy)))
    return diagnoses
