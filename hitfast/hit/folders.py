"""Translating many files into a folder."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from hitfast.data.results import Job, plan_results, write_png
from hitfast.errors import InputError, naming
from hitfast.hit.model import HIT

_MOST_THREADS = 8  # each holds a decoded photograph


class FileTranslation:
    """Checks every argument and result name at once. Iterating does the work, and yields each input's results or error.

    An input gets what `HIT.translate` would give it with the same arguments, whichever other inputs there are.
    """

    def __init__(
        self,
        model: HIT,
        inputs: Sequence[Path],
        out: Path,
        to: str | None,
        like: Path | None,
        n: int,
        seed: int | None,
        *,
        native: bool,
        overwrite: bool,
    ) -> None:
        self._model, self._native, self._overwrite = model, native, overwrite
        self._choice = to, like, n, seed
        styles = model.choose_styles(*self._choice)
        self._shared_styles: Tensor | None = styles if like or seed is not None else None
        label = f"like-{like.stem}" if like else model.tree.label(model.tree.find(to or ""))
        protected = [like] if like else []
        self._jobs = plan_results(inputs, out, label, len(styles), protected=protected, overwrite=overwrite)

    def __len__(self) -> int:
        return len(self._jobs)

    def __iter__(self) -> Iterator[list[Path] | InputError]:
        # Decoding, resizing and PNG compression take longer than the network, and release the GIL.
        # At native size the network is the slow part, and one pass may fill the memory.
        pool = ThreadPoolExecutor(1 if self._native else min(torch.get_num_threads(), _MOST_THREADS))
        try:
            yield from pool.map(self._translate, self._jobs)
        finally:
            pool.shutdown(cancel_futures=True)

    def _translate(self, job: Job) -> list[Path] | InputError:
        styles = self._model.choose_styles(*self._choice) if self._shared_styles is None else self._shared_styles
        try:
            pictures = self._model.render(job.source, styles, native=self._native)
            for picture, path in zip(pictures, job.results, strict=True):
                write_png(picture, path, replace=self._overwrite)
        except InputError as error:
            return naming(job.source, error)
        return job.results
