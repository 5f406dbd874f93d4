"""Checks of the files and folders that commands are about to write."""

import os
from collections.abc import Iterable
from pathlib import Path

from hitfast.errors import InputError


def check_free(path: Path, overwrite: bool, inputs: Iterable[Path] = ()) -> None:
    """Raise unless a file may be written here. An input is never replaced."""
    if path.is_dir():
        raise InputError(f"{path} is a folder; give the name of a file")
    if path.exists() and any(source.exists() and path.samefile(source) for source in inputs):
        raise InputError(f"{path} is an input, and the result would replace it; choose another --out")
    if os.path.lexists(path) and not overwrite:
        raise InputError(f"{path} already exists; choose another --out, or pass --overwrite")
    check_writable(path.parent)


def check_writable(folder: Path) -> None:
    """Raise unless the folder takes new files, or can be made. It is better known before the work than after."""
    nearest = next(place for place in (folder, *folder.absolute().parents) if place.exists())
    if not nearest.is_dir():
        raise InputError(f"{nearest} is a file, not a folder; choose another place")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"{nearest} is read-only; choose another place, or change its permissions")
