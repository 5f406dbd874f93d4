"""Finding the unreadable files of a set before training, and remembering the good ones."""

import hashlib
import json
import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from PIL import Image

from hitfast.console import tracked
from hitfast.data.files import Findings
from hitfast.data.images import decode, opened, orientation, square
from hitfast.data.workers import in_threads
from hitfast.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

JPEG_END = b"\xff\xd9"
_FEWEST_REMEMBERED = 1000  # fewer are checked again in a moment
_RULES = 2  # raise it when a verdict changes its meaning


class ImageFile(NamedTuple):
    """A file that passed the check. It stands for its path wherever one is taken."""

    path: str
    length: int = 0
    """In bytes. This and the rest are set only for a grey or colour JPEG, which all decoders read alike."""
    width: int = 0
    height: int = 0
    orientation: int = 1

    def __fspath__(self) -> str:
        return self.path

    def __str__(self) -> str:
        return self.path

    def square(self, size: int) -> "Tensor":
        return square(self.path, size)


def check_files(paths: Iterable[str], origin: Path, findings: Findings) -> dict[str, ImageFile]:
    """The readable ones of `paths`. A file whose size and time are as at an earlier check of `origin` is not opened."""
    memo, prefix = _memo_file(origin), os.path.join(origin, "")  # noqa: PTH118 (for the separator)
    verdicts = _recall(memo)
    good: dict[str, ImageFile] = {}
    unknown: dict[str, tuple[int, int]] = {}
    for path in paths:
        try:
            status = os.stat(path)  # noqa: PTH116 (a Path costs more than the call)
        except (OSError, ValueError) as error:
            findings.problems.append(f"Skipped: cannot read {path}: {getattr(error, 'strerror', error)}")
            continue
        known = verdicts.get(path.removeprefix(prefix))
        if known and known[0] == status.st_size and known[1] == status.st_mtime_ns:
            good[path] = ImageFile(path, *known[2:])
        elif stat.S_ISREG(status.st_mode):
            unknown[path] = status.st_size, status.st_mtime_ns
        else:
            findings.problems.append(f"Skipped: {path} is not a file")
    if not unknown:
        return good
    unchanged = len(good)
    try:
        outcomes = tracked(in_threads(_check, list(unknown)), len(unknown), "Checking files")
        for outcome, (path, stamp) in zip(outcomes, unknown.items(), strict=True):
            if isinstance(outcome, InputError):
                findings.problems.append(f"Skipped: {outcome}")
            else:
                verdicts[path.removeprefix(prefix)] = [*stamp, *outcome[1:]]
                good[path] = outcome
    finally:  # also after Ctrl-C, so that a long check goes on where it stopped
        if len(good) > unchanged and len(good) >= _FEWEST_REMEMBERED:
            with suppress(OSError):  # a missing or torn memo costs only time
                memo.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                memo.write_text(json.dumps({(key := path.removeprefix(prefix)): verdicts[key] for path in good}))
    return good


def _check(path: str) -> ImageFile | InputError:
    """JPEG and PNG show by their structure that they are whole. Other files, and doubtful ones, are decoded."""
    try:
        with opened(path) as image:
            if _is_plain_jpeg(image) and (length := _whole_length(path)):
                return ImageFile(path, length, *image.size, orientation(image))
            whole = image.format == "PNG" and _checksums_match(image)
        if not whole:
            decode(path, at_least=1)
    except InputError as error:
        return error.with_traceback(None)
    return ImageFile(path)


def _is_plain_jpeg(image: Image.Image) -> bool:
    """Grey or YCbCr. Adobe's transform 0 marks channels that are stored as they are."""
    return image.format in ("JPEG", "MPO") and image.mode in ("RGB", "L") and image.info.get("adobe_transform") != 0


def _whole_length(path: str) -> int:
    """0 unless the file ends as a JPEG does."""
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        file.seek(-len(JPEG_END), os.SEEK_END)
        return file.tell() if file.read() == JPEG_END else 0


def _checksums_match(png: Image.Image) -> bool:
    try:
        png.verify()
    except (OSError, SyntaxError):
        return False
    return True


def _memo_file(origin: Path) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111 (never raises)
    return cache / "hitfast/checked" / f"{hashlib.sha256(bytes(origin.resolve())).hexdigest()[:32]}-{_RULES}.json"


def _recall(memo: Path) -> dict[str, list[int]]:
    try:
        return json.loads(memo.read_bytes())
    except (OSError, ValueError):
        return {}
