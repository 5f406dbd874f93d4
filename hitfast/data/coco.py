"""COCO's instance annotations."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hitfast.data.instances import Instance
from hitfast.data.masks import Mask
from hitfast.errors import InputError

_MOST_OVERHANG = 4  # in image sides: pycocotools walks every edge pixel by pixel


@dataclass(frozen=True, eq=False)
class Annotation:
    category: str
    segmentation: Any
    size: tuple[int, int]
    is_crowd: bool

    def __str__(self) -> str:
        return f"an annotation of {self.category!r}"

    def mask(self) -> Mask:
        try:
            instance = Instance.of(self._decoded())
        except (ValueError, TypeError, KeyError, OverflowError) as error:
            raise InputError(f"{self} has a damaged segmentation ({error})") from error
        return Mask([instance] if instance else [], self.size)

    def _decoded(self) -> np.ndarray:
        from pycocotools import mask as rle  # only COCO needs it

        (width, height), shape = self.size, self.segmentation
        if isinstance(shape, dict):
            if list(shape["size"]) != [height, width]:
                raise ValueError(f"its size is {shape['size']}, not {[height, width]}")
            if isinstance(shape["counts"], list):
                shape = rle.frPyObjects(shape, height, width)
            if not _has_runs_beyond(shape["counts"], width * height - 1):
                raise ValueError("its counts end before the image does")
            return rle.decode(shape)
        parts = [shape] if shape and not isinstance(shape[0], list) else shape or []
        # A part of fewer than three points has no area, and pycocotools would read one of two points as a box.
        polygons = [list(map(float, part[: len(part) // 2 * 2])) for part in parts if len(part) >= 6]
        if not all(np.abs(polygon).max() <= _MOST_OVERHANG * max(width, height) for polygon in polygons):
            raise ValueError("a point is not a number, or lies far outside the image")
        return rle.decode(rle.merge(rle.frPyObjects(polygons, height, width))) if polygons else np.zeros((0, 0))


def _has_runs_beyond(counts: str | bytes, pixels: int) -> bool:
    """pycocotools refuses runs that overflow a mask, but returns unwritten memory after those that end early."""
    from pycocotools import mask as rle

    try:
        rle.decode({"size": [pixels, 1], "counts": counts})
    except ValueError:
        return True
    return False


class CocoFile(NamedTuple):
    path: Path
    categories: list[str]
    images: dict[str, list[Annotation]]
    """By the image's `file_name`."""

    def folder(self) -> Path:
        """Where the images lie: beside the file, or as in COCO's own download."""
        here, split = self.path.absolute().parent, self.path.stem.rpartition("_")[2]
        places = [root / inner for root in (here, here.parent) for inner in (split, f"images/{split}", "images", "")]
        names = list(self.images)[:: max(1, len(self.images) // 100)]
        found = {place: sum((place / name).is_file() for name in names) for place in [*places, here / "data"]}
        if not any(found.values()):
            raise InputError(f"the images of {self.path} are not beside it, or in images/ beside it or its folder")
        return max(found, key=found.__getitem__)


def annotation_files(folder: Path) -> Iterator[Path]:
    """The JSON files in a folder and its subfolders that hold instances."""
    files = sorted(file for pattern in ("*.json", "*/*.json") for file in folder.glob(pattern))
    official = [file for file in files if file.name.startswith("instances")]
    for file in official or files:
        if official or (not file.name.startswith(".") and has_segmentations(file)):
            yield file


def has_segmentations(file: Path) -> bool:
    """Without parsing it."""
    content = file.read_bytes()
    return b'"annotations"' in content and b'"segmentation"' in content


def read_coco(path: Path) -> CocoFile:
    try:
        content = json.loads(path.read_bytes())
        names = {str(category["id"]): str(category["name"]).strip() for category in content["categories"]}
        sizes = {str(image["id"]): (int(image["width"]), int(image["height"])) for image in content["images"]}
        found = defaultdict(list)
        for entry in content["annotations"]:
            if (image := str(entry["image_id"])) in sizes:
                category, is_crowd = names[str(entry["category_id"])], bool(int(entry.get("iscrowd") or 0))
                found[image].append(Annotation(category, entry.get("segmentation"), sizes[image], is_crowd))
        images = {image["file_name"].replace("\\", "/"): found[str(image["id"])] for image in content["images"]}
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {path} as COCO annotations: {cause}") from error
    if found and not any(one.segmentation for annotations in found.values() for one in annotations):
        raise InputError(f"{path} has boxes only; translating objects needs their segmentations")
    return CocoFile(path, list(names.values()), images)
