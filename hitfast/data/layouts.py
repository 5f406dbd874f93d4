"""Reading categories and splits from the names of folders."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from hitfast.data.files import Findings, image_folders
from hitfast.data.tree import Category, as_category
from hitfast.errors import InputError, listed

_HELD_OUT = ("val", "valid", "validation", "dev", "eval", "test", "testing")
HELD_OUT_BY_SPLIT = {"train": False, "training": False} | dict.fromkeys(_HELD_OUT, True)
_DOMAIN_FOLDER = re.compile(f"({'|'.join(HELD_OUT_BY_SPLIT)})[ _-]?([a-z])", re.I)
_IMAGES, _MASKS = "images", "masks"

Places = dict[Category, tuple[Category, bool]]
"""For each folder that is used, its category and whether it is held out."""


class Listed(NamedTuple):
    """Images of one category and one side, not yet checked."""

    category: Category
    held_out: bool
    paths: list[str]


def list_folder(root: Path, findings: Findings, leaves: Collection[Category] = ()) -> list[Listed]:
    """Label each image by its folders. Folders that are exactly `leaves` are categories, whatever their names."""
    found = []
    for names, paths in image_folders(root, findings):
        if paths:
            found.append((as_category(names), paths))
        elif names:
            findings.problems.append(f"Not a category: {root.joinpath(*names)} holds no images")
    if not found:
        raise InputError(f"{root} holds no images; they belong in one subfolder for each category")
    folders = {folder for folder, _ in found}
    places = None if folders == set(leaves) else _split_above(folders) or _split_below(folders)
    places = places or {folder: (folder, False) for folder in folders}
    if not any(leaf[-1] == _MASKS for leaf in leaves):
        places = _without_masks(places)
    if unused := sorted("/".join(folder) or "the images at the top" for folder in folders - places.keys()):
        findings.problems.append(f"Not used, because they lie beside the training images: {listed(unused, 10)}")
    return [Listed(*places[folder], paths) for folder, paths in found if folder in places]


def _split_above(folders: set[Category]) -> Places | None:
    """`train/cat` or `trainA`, also inside the lone folder that unpacking an archive leaves."""
    top = {folder[0] for folder in folders if folder}
    domains = {name: match for name in top if (match := _DOMAIN_FOLDER.fullmatch(name))}
    if sum(not HELD_OUT_BY_SPLIT[match[1].lower()] for match in domains.values()) > 1:
        return {
            folder: ((match[2].upper(), *folder[1:]), HELD_OUT_BY_SPLIT[match[1].lower()])
            for folder in folders
            if folder and (match := domains.get(folder[0]))
        }
    splits = {name: HELD_OUT_BY_SPLIT[name.lower()] for name in top if name.lower() in HELD_OUT_BY_SPLIT}
    # Beside `car` and `bus`, `train` is a vehicle.
    if False in splits.values() and (splits.keys() == top or True in splits.values()):
        return {folder: (folder[1:], splits[folder[0]]) for folder in folders if folder and folder[0] in splits}
    if len(top) == 1 and (inner := _split_above({folder[1:] for folder in folders if len(folder) > 1})):
        return {(*top, *folder): place for folder, place in inner.items()}
    return None


def _split_below(folders: set[Category]) -> Places | None:
    """`cat/train` beside `cat/test`, in every category."""
    named = {folder: folder[-1].lower() for folder in folders if folder}
    sides = {HELD_OUT_BY_SPLIT.get(name) for name in named.values()}
    if False in sides and None not in sides:
        return {folder: (folder[:-1], HELD_OUT_BY_SPLIT[name]) for folder, name in named.items()}
    return None


def _without_masks(places: Places) -> Places:
    """`cat/images` beside `cat/masks` is one category."""
    categories = {category for category, _ in places.values()}
    masked = {
        one[:-1] for one in categories if len(one) > 1 and one[-1] == _MASKS and (*one[:-1], _IMAGES) in categories
    }
    return {
        folder: (category[:-1] if category[:-1] in masked and category[-1] == _IMAGES else category, held_out)
        for folder, (category, held_out) in places.items()
        if not (category[:-1] in masked and category[-1] == _MASKS)
    }
