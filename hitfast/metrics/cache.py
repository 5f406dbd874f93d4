"""Features of real photographs, kept between runs. An entry is found by its pixels, so none is ever stale."""

import hashlib
import logging
import os
import sqlite3
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path

import torch
from torch import Tensor

_FILE = "features-1.sqlite"  # the number changes with the way that features are computed
_log = logging.getLogger(__name__)


class FeatureCache:
    def __init__(self) -> None:
        self.path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "hitfast", _FILE)
        self._usable = True

    def features(
        self, network_key: str, kinds: Sequence[str], pixels: Tensor, compute: Callable[[Tensor], Mapping[str, Tensor]]
    ) -> dict[str, Tensor]:
        """These kinds of `compute(pixels)`, on the CPU. Only the images that are not known yet are computed."""
        digests = [hashlib.sha256(image.numpy().tobytes()).hexdigest() for image in pixels]
        keys = {kind: [f"{network_key}/{kind}/{digest}" for digest in digests] for kind in kinds}
        stored = dict(self._execute("SELECT * FROM features WHERE key = ?", [(k,) for v in keys.values() for k in v]))
        if new := [i for i in range(len(pixels)) if any(keys[kind][i] not in stored for kind in kinds)]:
            computed = compute(pixels[new])
            entries = [
                (keys[kind][i], row.numpy().tobytes())
                for kind in kinds
                for i, row in zip(new, computed[kind].cpu(), strict=True)
            ]
            self._execute("REPLACE INTO features VALUES (?, ?)", entries)
            stored.update(entries)
        joined = {kind: bytearray().join(stored[key] for key in keys[kind]) for kind in kinds}
        return {kind: torch.frombuffer(joined[kind], dtype=torch.float32).view(len(pixels), -1) for kind in kinds}

    def _execute(self, statement: str, rows: Sequence[Sequence[object]]) -> list[tuple[str, bytes]]:
        if not self._usable:
            return []
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self.path)) as database, database:
                database.execute("CREATE TABLE IF NOT EXISTS features (key TEXT PRIMARY KEY, value BLOB)")
                return [found for row in rows for found in database.execute(statement, row)]
        except (OSError, sqlite3.Error) as error:
            _log.warning("Features are not cached, because %s cannot be used: %s", self.path, error)
            self._usable = False
            return []
