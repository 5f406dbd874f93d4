"""Writing many files' new outlines, or pictures of their stages, in place of their translations."""

from pathlib import Path
from typing import Any

from PIL import ImageOps

from hitfast.data.results import Job, write_png
from hitfast.data.scenes import Scene
from hitfast.errors import InputError
from hitfast.objects.folders import ObjectFileTranslation
from hitfast.objects.model import ObjectModel
from hitfast.objects.shape.model import ShapeModel
from hitfast.training import storage
from hitfast.training.sheets import contact_sheet

_STAGE_SIDE = 512


class _ShapeFiles(ObjectFileTranslation):
    _model: ShapeModel

    def __init__(self, model: ObjectModel, *arguments: Any, **options: Any) -> None:
        if not isinstance(model, ShapeModel):
            raise InputError(f"only the method 'shape' has outlines and stages, and this is {model.config.method!r}")
        super().__init__(model, *arguments, **options)


class OutlineFiles(_ShapeFiles):
    ending = ".json"

    def _translate(self, job: Job, scene: Scene) -> list[Path]:
        outlines = [one.pixels.round(2).tolist() for one in self._model.render_outlines(scene, *self._direction)]
        facts = {"class": self._model.classes[self._direction[1]], "size": scene.picture.size, "outlines": outlines}
        job.results[0].parent.mkdir(parents=True, exist_ok=True)
        storage.write_json(job.results[0], "outlines", facts)
        return job.results


class StageFiles(_ShapeFiles):
    ending = "_stages.png"

    def _translate(self, job: Job, scene: Scene) -> list[Path]:
        stages = self._model.render_stages(scene, *self._direction)
        side = min(max(scene.picture.size), _STAGE_SIDE)
        sheet = contact_sheet([[ImageOps.pad(one, (side, side), color="white") for one in stages.values()]], [*stages])
        write_png(sheet, job.results[0], replace=self._overwrite)
        return job.results
