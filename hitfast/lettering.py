"""A font for a user's text, whatever its script."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import matplotlib
from matplotlib.font_manager import findSystemFonts, get_font

from hitfast.errors import printable

_USUAL = Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf")


class Lettering(NamedTuple):
    text: str
    font: Path


@cache
def lettering(name: str) -> Lettering:
    """The installed font that has most of the characters. Any that it lacks are spelled out, not drawn as boxes."""
    text, font = printable(name), _USUAL
    needed = set(map(ord, text))
    if not needed <= _characters(font):
        font = min([font, *_installed()], key=lambda candidate: len(needed - _characters(candidate)))
    return Lettering("".join(c if ord(c) in _characters(font) else ascii(c)[1:-1] for c in text), font)


@cache
def _installed() -> list[Path]:
    """Plain sans-serif faces first. A "last resort" font has a placeholder for every character."""
    files = [Path(file) for file in findSystemFonts() if "lastresort" not in file.lower()]
    return sorted(files, key=lambda file: ("Sans" not in file.name, "Regular" not in file.name, len(file.name), file))


@cache
def _characters(font: Path) -> frozenset[int]:
    try:
        return frozenset(get_font(font).get_charmap())
    except (OSError, RuntimeError):  # such as a font of bitmaps
        return frozenset()
