"""Labelled grids of pictures."""

from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont

_SMALLEST_CELL = 96
_GAP = 2
_HEADER = 20
_FONT_SIZE = 13


def contact_sheet(rows: Sequence[Sequence[Image.Image]], labels: Sequence[str]) -> Image.Image:
    """Pictures of one size under column labels. Narrow ones are enlarged, so that the labels fit."""
    width, height = (side * -(-_SMALLEST_CELL // rows[0][0].width) for side in rows[0][0].size)
    across, down = width + _GAP, height + _GAP
    sheet = Image.new("RGB", (len(labels) * across - _GAP, _HEADER + len(rows) * down - _GAP), "white")
    draw = ImageDraw.Draw(sheet)
    for column, name in enumerate(labels):
        label, font = _with_font(name)
        draw.text((column * across + width / 2, _HEADER / 2), _fitted(label, font, width - 4), "black", font, "mm")
        for row, pictures in enumerate(rows):
            cell = pictures[column].resize((width, height), Image.Resampling.BICUBIC)
            sheet.paste(cell, (column * across, _HEADER + row * down))
    return sheet


def _with_font(name: str) -> tuple[str, ImageFont.FreeTypeFont | ImageFont.ImageFont]:
    if name.isascii() and name.isprintable():
        return name, ImageFont.load_default(_FONT_SIZE)
    from hitfast.lettering import lettering  # imports matplotlib

    text, file = lettering(name)
    return text, ImageFont.truetype(file, _FONT_SIZE)


def _fitted(label: str, font: ImageFont.FreeTypeFont | ImageFont.ImageFont, width: int) -> str:
    """Shortened in the middle: names that begin alike differ at their ends."""
    shown, kept = label, min(len(label), width)
    while font.getlength(shown) > width:
        kept -= 1
        shown = f"{label[: (kept + 1) // 2]}...{label[len(label) - kept // 2 :]}"
    return shown
