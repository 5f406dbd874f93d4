"""Finding image files, and reading their categories from the folders that hold them."""

import logging
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from hitfast.data.tree import Category, as_category
from hitfast.errors import InputError, listed, printable

# HEIC is listed although Pillow needs a plug-in for it: a photograph that cannot be read is named, not passed over.
IMAGE_NAME = re.compile(r".*\.(jpe?g|jpe|jfif|mpo|png|webp|avif|hei[cf]|bmp|gif|tiff?|p[pg]m|jp2)", re.I | re.S)
RUN_MARKER = ".hitfast-run"  # a run folder may lie among the photographs, and its sample sheets are not a category
_HELD_OUT = ("val", "valid", "validation", "test")
_SPLITS = {"train", *_HELD_OUT}
_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir")
_log = logging.getLogger(__name__)

Labelled = list[tuple[Path, Category]]


@dataclass(frozen=True)
class Listing:
    train: Labelled
    held_out: Labelled


def image_files(folder: Path, _above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Every image under a folder, in name order. Links are followed, except those that lead back up."""
    real = folder.resolve()
    if any(parent.is_relative_to(real) for parent in _above):
        return
    with os.scandir(folder) as scan:
        entries = sorted(scan, key=lambda entry: entry.name)
    for entry in entries:
        path = folder / entry.name
        if entry.name.startswith(".") or entry.name in _SYSTEM_FOLDERS:
            continue
        if path.is_dir():
            if not (path / RUN_MARKER).exists():
                yield from image_files(path, _above | {real})
        elif IMAGE_NAME.fullmatch(entry.name):
            yield path


def list_folder(root: Path) -> Listing:
    """Label each image by its folders. A `train` folder, alone or beside `val` or `test`, marks a split."""
    if not root.is_dir():
        problem = "is not a folder" if root.exists() else "does not exist"
        raise InputError(f"{root} {problem}; give a folder with one subfolder for each category")
    files = [(path, as_category(path.parent.relative_to(root).parts)) for path in image_files(root)]
    if not files:
        raise InputError(f"{root} holds no images; they belong in one subfolder for each category")
    top = {category[0].lower() for _, category in files if category}
    # Beside `car` and `bus`, `train` is a vehicle.
    is_split = "train" in top and (top <= _SPLITS or not top.isdisjoint(_HELD_OUT))
    if not is_split:
        return Listing(files, [])

    if others := sorted({category[0] for _, category in files if category and category[0].lower() not in _SPLITS}):
        _log.warning("Not used, because they lie beside the train folder: %s", printable(listed(others)))

    def under(*names: str) -> Labelled:
        return [(path, category[1:]) for path, category in files if category and category[0].lower() in names]

    return Listing(under("train"), under(*_HELD_OUT))
