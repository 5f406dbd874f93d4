"""Naming and writing result files so that none replaces an input, another result, or earlier work."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from hitfast.data.files import image_files
from hitfast.errors import InputError

_UNSAFE_IN_NAMES = re.compile(r'[\x00-\x1f\x7f/\\:*?"<>|]')


class Job(NamedTuple):
    source: Path
    results: list[Path]


def plan_results(
    inputs: Sequence[Path],
    out: Path,
    label: str,
    n: int,
    *,
    protected: Sequence[Path],
    overwrite: bool,
    ending: str = ".png",
) -> list[Job]:
    """For each image in `inputs`, the `n` files `out/<name>_<label>[_<k>]<ending>`. Subfolders are kept."""
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file; --out takes a folder")
    if not out.exists() and out.suffix.lower() in (".png", ".jpg", ".jpeg"):
        raise InputError(f"--out takes a folder, not a file name such as {out}")
    label = _UNSAFE_IN_NAMES.sub("_", label)
    tags = [label] if n == 1 else [f"{label}_{k:0{len(str(n))}d}" for k in range(1, n + 1)]
    stems = _distinct_stems(_expand(inputs, out))
    jobs = [Job(source, [out / f"{stem}_{tag}{ending}" for tag in tags]) for source, stem in stems.items()]

    taken = [path for job in jobs for path in job.results if os.path.lexists(path)]
    originals = {_identity(path) for path in (*stems, *protected)} - {None} if taken else set()
    if clash := next((path for path in taken if _identity(path) in originals), None):
        raise InputError(f"{clash} is an input, and a result would replace it; choose another --out")
    if taken and not overwrite:
        others = f" (and {len(taken) - 1} more)" if len(taken) > 1 else ""
        raise InputError(f"{taken[0]} already exists{others}; choose another --out, or pass --overwrite")
    return jobs


def write_png(image: Image.Image, path: Path, *, replace: bool) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if replace:
        path.unlink(missing_ok=True)  # writing through a link would change some other file
    with path.open("xb") as file:
        try:
            image.save(file, "PNG", compress_level=1)
        except BaseException:
            path.unlink()
            raise


def _expand(inputs: Sequence[Path], out: Path) -> dict[Path, Path]:
    """Each image once, with its path below the argument that named it."""
    found: dict[str, tuple[Path, Path]] = {}
    for given in inputs:
        if not given.exists():
            raise InputError(f"{given} does not exist")
        files = [(given, Path(given.name))]
        if given.is_dir():
            files = [(file, file.relative_to(given)) for file in image_files(given)]
            if (inner := out.resolve()) != given.resolve() and inner.is_relative_to(given.resolve()):
                earlier_results = inner.relative_to(given.resolve())
                files = [(file, name) for file, name in files if not name.is_relative_to(earlier_results)]
            if not files:
                raise InputError(f"{given} holds no images")
        for file, name in files:
            found.setdefault(os.path.abspath(file), (file, name))  # noqa: PTH100 (a link keeps its own name)
    return dict(found.values())


def _distinct_stems(names: dict[Path, Path]) -> dict[Path, Path]:
    """Inputs that would share a name keep their extensions, or else the folders that tell them apart."""

    def key(stem: Path) -> str:  # as the laxest file system compares names
        return unicodedata.normalize("NFC", str(stem)).casefold()

    def clashing(stems: dict[Path, Path]) -> list[Path]:
        counts = Counter(map(key, stems.values()))
        return [source for source, stem in stems.items() if counts[key(stem)] > 1]

    if same_name := clashing(names):
        placed = {source: source.parent.resolve() / source.name for source in same_name}
        common = os.path.commonpath([path.parent for path in placed.values()])
        names = names | {source: path.relative_to(common) for source, path in placed.items()}
    stems = {source: name.with_suffix("") for source, name in names.items()}
    stems |= {source: names[source] for source in clashing(stems)}
    if still := clashing(stems):
        twin = next(source for source in still[1:] if key(stems[source]) == key(stems[still[0]]))
        raise InputError(f"{still[0]} and {twin} would give results of the same name; rename one")
    return stems


def _identity(path: Path) -> tuple[int, int] | None:
    return ((status := path.stat()).st_dev, status.st_ino) if path.exists() else None
