"""From a DATA argument to photographs with masks, by class, for training and held out."""

import math
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from hitfast.console import tracked
from hitfast.data.catalog import HELD_OUT_SHARE, Location
from hitfast.data.coco import Annotation, annotation_files, has_segmentations, read_coco
from hitfast.data.files import Findings, image_files, image_folders
from hitfast.data.groups import hold_out
from hitfast.data.layouts import HELD_OUT_BY_SPLIT
from hitfast.data.mask_files import mask_folder_of, pair
from hitfast.data.masks import UnclearBackground
from hitfast.data.scenes import Scene, read_scene
from hitfast.data.tree import as_category, loosely
from hitfast.data.workers import in_threads
from hitfast.errors import InputError, listed, naming

T = TypeVar("T")

_DOMAIN_FOLDER = re.compile(f"({'|'.join(HELD_OUT_BY_SPLIT)}|sample)[ _-]?([a-z])", re.I)
_MOST_CLOSE_UPS = 0.25  # of a class, whose masks are white on most of their border
_LAYOUTS = "CLASS/images beside CLASS/masks, trainA beside trainA_seg, or COCO annotations"


class Photo(NamedTuple):
    """An image, and the masks of one class in it."""

    path: Path
    category: str
    masks: tuple[Path | Annotation, ...]
    held_out: bool

    def __str__(self) -> str:
        return str(self.path)


@dataclass(frozen=True)
class MaskedSet:
    classes: list[str]
    photos: list[Photo]
    """Class by class."""
    split_is_given: bool

    def side(self, held_out: bool) -> list[Photo]:
        return [photo for photo in self.photos if photo.held_out == held_out]


def has_masks(data: Path) -> bool:
    """Whether `read_masked` would find a layout here."""
    if not data.is_dir():
        return data.suffix.lower() == ".json" and data.is_file() and has_segmentations(data)
    return any(annotation_files(data)) or any(_folder_pairs(data))


def read_masked(
    data: Location, classes: Sequence[str], findings: Findings, held_out_share: float = HELD_OUT_SHARE
) -> MaskedSet:
    """List the photographs of `classes`, or with none given, of all. No image is opened."""
    origin = Path(data).expanduser()
    if not origin.exists():
        raise InputError(f"{origin} does not exist; give a folder with {_LAYOUTS}")
    problems: dict[str, list[str]] = {}
    annotations = list(annotation_files(origin)) if origin.is_dir() else [origin]
    photos = list(_list_coco(annotations) if annotations else _list_folders(origin, problems))
    if not photos:
        findings.problems += [problem for own in problems.values() for problem in own]
        raise InputError(f"{origin} holds no images with masks; expected {_LAYOUTS}")
    names = _names(sorted({photo.category for photo in photos}), classes, origin)
    findings.problems += [problem for category in (*names, "") for problem in problems.get(category, ())]
    chosen = [photo._replace(category=name) for old, name in names.items() for photo in photos if photo.category == old]
    split_is_given = any(photo.held_out for photo in chosen)
    if not split_is_given:
        groups: Any = {(name,): [photo.path for photo in chosen if photo.category == name] for name in names.values()}
        unseen = set().union(*hold_out(groups, held_out_share)[1].values())
        chosen = [photo._replace(held_out=photo.path in unseen) for photo in chosen]
    return MaskedSet(list(names.values()), chosen, split_is_given)


def map_scenes(
    function: Callable[[Photo, Scene], T],
    photos: Sequence[Photo],
    values: Sequence[int],
    findings: Findings,
    *,
    sampled: bool = False,
) -> Iterator[T]:
    """Of each photograph that can be read and has an object. The others are noted, unless they are all alike.

    `sampled`: these are a few of a set, and may by chance hold more than their share of its close-ups.
    """
    on_white: dict[str, list[str]] = {photo.category: [] for photo in photos}

    def read(photo: Photo) -> Scene:
        try:
            return read_scene(photo.path, photo.masks, values)
        except UnclearBackground as error:
            on_white[photo.category].append(str(error))
            return read_scene(photo.path, photo.masks, values, in_a_set=True)

    def attempt(photo: Photo) -> T | InputError:
        try:
            scene = read(photo)
        except InputError as error:
            return naming(photo, error)
        return function(photo, scene) if scene.instances else InputError(f"{photo}: its masks show no object")

    failures = []
    for outcome in tracked(in_threads(attempt, list(photos)), len(photos), "Reading masks"):
        if isinstance(outcome, InputError):
            failures.append(outcome)
        else:
            yield outcome
    if failures and len(failures) == len(photos):
        raise InputError(f"none of the {len(photos):,} images can be used; the first: {failures[0]}")
    for category, count in Counter(photo.category for photo in photos).items():
        chance = 3 * math.sqrt(_MOST_CLOSE_UPS * (1 - _MOST_CLOSE_UPS) * count) if sampled else 0
        if len(errors := on_white[category]) > _MOST_CLOSE_UPS * count + chance:  # the others may be misread too
            raise InputError(f"the masks of {category!r} may be black on white; for one, {min(errors)}")
    findings.problems += [f"Skipped: {error}" for error in failures]


def find_class(name: str, known: Sequence[str]) -> str | None:
    """Spelled exactly, or else alike but for case, accents' encoding and separators."""
    alike = [one for one in known if loosely(as_category(one)) == loosely(as_category(name))]
    return name if name in known else alike[0] if len(alike) == 1 else None


def _names(found: list[str], wanted: Sequence[str], origin: Path) -> dict[str, str]:
    """From the data's name of each class to use, to the model's."""
    matches = [find_class(name, found) for name in wanted or found]
    if not any(matches) and len(wanted) == len(found) and all(re.fullmatch("[A-Z]", name) for name in found):
        names = dict(zip(found, wanted, strict=True))
    elif None in matches:
        raise InputError(f"{origin} has no masks of {wanted[matches.index(None)]!r}; choose from {listed(found)}")
    else:
        names = {name: name for name in matches if name}
    if len(set(names.values())) < len(matches):
        raise InputError(f"the classes must differ, and are {listed(wanted)}")
    return names


def _folder_pairs(root: Path) -> Iterator[tuple[tuple[str, ...], Path]]:
    """The names, below `root`, of each folder of images that has a folder of masks beside it, and that folder."""
    folders = {names[:depth] for names, _ in image_folders(root, Findings()) for depth in range(1, len(names) + 1)}
    parents = {names[:-1] for names in folders if names[-1].lower().endswith(("masks", "_seg"))}
    for names in sorted(folders):
        if names[:-1] in parents and (masks := mask_folder_of(root.joinpath(*names))):
            yield names, masks


def _list_folders(root: Path, problems: dict[str, list[str]]) -> Iterator[Photo]:
    """A class is named by the first level of folders at which the images differ, splits aside."""
    found: list[tuple[list[str], bool, Path, list[Path]]] = []
    for names, masks in _folder_pairs(root):
        owned, strays = pair(image_files(folder := root.joinpath(*names)), masks)
        problems.setdefault("", []).extend(f"No image: the mask {mask} belongs to none" for mask in strays)
        found += [(*_place(names, image.parent.relative_to(folder).parts), image, own) for image, own in owned.items()]
    levels = list(zip_longest(*{tuple(folders) for folders, *_ in found}))
    level = next((i for i, names in enumerate(levels) if len(set(names) - {None}) > 1), len(levels) - 1)
    for folders, held_out, image, own in found:
        category = folders[level] if 0 <= level < len(folders) else root.resolve().name
        if own:
            yield Photo(image, unicodedata.normalize("NFC", category), tuple(own), held_out)
        else:
            problems.setdefault(unicodedata.normalize("NFC", category), []).append(f"No mask: {image} has none")


def _place(outer: tuple[str, ...], inner: tuple[str, ...]) -> tuple[list[str], bool]:
    """The folders that may name an image's class, and whether it is held out. `outer` ends in the paired folder."""
    if domain := _DOMAIN_FOLDER.fullmatch(outer[-1]):
        return [domain[2].upper()], HELD_OUT_BY_SPLIT.get(domain[1].lower(), False)
    folders = [*(outer[:-1] if outer[-1].lower() == "images" else outer), *inner]
    # Only the first: in `test/train/images` the second is a vehicle.
    if len(folders) > 1 and (split := next((name for name in folders if name.lower() in HELD_OUT_BY_SPLIT), None)):
        folders.remove(split)
        return folders, HELD_OUT_BY_SPLIT[split.lower()]
    return folders, False


def _list_coco(files: list[Path]) -> Iterator[Photo]:
    for file in files:
        coco = read_coco(file)
        folder = coco.folder()
        words = re.findall("[a-z]+", os.path.relpath(file, os.path.commonpath(files)).lower())  # none for a lone file
        held_out = any(map(HELD_OUT_BY_SPLIT.get, words))
        for name, annotations in coco.images.items():
            for category in sorted({one.category for one in annotations if not one.is_crowd}):
                own = tuple(one for one in annotations if one.category == category)
                yield Photo(folder / name, category, own, held_out)
