"""Finding the masks of an image."""

import os
import re
import unicodedata
from collections import ChainMap, defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import takewhile
from pathlib import Path

from hitfast.data.files import IMAGE_NAME, image_files

_ENDING = re.compile(r"(.*?)(?:[_-](?:mask|seg))?(?:[_-]\d+)?(?:[_-](?:mask|seg))?", re.I | re.S)


def mask_folder_of(images: Path) -> Path | None:
    """`masks` beside `images`, or InstaGAN's `trainA_seg` beside `trainA`."""
    images = Path(os.path.abspath(images))  # noqa: PTH100 (a link keeps its own name)
    names = [f"{images.name}_seg", *(("masks", "Masks", "MASKS") if images.name.lower() == "images" else ())]
    return next((images.parent / name for name in names if (images.parent / name).is_dir()), None)


def masks_beside(images: Iterable[Path]) -> tuple[dict[Path, list[Path]], list[Path]]:
    """`pair`, with the folder of masks that lies beside the nearest folder above each image."""
    nearest, by_folder = cache(mask_folder_of), defaultdict(list)
    for image in images:
        named = (parent for parent in image.absolute().parents if parent.name)
        if folder := next(filter(None, map(nearest, named)), None):
            by_folder[folder].append(image)
    paired = [pair_among_siblings(own, folder) for folder, own in by_folder.items()]
    return dict(ChainMap(*(owned for owned, _ in paired))), [mask for _, strays in paired for mask in strays]


def pair_among_siblings(images: Sequence[Path], masks: Path) -> tuple[dict[Path, list[Path]], list[Path]]:
    """`pair` for some of a folder's images. The masks of the others stay theirs, and are returned with the strays."""
    asked = {image.absolute() for image in images}
    folders = {image.parent for image in asked}
    siblings = {file for folder in folders for file in folder.iterdir() if IMAGE_NAME.fullmatch(file.name)}
    owned, strays = pair(asked | siblings, masks)
    kept = {image: owned[image.absolute()] for image in images}
    return kept, sorted(set(strays).union(*owned.values()).difference(*kept.values()))


def pair(images: Iterable[Path], masks: Path) -> tuple[dict[Path, list[Path]], list[Path]]:
    """Each image's files in the folder `masks`, and the files that are no image's.

    `name.jpg` owns `name.png`, `name.jpg.png`, `name_0.png`, `name_mask.png` and the files in `name/`. Among images of
    one name, a mask goes to the one whose folders end most like its own.
    """
    claims: dict[Path, dict[Path, int]] = {image: {} for image in images}
    by_name = defaultdict(list)
    for image in claims:
        for name in (image.stem, image.name):
            by_name[_key(name)].append(image)
    files, mirrored = image_files(masks), {image.parent.name for image in claims}
    differs = cache(_mirrors_another_folder)
    for mask in files:
        names, folders = _owner_names(mask, numbered_first=masks.name.lower().endswith("_seg")), mask.parent.parts
        if mask.parent != masks and folders[-1] not in mirrored and _key(folders[-1]) in by_name:
            names, folders = [folders[-1]], folders[:-1]
        owners = next(filter(None, (by_name.get(_key(name)) for name in names)), [])
        owners = [owner for owner in owners if not differs(owner.parent, masks, folders[len(masks.parts) :])]
        likeness = {owner: _shared_ending(owner.parent.parts, folders) for owner in owners}
        for owner in _likest(likeness):
            claims[owner][mask] = likeness[owner]
    owned = {image: _likest(likeness) for image, likeness in claims.items()}
    return owned, sorted(set(files).difference(*owned.values()))


def _mirrors_another_folder(images: Path, masks: Path, subfolders: tuple[str, ...]) -> bool:
    """Whether `masks/subfolders` stands for some other folder than `images`, as `masks/train` beside `images/test`."""
    images, masks = images.absolute(), masks.absolute()
    shared = _shared_ending(images.parts, subfolders)
    above = [images, *images.parents][shared:]
    if shared == len(subfolders) or not above:
        return False
    own, theirs = above[0], masks.joinpath(*subfolders[: len(subfolders) - shared])
    if own.name and mask_folder_of(own) in (masks, theirs):
        return False
    in_mirrored_tree = any(mask_folder_of(folder) == masks for folder in above[1:] if folder.name)
    return in_mirrored_tree or (own.parent / theirs.name).is_dir() or (theirs.parent / own.name).is_dir()


def _likest(likeness: dict[Path, int]) -> list[Path]:
    most = max(likeness.values(), default=0)
    return [path for path, alike in likeness.items() if alike == most]


def _owner_names(mask: Path, numbered_first: bool) -> list[str]:
    """The stems that its image may have, the likeliest first."""
    unnumbered, unmarked = re.sub(r"[_-]\d+$", "", mask.stem), re.sub(r"[_-](mask|seg)$", "", mask.stem, flags=re.I)
    bare = match[1] if (match := _ENDING.fullmatch(mask.stem)) else mask.stem
    return [unnumbered, mask.stem, unmarked, bare] if numbered_first else [mask.stem, unmarked, unnumbered, bare]


def _key(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def _shared_ending(a: Sequence[str], b: Sequence[str]) -> int:
    return len(list(takewhile(bool, map(str.__eq__, a[::-1], b[::-1]))))
