"""Seeing and steering which path the ops take.

The settings hold for the whole process, not one thread, because autograd runs backward on threads of its own.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple


class FallbackError(RuntimeError):
    """An op would have taken its reference under `strict`."""


class FallbackWarning(RuntimeWarning):
    """A kernel that should serve this device cannot, so its op takes the reference."""


class PathTaken(NamedTuple):
    op: str  # "adain", or "adain backward"
    path: str  # "cuda", "triton", "cpu" or "reference"
    reason: str = ""  # why, for the reference


def _switched_on(variable: str) -> bool:
    return os.environ.get(variable, "0") not in ("", "0")


@dataclass
class _Settings:
    strict: bool = _switched_on("HITFAST_STRICT")
    reference_only: bool = _switched_on("HITFAST_REFERENCE_ONLY")
    log: bool = _switched_on("HITFAST_LOG_PATHS")
    recordings: dict[int, list[PathTaken]] = field(default_factory=dict)


settings = _Settings()
_logged: set[PathTaken] = set()


@contextmanager
def record_paths() -> Iterator[list[PathTaken]]:
    """Collect the path of every op called inside, forward and backward, in order."""
    taken: list[PathTaken] = []
    settings.recordings[id(taken)] = taken
    try:
        yield taken
    finally:
        del settings.recordings[id(taken)]


def strict(enabled: bool = True) -> AbstractContextManager[None]:
    """Inside, an op that would fall back to its reference raises `FallbackError`. Also HITFAST_STRICT=1."""
    return _setting("strict", enabled)


def reference_only(enabled: bool = True) -> AbstractContextManager[None]:
    """Inside, every op takes its plain PyTorch reference, even under `strict`. Also HITFAST_REFERENCE_ONLY=1."""
    return _setting("reference_only", enabled)


@contextmanager
def _setting(name: str, value: bool) -> Iterator[None]:
    before = getattr(settings, name)
    setattr(settings, name, value)
    try:
        yield
    finally:
        setattr(settings, name, before)


def note_path(op: str, path: str, reason: str = "") -> None:
    """Tell whoever is listening which path an op took."""
    if settings.recordings or settings.log:
        taken = PathTaken(op, path, reason)
        for recording in list(settings.recordings.values()):
            recording.append(taken)
        if settings.log and taken not in _logged:
            _logged.add(taken)
            print(f"hitfast: {op} -> {path}" + (f" ({reason})" if reason else ""), file=sys.stderr)


def note_fallback(op: str, reason: str) -> None:
    if settings.strict:
        raise FallbackError(f"{op} would take its PyTorch reference: {reason}")
    note_path(op, "reference", reason)
