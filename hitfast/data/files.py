"""Finding image files."""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path

from hitfast.errors import InputError, printable

# HEIC is listed even without its plug-in: a photograph that cannot be read is named, not passed over.
IMAGE_SUFFIX = r"\.(?:jpe?g|jpe|jfif|mpo|png|webp|avif|hei[cf]|bmp|gif|tiff?|p[pg]m|jp2)"
IMAGE_NAME = re.compile(f".*{IMAGE_SUFFIX}", re.I | re.S)
RUN_MARKER = ".hitfast-run"  # a run folder may lie among the photographs, and its sample sheets are not a category
_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")
_MOST_VISITS = 100  # n folders that link to each other have n! paths
_log = logging.getLogger(__name__)


@dataclass
class Findings:
    """What a reading of the data left out, or took in a way that its owner may not expect."""

    problems: list[str] = field(default_factory=list)
    other_files: list[str] = field(default_factory=list)
    """Those without an image extension."""


def image_folders(root: Path, findings: Findings) -> Iterator[tuple[tuple[str, ...], list[str]]]:
    """Each folder that has images or no subfolder: its names below `root`, and its images, in name order.

    Links are followed, except those that lead back up.
    """
    visits: Counter[Path] = Counter()
    waiting: list[tuple[Path, tuple[str, ...], tuple[Path, ...]]] = [(root, (), ())]
    while waiting:
        folder, names, above = waiting.pop()
        real = folder.resolve()
        if folder.is_symlink() and any(parent.is_relative_to(real) for parent in above):
            findings.problems.append(f"Not followed: {folder} is a link to a folder above itself")
            continue
        visits[real] += 1
        if visits[real] > _MOST_VISITS:
            raise InputError(f"links lead to {real} in more than {_MOST_VISITS} ways; remove links such as {folder}")
        try:
            with os.scandir(folder) as scan:
                entries = sorted(scan, key=attrgetter("name"))
        except OSError as error:
            findings.problems.append(f"Skipped: cannot read {folder}: {error.strerror}")
            continue
        if names and os.path.lexists(folder / RUN_MARKER):
            continue
        images, inner = _sort_out(entries, findings)
        if images or not inner:
            yield names, images
        waiting += [(folder / name, (*names, name), (*above, real)) for name in reversed(inner)]


def image_files(folder: Path) -> list[Path]:
    """Every image under a folder."""
    findings = Findings()
    files = [Path(path) for _, paths in image_folders(folder, findings) for path in paths]
    for problem in findings.problems:
        _log.warning("%s", printable(problem))
    return files


def _sort_out(entries: list[os.DirEntry[str]], findings: Findings) -> tuple[list[str], list[str]]:
    """The paths of the images, and the names of the subfolders."""
    images, folders = [], []
    for entry in entries:
        if entry.name.startswith(".") or entry.name in _SYSTEM_FOLDERS:
            continue
        broken = entry.is_symlink() and not os.path.exists(entry)  # noqa: PTH110 (Path.exists may raise)
        if not broken and entry.is_dir():
            folders.append(entry.name)
        elif IMAGE_NAME.fullmatch(entry.name):
            images.append(entry.path)
        elif broken:
            findings.problems.append(f"Skipped: {entry.path} is a broken link")
        else:
            findings.other_files.append(entry.path)
    return images, folders
