"""Labelled grids of pictures."""

from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont

from hitfast.errors import printable

_SMALLEST_CELL = 96
_GAP = 2
_HEADER = 20


def contact_sheet(rows: Sequence[Sequence[Image.Image]], labels: Sequence[str]) -> Image.Image:
    """Square pictures of one size under column labels. Small ones are enlarged, so that the labels fit."""
    side = rows[0][0].width
    side *= -(-_SMALLEST_CELL // side)
    pitch = side + _GAP
    sheet = Image.new("RGB", (len(labels) * pitch - _GAP, _HEADER + len(rows) * pitch - _GAP), "white")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(13)
    for column, label in enumerate(map(printable, labels)):
        while draw.textlength(label, font) > side - 4:
            label = label.removesuffix("...")[:-1] + "..."
        draw.text((column * pitch + side / 2, _HEADER / 2), label, "black", font, anchor="mm")
        for row, pictures in enumerate(rows):
            cell = pictures[column].resize((side, side), Image.Resampling.BICUBIC)
            sheet.paste(cell, (column * pitch, _HEADER + row * pitch))
    return sheet
