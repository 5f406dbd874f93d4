"""Training batches, from a set that stays on the device or from one that streams."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from time import perf_counter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hitfast.console import tracked
from hitfast.data.catalog import Example
from hitfast.data.decoder import Decoder, Squares, fitting_loader, report_skipped, taken
from hitfast.data.images import from_pixels
from hitfast.data.workers import BATCH, fits, started_ahead
from hitfast.errors import InputError

_AHEAD = 8
_MOST_READ_FIRST = 10_000  # a larger set that fits is kept as it is first drawn, so that training starts at once
_WATCHED_DRAWS = 256
_MOST_FAILING = 0.9


class _Order(NamedTuple):
    images: np.ndarray
    squares: Future[Squares] | None


class Batches:
    """Random batches in fixed buffers: `load` fills them between steps, and a captured step reads `current`.

    A batch depends only on `seed` and its place in the run, so a resumed run needs no stored position, and
    streaming does not change what a run learns.

    Args:
        parts: batches a step.
        balanced: draw each leaf equally often, not each image.
        emphasis: by node, a factor on the chances of its images.
        stream: never keep the set on the device.
    """

    def __init__(
        self,
        examples: Sequence[Example],
        size: int,
        batch_size: int,
        device: torch.device,
        *,
        seed: Sequence[int] = (0,),
        parts: int = 1,
        balanced: bool = False,
        emphasis: Tensor | None = None,
        loader: str = "auto",
        stream: bool = False,
    ) -> None:
        self._device, self._seed, self._parts = device, seed, parts
        numbers = {source: i for i, source in enumerate(dict.fromkeys(source for source, _ in examples))}
        self._sources = list(numbers)
        self._image_of = np.array([numbers[source] for source, _ in examples])
        self._leaf_of = np.array([leaf for _, leaf in examples])
        chances = 1 / np.bincount(self._leaf_of)[self._leaf_of] if balanced else np.ones(len(examples))
        if emphasis is not None:
            chances *= emphasis.numpy()[self._leaf_of]
        self._bounds = chances.cumsum()[:-1] / chances.sum()

        def squares(count: int) -> Tensor:
            return torch.empty(count, size, size, 3, dtype=torch.uint8, device=device)

        self._pixels, self._leaves = squares(batch_size), torch.empty(batch_size, dtype=torch.long, device=device)
        self._decoder: Decoder | None = Decoder(size, device, fitting_loader(loader, examples))
        self.loader = self._decoder.name
        self.streams = stream or not fits(len(numbers), size, device)
        self._kept = None if self.streams else squares(len(numbers))
        self._ordered, self._arrived = np.zeros((2, len(numbers)), bool)
        self._missing = len(numbers)
        self._coming: dict[int, tuple[np.ndarray, _Order]] = {}
        self._errors: dict[int, InputError] = {}
        self._failing, self._filled = 0.0, False
        self._stalls = _Stalls(device)
        if not self.streams and len(numbers) <= _MOST_READ_FIRST:
            self._read_all()

    def load(self, step: int, part: int = 0) -> None:
        """Fill the buffers, and start on the next batches.

        A file that cannot be read is named once, and other images of the batch take its place.
        """
        place = step * self._parts + part
        for ahead in range(place, place + (1 + _AHEAD if self._decoder else 1)):
            if ahead not in self._coming:
                chosen = self._draw(ahead)
                self._coming[ahead] = chosen, self._order(self._image_of[chosen])
        chosen, order = self._coming.pop(place)
        store, rows, good = self._collect(order, self._image_of[chosen])
        self._failing += (1 - good.mean() - self._failing) * min(1, len(good) / _WATCHED_DRAWS)
        if good.any():
            used = np.resize(good.nonzero(), len(good))
            picks, leaves = self._upload(np.stack([rows[used], self._leaf_of[chosen[used]]]))
            torch.index_select(store, 0, picks, out=self._pixels)
            self._leaves.copy_(leaves)
            self._filled = True
        elif not self._filled:
            raise self._lost()

    def current(self, rng: torch.Generator) -> tuple[Tensor, Tensor]:
        """The loaded batch, mirrored at random: images [N, 3, size, size] in [-1, 1], and their leaves."""
        mirror = torch.rand(len(self._pixels), 1, 1, 1, generator=rng, device=self._device) < 0.5
        return from_pixels(torch.where(mirror, self._pixels.flip(2), self._pixels)), self._leaves

    def seconds_waited(self) -> float:
        """How long the device has stood idle for a batch since the last call, of the work that it has finished."""
        return self._stalls.take()

    def close(self) -> None:
        """Stop decoding, and free the decoder's threads and buffers."""
        if self._decoder:
            self._decoder.close()
            self._decoder = None

    @property
    def lost(self) -> InputError | None:
        """Set while next to nothing can be read, as when a drive is unplugged."""
        return self._lost() if self._failing > _MOST_FAILING else None

    def _lost(self) -> InputError:
        return InputError(f"the training images can no longer be read ({next(reversed(self._errors.values()))})")

    def _draw(self, place: int) -> np.ndarray:
        draws = np.random.default_rng([*self._seed, *divmod(place, self._parts)]).random(len(self._pixels))
        return self._bounds.searchsorted(draws, side="right")

    def _order(self, images: np.ndarray) -> _Order:
        """Have those decoded that are not kept, or on their way."""
        if not self.streams:
            images = np.unique(images[~self._ordered[images]])
            self._ordered[images] = True
        if not self._decoder or not len(images):
            return _Order(images, None)
        return _Order(images, self._decoder.submit([self._sources[image] for image in images]))

    def _collect(self, order: _Order, images: np.ndarray) -> tuple[Tensor, np.ndarray, np.ndarray]:
        """A tensor of squares, the rows of `images` in it, and which of those are good."""
        if self._kept is None:
            pixels, good = self._receive(order)
            return pixels, np.arange(len(images)), good
        if order.squares:
            pixels, good = self._receive(order)
            self._kept.index_copy_(0, self._upload(order.images), pixels)
            self._ordered[order.images] = self._arrived[order.images] = good
            self._missing -= good.sum()
            if not self._missing:
                self.close()
        return self._kept, images, self._arrived[images]

    def _receive(self, order: _Order) -> tuple[Tensor, np.ndarray]:
        assert order.squares
        if not order.squares.done():
            with self._stalls.timed():
                wait([order.squares])
        pixels, failures = taken(order.squares.result(), self._device)
        good = np.ones(len(pixels), bool)
        for row, error in failures.items():
            good[row] = False
            if (image := int(order.images[row])) not in self._errors:
                self._errors[image] = error
                report_skipped(error)
        return pixels, good

    def _read_all(self) -> None:
        everything = np.arange(len(self._sources))
        groups = np.split(everything, everything[BATCH::BATCH])
        for order in tracked(started_ahead(map(self._order, groups), _AHEAD), len(groups), "Reading images"):
            self._collect(order, order.images)
        self._stalls = _Stalls(self._device)  # start-up is not training time

    def _upload(self, values: np.ndarray) -> Tensor:
        """Without waiting for the device."""
        tensor, to_gpu = torch.from_numpy(values), self._device.type == "cuda"
        return (tensor.pin_memory() if to_gpu else tensor).to(self._device, non_blocking=to_gpu)


class _Stalls:
    """The host runs ahead of a GPU, so its waits cost only as long as the GPU has nothing left to do."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._seconds = device, 0.0
        self._marks: deque[tuple[torch.cuda.Event, torch.cuda.Event]] = deque()

    @contextmanager
    def timed(self) -> Iterator[None]:
        if self._device.type == "cuda":
            start = self._mark()
            yield
            self._marks.append((start, self._mark()))
            self._add_finished()
        else:
            started = perf_counter()
            yield
            self._seconds += perf_counter() - started

    def take(self) -> float:
        self._add_finished()
        seconds, self._seconds = self._seconds, 0.0
        return seconds

    def _mark(self) -> torch.cuda.Event:
        return torch.cuda.current_stream(self._device).record_event(torch.cuda.Event(enable_timing=True))

    def _add_finished(self) -> None:
        while self._marks and self._marks[0][1].query():
            start, end = self._marks.popleft()
            self._seconds += start.elapsed_time(end) / 1000
