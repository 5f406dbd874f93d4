"""Reading a table of images and their categories: a spreadsheet's CSV, or a list of `path label` lines."""

import csv
import io
import json
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from hitfast.data.files import IMAGE_NAME, IMAGE_SUFFIX, Findings
from hitfast.data.layouts import HELD_OUT_BY_SPLIT, Listed
from hitfast.data.tree import Category, as_category
from hitfast.errors import InputError, listed

MAX_BYTES = 2**30
_SEPARATORS = (",", ";", "\t", "|", " ")
_PROBED_LINES = 200
_LIST_LINE = re.compile(f"[\"']?(.*?{IMAGE_SUFFIX})[\"']?\\s+[\"']?(.*?)[\"']?", re.I)
_PATH_TITLE = re.compile(r"(image|img|photo|file)s?(file)?(path|name)?|(relative|full)?path")
_CATEGORY_TITLE = re.compile(r"(category|categories|label|class|classes|domain)s?(path|name)?")
_SPLIT_TITLE = re.compile(r"split|set|subset|partition")
_NO_VALUE = re.compile(r"#?N/A|#[A-Z/0]+[!?]", re.I)  # a spreadsheet's error values
_LOST_LETTERS = re.compile(r"(^|[/\\;|])\s*\?|\?[?\w]|\ufffd")  # what is saved for those that a code page lacks

Row = tuple[int, list[str]]
"""A line's number and its cells."""


class _Columns(NamedTuple):
    path: int
    category: int
    split: int | None


def list_manifest(file: Path, findings: Findings, leaves: Collection[Category] = ()) -> list[Listed]:
    """The images of each category and side. Paths are relative to the file's folder.

    Given a trained model's `leaves`, it takes those as they are named.
    """
    rows = _read_rows(file)
    first = next((i for i, (_, cells) in enumerate(rows) if _is_record(cells)), None)
    if first is None:
        raise InputError(
            f"{file} has no line with an image and its category, such as photos/1.jpg,dog/samoyed; "
            "give a folder, a CSV file or a list of 'path label' lines"
        )
    header, columns = _find_columns(file, rows, first)
    titles = rows[header][1] if header >= 0 else None
    folder = str(file.parent.resolve())
    found: dict[tuple[Category, bool], set[str]] = defaultdict(set)
    for line, cells in rows[header + 1 :]:
        if cells == titles or (cells[0].startswith("#") and not _is_record(cells)):
            continue
        path, labels, split = (cells[i] if i is not None and i < len(cells) else "" for i in columns)
        categories = _categories(labels)
        if "\n" in path + labels or "\r" in path + labels:
            raise InputError(f"line {line} of {file} ends a name that spans lines; is a quote left open above it?")
        if not path or not categories:
            lack = f"gives no category for {path}" if path else "names no image"
            findings.problems.append(f"Skipped: line {line} of {file} {lack}")
            continue
        if len(cells) > max(len(titles or ()), len(rows[first][1])):
            raise InputError(f"line {line} of {file} has more cells than the lines above it; quote a cell with a comma")
        if _LOST_LETTERS.search(labels) and not all(map(partial(_leads_to, leaves), categories)):
            raise InputError(
                f"line {line} of {file} has the category {labels!r}, whose letters seem to have been lost in saving; "
                "save the original table as CSV UTF-8"
            )
        if re.fullmatch(r"[-+.\d]+(\s+[-+.\d]+)+", labels):
            raise InputError(f"line {line} of {file} has several numbers as its label; give one category a line")
        if (held_out := HELD_OUT_BY_SPLIT.get(split.lower() or "train")) is None:
            raise InputError(f"line {line} of {file} has the split {split!r}; use train, val or test")
        for category in categories:
            found[category, held_out].add(_located(path, folder))
    if found and not any(map(os.path.lexists, chain(*found.values()))):
        example = min(next(iter(found.values())))
        raise InputError(f"none of the images in {file} exists, such as {example}; paths start from that file's folder")
    return [Listed(*side, sorted(paths)) for side, paths in sorted(found.items())]


def _leads_to(leaves: Collection[Category], category: Category) -> bool:
    return any(all(map(str.__eq__, leaf, category)) for leaf in leaves)


def _categories(cell: str) -> list[Category]:
    labels = [label for label in map(str.strip, re.split("[;|]", cell)) if not _NO_VALUE.fullmatch(label)]
    paths = ([name for name in map(str.strip, re.split(r"[/\\]", label)) if name != "."] for label in labels)
    return [category for category in map(as_category, paths) if category]


def _located(path: str, folder: str) -> str:
    return os.path.normpath(os.path.join(folder, os.path.expanduser(path.replace("\\", "/"))))  # noqa: PTH111, PTH118


def _read_rows(file: Path) -> list[Row]:
    if IMAGE_NAME.fullmatch(file.name):
        raise InputError(f"{file} is one image; give a folder with one subfolder for each category")
    if file.stat().st_size > MAX_BYTES:
        raise InputError(f"{file} is over the limit of {MAX_BYTES >> 30} GiB for a manifest; is it an archive?")
    lines = io.StringIO(_text(file), newline="").readlines()

    def fit(separator: str) -> tuple[int, int]:
        records = [cells for _, cells in islice(_split(file, lines, separator), _PROBED_LINES) if _is_record(cells)]
        images = (cell for cells in records for cell in cells if IMAGE_NAME.fullmatch(cell))
        return sum(os.path.lexists(_located(image, str(file.parent))) for image in images), len(records)

    return list(_split(file, lines, max(_SEPARATORS, key=fit)))


def _text(file: Path) -> str:
    """Only Unicode: other bytes fit many code pages, and the wrong one would misspell the categories."""
    content = file.read_bytes()
    try:
        return content.decode(json.detect_encoding(content))  # UTF-8, or what a byte-order mark says
    except UnicodeDecodeError as error:
        line = len(error.object[: error.start + 1].splitlines())
        raise InputError(
            f"line {line} of {file} is not text in UTF-8, and older encodings cannot be told apart; save a table as "
            "CSV UTF-8, or unpack an archive"
        ) from error


def _split(file: Path, lines: list[str], separator: str) -> Iterator[Row]:
    """The rows that are not empty, without their empty last cells."""
    if separator == " ":  # both the path and the label may have spaces, so the extension divides them
        for number, line in enumerate(map(str.strip, lines), 1):
            if line and not line.startswith("#"):
                yield number, list(match.groups()) if (match := _LIST_LINE.fullmatch(line)) else [line]
        return
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"cannot read line {reader.line_num} of {file}: {error}; is a quote left open?") from error


def _is_record(cells: list[str]) -> bool:
    return sum(map(bool, cells)) > 1 and any(map(IMAGE_NAME.fullmatch, cells))


def _find_columns(file: Path, rows: list[Row], first: int) -> tuple[int, _Columns]:
    """The row above the records, which has their titles if there are any, and what stands in which column."""
    record = rows[first][1]
    images = [i for i, cell in enumerate(record) if IMAGE_NAME.fullmatch(cell)]
    header = next((i for i in reversed(range(first)) if not any(map(IMAGE_NAME.fullmatch, rows[i][1]))), -1)
    titles = rows[header][1] if header >= 0 else []

    def titled(pattern: re.Pattern[str]) -> list[int]:
        return [i for i, title in enumerate(titles) if pattern.fullmatch(re.sub(r"[\W_]", "", title).lower())]

    paths = images if len(images) == 1 else [i for i in titled(_PATH_TITLE) if i in images]
    splits = titled(_SPLIT_TITLE)
    numbering = [0] if titles[:1] == [""] else []  # as pandas and R write it
    others = [i for i, cell in enumerate(record) if cell and i not in (*paths, *splits, *numbering)]
    categories = [i for i in titled(_CATEGORY_TITLE) if i not in paths] or others
    if len(paths) != 1 or len(categories) != 1:
        raise InputError(
            f"cannot tell which column of {file} is the {'category' if len(paths) == 1 else 'image'} among "
            f"{listed([repr(cell) for cell in (titles if len(titles) > 1 else record)], 8)}; title one column 'path' "
            "and one 'category', and write levels as dog/samoyed"
        )
    return header, _Columns(paths[0], categories[0], splits[0] if splits else None)
