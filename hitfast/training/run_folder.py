"""The folder that a training run writes: who may write it, and what lies where."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from PIL import Image

from hitfast.data.files import RUN_MARKER
from hitfast.errors import InputError
from hitfast.training import storage

MODEL_FILE = "model.safetensors"
PLOTS = ("gaussians", "divergences", "losses", "levels")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.json"
        self.model = path / MODEL_FILE
        self.best = path / "best.safetensors"
        self.checkpoint = path / "checkpoint.safetensors"
        self.log = path / "log.jsonl"
        self.samples = path / "samples"
        self._lock = FileLock(path / ".lock", timeout=0)
        self._last_seen = self._fingerprint()
        self._description: Mapping[str, Any] | None = None
        self._is_new = False

    def check_unused(self, overwrite: bool) -> None:
        """Raise unless a new run may start here. Changes nothing."""
        if not self.path.exists():
            return
        if not self.path.is_dir():
            raise InputError(f"{self.path} is a file; the run needs a new or empty folder")
        if (self.path / RUN_MARKER).exists():
            if not overwrite and any(file.exists() for file in (self.checkpoint, self.model, self.best)):
                raise InputError(f"{self.path} already holds a run; continue it with --resume, or pass --overwrite")
        elif any(not entry.name.startswith(".") for entry in self.path.iterdir()):
            raise InputError(f"{self.path} holds files that are not a hitfast run; choose a new or empty folder")

    def reserve(self, description: Mapping[str, Any]) -> None:
        """Mark the folder for a new run. An earlier run stays whole until `begin`."""
        self.path.mkdir(parents=True, exist_ok=True)
        with self.writing():
            (self.path / RUN_MARKER).touch()
        self._description, self._is_new = description, True

    def revise(self, description: Mapping[str, Any]) -> None:
        """What has changed about a resumed run, for `begin` to store."""
        self._description = description

    def begin(self) -> None:
        """Before the first write. A new run removes the files of an earlier one, and no others."""
        if self._is_new:
            earlier = [*self.path.glob("events.out.tfevents.*"), *self.samples.glob("step-*.png")]
            plots = [self.path / "plots" / f"{name}.png" for name in PLOTS]
            for file in (self.checkpoint, self.model, self.best, self.log, *earlier, *plots):
                file.unlink(missing_ok=True)
        if not self.log.exists():
            storage.write_atomically(self.log, json.dumps(storage.stamped("log", {})).encode() + b"\n")
        if self._description:
            storage.write_json(self.config, "run", self._description)
        self._description, self._is_new = None, False

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Hold the folder, unless someone else holds it or has written it since this object last did."""
        nested = self._lock.is_locked
        try:
            self._lock.acquire()
        except Timeout:
            raise InputError(f"{self.path} is being written by another trainer") from None
        try:
            if not nested and self._fingerprint() != self._last_seen:
                raise InputError(f"{self.path} was changed by another trainer; start again with resume to continue it")
            try:
                yield
            finally:
                self._last_seen = self._fingerprint()
        finally:
            self._lock.release()

    def _fingerprint(self) -> list[tuple[int, int]]:
        files = [file.stat() for file in (self.config, self.checkpoint) if file.is_file()]
        return [(status.st_ino, status.st_mtime_ns) for status in files]

    def save_sheet(self, sheet: Image.Image, step: int) -> None:
        self.samples.mkdir(exist_ok=True)
        sheet.save(self.samples / f"step-{step:07d}.png")


class Log:
    """Appends scalars to log.jsonl and to TensorBoard's events. Lines after `step`, lost with a crash, are dropped."""

    def __init__(self, run: RunFolder, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter  # slow to import

        run.begin()
        kept = [line + b"\n" for line in run.log.read_bytes().splitlines() if _step_of(line) <= step]
        storage.write_atomically(run.log, b"".join(kept))
        self._lines = run.log.open("a", buffering=1)
        self._events = SummaryWriter(run.path, purge_step=step + 1, flush_secs=10)

    def write(self, step: int, scalars: Mapping[str, float]) -> None:
        valid_json = {name: float(f"{value:.6g}") if math.isfinite(value) else None for name, value in scalars.items()}
        self._lines.write(json.dumps({"step": step, **valid_json}) + "\n")
        for name, value in scalars.items():
            self._events.add_scalar(name, value, step)

    def close(self) -> None:
        self._events.close()
        self._lines.close()


def _step_of(line: bytes) -> float:
    """Infinite for a line that a crash has torn."""
    try:
        return json.loads(line).get("step", 0)
    except (ValueError, AttributeError):
        return math.inf
