"""`hitfast inspect`, for images with masks."""

from pathlib import Path
from typing import Any

from rich.cells import cell_len

from hitfast.data.files import Findings
from hitfast.data.masked import read_masked
from hitfast.data.masks import parse_values
from hitfast.data.results import write_png
from hitfast.errors import InputError, printable
from hitfast.objects.inspection import inspect
from hitfast.training.outputs import check_free

_COLUMNS = "train", "held_out", "instances", "clean"


def inspect_masks(
    data: Path, classes: list[str], share: float, mask_values: str | None, overlays: Path | None, findings: Findings
) -> tuple[dict[str, Any], list[str]]:
    """The report's fields, and its lines."""
    if overlays:
        if overlays.suffix.lower() != ".png":
            raise InputError(f"--overlays takes a .png file, not {overlays}")
        check_free(overlays, overwrite=False)
    listing = read_masked(data, classes, findings, share)
    found = inspect(listing, parse_values(mask_values), findings, overlays=bool(overlays))
    rows = {"": [f"{column.replace('_', ' ')}" for column in _COLUMNS]}
    rows |= {printable(name): [f"{own[column]:,}" for column in _COLUMNS] for name, own in found.counts.items()}
    width = max(map(cell_len, rows))
    lines = [name + " " * (width - cell_len(name)) + "".join(f"{c:>11}" for c in cells) for name, cells in rows.items()]
    if overlays:
        write_png(found.sheet(), overlays, replace=False)
    lines += ["", f"Overlays: {printable(overlays)}" if overlays else "To see the masks, add --overlays FILE.png."]
    classes_found = [{"name": name, **{key: own[key] for key in _COLUMNS}} for name, own in found.counts.items()]
    return {"split": "given" if listing.split_is_given else "made", "classes": classes_found}, lines
