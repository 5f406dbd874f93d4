"""Translating the objects of many files into a folder."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from hitfast.data.coco import Annotation, read_coco
from hitfast.data.mask_files import masks_beside, pair_among_siblings
from hitfast.data.masked import find_class
from hitfast.data.masks import parse_values
from hitfast.data.results import Job, plan_results, write_png
from hitfast.data.scenes import Scene
from hitfast.errors import InputError, listed
from hitfast.objects.model import ObjectModel

_MOST_THREADS = 4  # each holds a photograph at its full size, several times over

Found = dict[Path, Sequence[Path | Annotation]]
"""By image. One that is absent has no known masks, which is not the same as having no objects."""


class ObjectFileTranslation:
    """Checks every argument and result name at once. Iterating does the work, and yields each input's results or error.

    `masks` is the mask files of one image, or a folder of masks, or COCO annotations. If it is empty, masks are
    looked for beside the images, as in training.
    """

    ending = ".png"

    def __init__(
        self,
        model: ObjectModel,
        inputs: Sequence[Path],
        out: Path,
        masks: Sequence[Path],
        to: str,
        *,
        source: str | None,
        mask_values: str | None,
        overwrite: bool,
    ) -> None:
        self._model, self._overwrite, self._values = model, overwrite, parse_values(mask_values)
        self._direction = model.direction(to, source)
        old, new = (model.classes[label] for label in self._direction)
        if missing := next((mask for mask in masks if not mask.exists()), None):
            raise InputError(f"{missing} does not exist")
        jobs = plan_results(inputs, out, new, 1, protected=[], overwrite=overwrite, ending=self.ending)
        self._masks, used = _find([job.source for job in jobs], masks, old)
        # A folder of inputs may hold its masks too.
        self._jobs = [job for job in jobs if job.source.resolve() not in used]
        if clash := next((job.results[0] for job in jobs if job.results[0].resolve() in used), None):
            raise InputError(f"{clash} is a mask, and a result would replace it; choose another --out")
        if not any(job.source in self._masks for job in self._jobs):
            raise InputError(f"found no masks for {listed(inputs, 3)}; give --mask a file, a folder or COCO JSON")

    def __len__(self) -> int:
        return len(self._jobs)

    def __iter__(self) -> Iterator[list[Path] | InputError]:
        pool = ThreadPoolExecutor(min(torch.get_num_threads(), _MOST_THREADS))
        try:
            yield from pool.map(self._attempt, self._jobs)
        finally:
            pool.shutdown(cancel_futures=True)

    def _attempt(self, job: Job) -> list[Path] | InputError:
        if job.source not in self._masks:
            return InputError(f"found no mask for {job.source}")
        try:
            return self._translate(job, self._model.read(job.source, self._masks[job.source], self._values))
        except InputError as error:
            return error if str(job.source) in str(error) else InputError(f"{job.source}: {error}")

    def _translate(self, job: Job, scene: Scene) -> list[Path]:
        write_png(self._model.render(scene, *self._direction).picture, job.results[0], replace=self._overwrite)
        return job.results


def _find(images: list[Path], masks: Sequence[Path], category: str) -> tuple[Found, set[Path]]:
    """The masks of each image, and all files that are masks."""
    if not masks:
        owned, strays = masks_beside(images)
    elif len(masks) == 1 and masks[0].is_dir():
        inside = masks[0].resolve()
        apart = [image for image in images if not image.resolve().is_relative_to(inside)]
        if not apart:
            raise InputError(f"the images lie in {masks[0]}; the masks need a folder of their own")
        owned, strays = pair_among_siblings(apart, masks[0])
    elif len(masks) == 1 and masks[0].suffix.lower() == ".json":
        return _annotated(images, masks[0], category), {masks[0].resolve()}
    elif len(images) == 1:
        return {images[0]: masks}, {mask.resolve() for mask in masks} - {images[0].resolve()}
    else:
        raise InputError("mask files go with one image; for several, give --mask a folder or COCO JSON")
    used = {mask.resolve() for files in (*owned.values(), strays) for mask in files}
    return {image: files for image, files in owned.items() if files}, used


def _annotated(images: list[Path], file: Path, category: str) -> Found:
    coco, by_name = read_coco(file), defaultdict(list)
    if (name := find_class(category, coco.categories)) is None:
        raise InputError(f"{file} has no category {category!r} to translate from; it has {listed(coco.categories, 10)}")
    for listed_as in coco.images:
        by_name[Path(listed_as).name].append(listed_as)
    found: Found = {}
    for image in images:
        namesakes = by_name[image.name]
        if len(namesakes) > 1:
            namesakes = [one for one in namesakes if image.absolute().as_posix().endswith(f"/{one}")]
        if namesakes:
            found[image] = [one for one in coco.images[max(namesakes, key=len)] if one.category == name]
    return found
