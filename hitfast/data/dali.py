"""DALI's decoding and resizing, for the files that it reads as Pillow does. Importing this needs DALI."""

import io
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from nvidia.dali import Pipeline, fn
from nvidia.dali.types import DALIDataType, DALIInterpType
from PIL import Image
from torch import Tensor

from hitfast.data.checking import JPEG_END, ImageFile
from hitfast.data.images import square
from hitfast.data.turns import TURNS
from hitfast.data.workers import BATCH

_MOST_PIXELS = 2**25  # DALI decodes at full size; a larger file is left to Pillow, which decodes a fraction
_PIXELS_A_RUN = 2**27
_MOST_MEAN_GAP = 3  # grey levels, on the test card


class JpegPipeline:
    """Runs on the GPU of a CUDA device, and otherwise on the CPU. For one thread at a time."""

    def __init__(self, size: int, device: torch.device, threads: int) -> None:
        self._size, self._device, self._threads = size, device, threads
        self._suspects: set[ImageFile] = set()
        self._start()

    def decode(self, files: dict[int, ImageFile], out: Tensor) -> list[int]:
        """Write each file's square to its row of `out`. Returns the rows that are left for Pillow."""
        left = [row for row, file in files.items() if file in self._suspects]
        for rows in _runs({row: file for row, file in files.items() if file not in self._suspects}):
            contents = {row: content for row in rows if (content := _read_unchanged(files[row])) is not None}
            try:
                if contents:
                    squares = self._run(list(contents.values()), [files[row] for row in contents])
                    out[torch.tensor(list(contents), device=out.device)] = squares.to(out.device)
            except RuntimeError:  # DALI does not say which file it failed on, and is unusable afterwards
                self._suspects.update(files[row] for row in contents)
                contents = {}
                self._start()
            left += [row for row in rows if row not in contents]
        return left

    def _run(self, contents: list[np.ndarray], files: Sequence[ImageFile]) -> Tensor:
        sides = np.array([(file.height, file.width) for file in files], np.float32)
        margins = (1 - sides.min(1, keepdims=True) / sides) / 2
        (batch,) = self._pipeline.run(jpegs=contents, starts=margins, ends=1 - margins)
        squares = torch.from_dlpack(batch.as_tensor()).clone()
        for i, file in enumerate(files):  # turning commutes with taking the central square
            if turn := TURNS.get(file.orientation):
                squares[i] = squares[i].transpose(0, int(turn.swaps)).flip(turn.reverses).clone()
        if squares.is_cuda:
            torch.cuda.current_stream(squares.device).synchronize()  # before DALI takes its buffer back
        return squares

    def _start(self) -> None:
        """Raises RuntimeError unless DALI reads a test card as Pillow does. Some of its libraries load only then."""
        self._pipeline = self._build()
        colours = np.random.default_rng(0).integers(0, 256, (4, 6, 3), dtype=np.uint8)
        Image.fromarray(colours).resize((384, 256)).save(card := io.BytesIO(), "JPEG")
        found = self._run([np.frombuffer(card.getvalue(), np.uint8)], [ImageFile("", width=384, height=256)])
        gap = (found[0].cpu().float() - square(Image.open(card), self._size)).abs().mean()
        if gap > _MOST_MEAN_GAP:
            raise RuntimeError(f"its test card is {gap:.0f} grey levels from Pillow's")

    def _build(self) -> Any:
        gpu = self._device.index if self._device.type == "cuda" else None
        pipeline = Pipeline(BATCH, self._threads, gpu, prefetch_queue_depth=1)
        with pipeline:
            images = fn.decoders.image(
                fn.external_source(name="jpegs", dtype=DALIDataType.UINT8),
                device="cpu" if gpu is None else "mixed",
                adjust_orientation=False,  # Pillow's reading of the tags counts
                affine=False,  # several pipelines would pin their threads to the same cores
                jpeg_fancy_upsampling=True,
            )
            starts, ends = (fn.external_source(name=name, dtype=DALIDataType.FLOAT) for name in ("starts", "ends"))
            region: dict[str, Any] = {"roi_start": starts, "roi_end": ends, "roi_relative": True}
            squares = fn.resize(images, size=[self._size] * 2, interp_type=DALIInterpType.INTERP_CUBIC, **region)
            pipeline.set_outputs(squares)
        pipeline.build()
        return pipeline


def takes(source: object) -> bool:
    return isinstance(source, ImageFile) and 0 < source.width * source.height <= _MOST_PIXELS


def _runs(files: dict[int, ImageFile]) -> Iterator[list[int]]:
    rows: list[int] = []
    pixels = 0
    for row, file in files.items():
        if len(rows) == BATCH or pixels > _PIXELS_A_RUN:
            yield rows
            rows, pixels = [], 0
        rows.append(row)
        pixels += file.width * file.height
    yield rows


def _read_unchanged(file: ImageFile) -> np.ndarray | None:
    """DALI would fill in a file that was cut short since the check."""
    try:
        with open(file.path, "rb", buffering=0) as stream:  # noqa: PTH123 (a Path costs more than the call)
            content = stream.read(file.length + 1)
    except OSError:
        return None
    return np.frombuffer(content, np.uint8) if len(content) == file.length and content.endswith(JPEG_END) else None
