"""Writing a sequence of pictures as an animation, a strip or a folder."""

from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

from PIL import GifImagePlugin, Image

from hitfast.data.results import write_png
from hitfast.errors import InputError
from hitfast.training.outputs import check_free
from hitfast.training.sheets import contact_sheet

STRIPS = (".png", ".jpg", ".jpeg")
_MOST_IN_A_STRIP = 64


def check_destination(out: Path, frames: int, fps: float, overwrite: bool, inputs: Sequence[Path]) -> None:
    suffix = out.suffix.lower()
    if not 0.01 <= fps <= 50:  # browsers slow faster GIFs down
        raise InputError(f"--fps must be from 0.01 to 50, not {fps}")
    if suffix not in (*STRIPS, ".gif", ""):
        raise InputError(f"{out} must end in .png or .jpg for a strip or .gif for an animation, or be a folder's name")
    if suffix in STRIPS and frames > _MOST_IN_A_STRIP:
        raise InputError(f"a strip holds {_MOST_IN_A_STRIP} frames, not {frames:,}; lower --steps, or write a .gif")
    if suffix:
        check_free(out, overwrite, inputs)
    elif out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is in use; frames need a new or empty folder")


def write_frames(frames: Iterable[Image.Image], labels: Sequence[str], out: Path, fps: float) -> None:
    """Only a strip holds more than one frame in memory."""
    pictures = iter(frames)
    first = next(pictures)  # an input that cannot be used fails here, before an earlier result is touched
    if not out.suffix:
        for i, picture in enumerate(chain([first], pictures)):
            write_png(picture, out / f"{i:05d}.png", replace=False)
        return
    out.parent.mkdir(parents=True, exist_ok=True)
    partial = out.with_name(f".partial-{out.name}")
    try:
        if out.suffix.lower() in STRIPS:
            contact_sheet([[first, *pictures]], labels).save(partial, quality=95)
        else:
            _write_gif(chain([first], pictures), partial, fps)
        partial.replace(out)
    finally:
        partial.unlink(missing_ok=True)


def _write_gif(pictures: Iterable[Image.Image], path: Path, fps: float) -> None:
    """Frame by frame, each with its own palette. Pillow's `save_all` would keep them all until the end."""
    with path.open("wb") as file:
        for i, picture in enumerate(pictures):
            # The palette comes from a sample of the pixels, since median cut is the slow part.
            frame = picture.quantize(palette=picture.resize((64, 64), Image.Resampling.NEAREST).quantize())
            if i == 0:
                file.writelines(GifImagePlugin.getheader(frame, info={"loop": 0})[0])
            file.writelines(GifImagePlugin.getdata(frame, duration=round(1000 / fps, -1), include_color_table=True))
        file.write(b";")
