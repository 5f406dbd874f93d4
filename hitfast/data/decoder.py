"""Many images to squares on a device: through DALI where it can, and through Pillow's threads for the rest."""

import logging
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hitfast.console import tracked
from hitfast.data.catalog import Example
from hitfast.data.checking import ImageFile
from hitfast.data.groups import Source
from hitfast.data.workers import BATCH, started_ahead, thread_count
from hitfast.errors import InputError, listed, printable

LOADERS = ("auto", "dali", "pillow")
_BATCHES_AT_ONCE = 3
_CPU = torch.device("cpu")
_log = logging.getLogger(__name__)


class Squares(NamedTuple):
    pixels: Tensor
    """[N, size, size, 3] uint8."""
    failures: dict[int, InputError]
    """By row. Those rows of `pixels` mean nothing."""


_under_way: set[Future[Squares]] = set()


def finish_decoding() -> None:
    """Wait until no decoder is at work. A graph's capture fails if another thread synchronises the GPU, as DALI may."""
    wait(_under_way.copy())


class Decoder:
    """By default DALI is used for a GPU if it is installed. Either way, the squares are those of `images.square`."""

    def __init__(self, size: int, device: torch.device, loader: str = "auto") -> None:
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        self._size, self._device = size, device
        self._batches = ThreadPoolExecutor(_BATCHES_AT_ONCE, "hitfast-batches")
        self._images = ThreadPoolExecutor(thread_count(), "hitfast-pillow")
        self._own = threading.local()
        self._dali: Any = _choose_dali(loader, device)
        self._insists = loader == "dali"

    @property
    def name(self) -> str:
        return "DALI" if self._dali else "Pillow"

    def submit(self, sources: Sequence[Source]) -> Future[Squares]:
        """Decode in the background, without waiting for the device's other work. Pass the result to `taken`."""
        _under_way.add(batch := self._batches.submit(self._decode, sources))
        batch.add_done_callback(_under_way.discard)
        return batch

    def close(self) -> None:
        self._batches.shutdown(cancel_futures=True)
        self._images.shutdown()

    def _decode(self, sources: Sequence[Source]) -> Squares:
        if self._device.type != "cuda":
            return self._decode_on(_CPU, sources)
        if not hasattr(self._own, "stream"):
            self._own.stream = torch.cuda.Stream(self._device, priority=-1)
        with torch.cuda.device(self._device), torch.cuda.stream(self._own.stream):
            squares = self._decode_on(self._device, sources)
        self._own.stream.synchronize()
        return squares

    def _decode_on(self, device: torch.device, sources: Sequence[Source]) -> Squares:
        pixels = torch.empty(len(sources), self._size, self._size, 3, dtype=torch.uint8, device=device)
        dali = self._dali
        plain = {row: source for row, source in enumerate(sources) if dali and dali.takes(source)}
        tasks = {row: self._submit_one(source) for row, source in enumerate(sources) if row not in plain}
        if plain:
            tasks |= {row: self._submit_one(sources[row]) for row in self._through_dali(dali, plain, pixels)}
        results = {row: task.result() for row, task in tasks.items()}
        if good := {row: result for row, result in results.items() if isinstance(result, Tensor)}:
            pixels[torch.tensor(list(good), device=device)] = torch.stack(list(good.values())).to(device)
        return Squares(pixels, {row: result for row, result in results.items() if isinstance(result, InputError)})

    def _submit_one(self, source: Source) -> Future[Tensor | InputError]:
        return self._images.submit(_square_or_error, source, self._size)

    def _through_dali(self, dali: Any, files: dict[int, Source], out: Tensor) -> list[int]:
        """Returns the rows that are left: all of them if DALI does not work, as under a driver older than it."""
        try:
            if not hasattr(self._own, "pipeline"):
                threads = max(1, thread_count() // _BATCHES_AT_ONCE)
                self._own.pipeline = dali.JpegPipeline(self._size, out.device, threads)
            return self._own.pipeline.decode(files, out)
        except RuntimeError as error:
            if self._dali:
                self._dali = _do_without_dali(error, self._insists)
            return list(files)


def fitting_loader(loader: str, examples: Sequence[Example]) -> str:
    """DALI takes a second to import, and reads only JPEGs for us."""
    has_jpegs = any(isinstance(source, ImageFile) and source.length for source, _ in examples)
    return "pillow" if loader == "auto" and not has_jpegs else loader


def taken(squares: Squares, device: torch.device) -> Squares:
    """For use on the current stream. Without this, the decoder's stream could reuse the memory too early."""
    if squares.pixels.is_cuda:
        squares.pixels.record_stream(torch.cuda.current_stream(squares.pixels.device))
    return Squares(squares.pixels.to(device), squares.failures)


def square_batches(
    examples: Sequence[Example], size: int, device: torch.device = _CPU, loader: str = "auto"
) -> Iterator[tuple[Tensor, list[Example]]]:
    """Squares [up to 64, size, size, 3] on `device`, with their examples. An unreadable one is named and left out."""
    batches = [examples[i : i + BATCH] for i in range(0, len(examples), BATCH)]
    with closing(Decoder(size, device, fitting_loader(loader, examples))) as decoder:
        tasks = (decoder.submit([source for source, _ in batch]) for batch in batches)
        for task, batch in zip(started_ahead(tasks, _BATCHES_AT_ONCE), batches, strict=True):
            pixels, failures = taken(task.result(), device)
            for error in failures.values():
                report_skipped(error)
            if good := [row for row in range(len(batch)) if row not in failures]:
                yield pixels[good] if failures else pixels, [batch[row] for row in good]


def read_squares(
    examples: Sequence[Example], size: int, device: torch.device = _CPU, loader: str = "auto"
) -> tuple[Tensor, Tensor]:
    """All of `square_batches` at once: [N, size, size, 3] uint8 and the [N] leaves, on `device`."""
    pixels = torch.empty(len(examples), size, size, 3, dtype=torch.uint8, device=device)
    leaves: list[int] = []
    batches = square_batches(examples, size, device, loader)
    for squares, read in tracked(batches, -(-len(examples) // BATCH), "Reading images"):
        pixels[len(leaves) : len(leaves) + len(read)] = squares
        leaves += [leaf for _, leaf in read]
    return pixels[: len(leaves)], torch.tensor(leaves, dtype=torch.long, device=device)


def report_skipped(error: InputError) -> None:
    _log.warning("Skipped: %s", printable(error))


def _square_or_error(source: Source, size: int) -> Tensor | InputError:
    try:
        return source.square(size)
    except InputError as error:
        return InputError(str(error))  # without the traceback, whose frames hold the image


def _choose_dali(loader: str, device: torch.device) -> Any:
    if loader not in LOADERS:
        raise InputError(f"the loader must be one of {listed(LOADERS)}, not {loader!r}")
    if loader == "pillow" or (loader == "auto" and device.type != "cuda"):
        return None
    if not (find_spec("nvidia") and find_spec("nvidia.dali")):
        if loader == "dali":
            raise InputError("DALI is not installed; for hitfast's dali extra, run pip install nvidia-dali-cuda130")
        return None
    try:
        return import_module("hitfast.data.dali")
    except (ImportError, OSError, RuntimeError) as error:
        return _do_without_dali(error, loader == "dali")


def _do_without_dali(error: Exception, insists: bool) -> Any:
    cause = " ".join(str(error).split())[:200]
    if insists:
        raise InputError(f"DALI does not work here: {cause}") from error
    _log.warning("Decoding with Pillow, because DALI does not work here: %s", cause)
