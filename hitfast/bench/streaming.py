"""The steady rate at which JPEG files become batches on the device, once start-up is over."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import DataLoader, RandomSampler

from hitfast.bench.timing import Timing, measure
from hitfast.data.batches import Batches
from hitfast.data.catalog import read_catalog
from hitfast.data.workers import core_count

FILE_SIDE, SIZE = 512, 128
_BATCHES_A_CORE = 8  # in a round: workers finish in bursts, and a shorter round would time a queue being emptied


def photograph(seed: int, side: int) -> Image.Image:
    """Noise at a quarter of the size, enlarged: it has detail for JPEG to encode, as a flat drawing would not."""
    noise = np.random.default_rng(seed).integers(64, 192, (side // 4, side // 4, 3), dtype=np.uint8)
    return Image.fromarray(noise).resize((side, side), Image.Resampling.BILINEAR)


def time_batches(device: torch.device, files: int, batch_size: int) -> Timing:
    """The batches of `hitfast train --stream`."""
    with _jpegs(files) as folder:
        examples, steps = read_catalog(folder, 0).train, count()
        with closing(Batches(examples, SIZE, batch_size, device, stream=True)) as batches:
            return _steady(lambda: batches.load(next(steps)), device)


def time_data_loader(device: torch.device, files: int, batch_size: int) -> Timing:
    """PyTorch's at its fastest: a process for each core, one endless epoch, and bytes in pinned memory."""
    with _jpegs(files) as folder:
        paths: Any = sorted(folder.glob("*/*.jpg"))
        loader = DataLoader(
            paths,
            batch_size,
            sampler=RandomSampler(paths, replacement=True, num_samples=2**40),
            num_workers=core_count(),
            collate_fn=_read_at_a_fraction,
            pin_memory=device.type == "cuda",
        )
        batches: Iterator[Tensor] = iter(loader)
        try:
            return _steady(lambda: next(batches).to(device, non_blocking=True), device)
        finally:
            batches = iter(())  # which ends the workers before their files go


@contextmanager
def _jpegs(files: int) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        for i in range(files):
            (leaf := Path(folder, "ab"[i % 2])).mkdir(exist_ok=True)
            photograph(i, FILE_SIDE).save(leaf / f"{i}.jpg", quality=90)
        yield Path(folder)


def _steady(next_batch: Callable[[], object], device: torch.device) -> Timing:
    """The time of one batch. The first round, which starts the workers, counts only as the first call."""
    batches = _BATCHES_A_CORE * core_count()

    def one_round() -> None:
        for _ in range(batches):
            next_batch()

    return measure(one_round, device, repeats=batches, graph=False)


def _read_at_a_fraction(files: list[Path]) -> Tensor:
    """libjpeg scales all the way down. That is quicker than our half and a bicubic filter, and a little coarser."""
    squares = []
    for file in files:
        with Image.open(file) as image:
            image.draft("RGB", (SIZE, SIZE))
            squares.append(np.asarray(ImageOps.fit(image, (SIZE, SIZE))))
    return torch.from_numpy(np.stack(squares))
