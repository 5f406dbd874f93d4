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


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.json"
        self.model = path / MODEL_FILE
        self.checkpoint = path / "checkpoint.safetensors"
        self.log = path / "log.jsonl"
        self.samples = path / "samples"
        self._lock = FileLock(path / ".lock", timeout=0)
        self._last_seen = self._fingerprint()
        self._reserved: Mapping[str, Any] | None = None

    def check_unused(self, overwrite: bool) -> None:
        """Raise unless a new run may start here. Changes nothing."""
        if not self.path.exists():
            return
        if not self.path.is_dir():
            raise InputError(f"{self.path} is a file; the run needs a new or empty folder")
        if (self.path / RUN_MARKER).exists():
            if not overwrite and (self.checkpoint.exists() or self.model.exists()):
                raise InputError(f"{self.path} already holds a run; continue it with --resume, or pass --overwrite")
        elif any(not entry.name.startswith(".") for entry in self.path.iterdir()):
            raise InputError(f"{self.path} holds files that are not a hitfast run; choose a new or empty folder")

    def reserve(self, description: Mapping[str, Any]) -> None:
        """Mark the folder for a new run. An earlier run stays whole until `begin`."""
        self.path.mkdir(parents=True, exist_ok=True)
        with self.writing():
            (self.path / RUN_MARKER).touch()
        self._reserved = description

    def begin(self) -> None:
        """Before a new run's first write: remove the files of an earlier run, and no others."""
        if self._reserved is None:
            return
        earlier = [*self.path.glob("events.out.tfevents.*"), *self.samples.glob("step-*.png")]
        for file in (self.checkpoint, self.model, self.log, *earlier):
            file.unlink(missing_ok=True)
        storage.write_json(self.config, "run", self._reserved)
        self.log.write_text(json.dumps(storage.stamped("log", {})) + "\n")
        self._reserved = None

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
        if run.log.exists():
            whole = [line for line in run.log.read_bytes().splitlines(keepends=True) if line.endswith(b"\n")]
            kept = [line for line in whole if json.loads(line).get("step", 0) <= step]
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
