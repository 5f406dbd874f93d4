"""What the trainers of all models with a backbone do before they build their networks."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from hitfast.errors import InputError
from hitfast.gan.backbone import NO_BACKBONE, Backbone, load_backbone
from hitfast.training.config import read_settings
from hitfast.training.stepper import ConfigT
from hitfast.training.trainer import ModelT, Trainer


class GANTrainer(Trainer[ConfigT, ModelT]):
    """Takes its settings from a file and from keywords, and keeps a resumed run to its backbone."""

    def __init__(
        self,
        out: str | os.PathLike[str],
        file: str | os.PathLike[str] | None,
        settings: Mapping[str, Any],
        configure: Callable[[Mapping[str, Any], str], ConfigT],
        *,
        resume: bool,
        **options: Any,
    ) -> None:
        given = read_settings(Path(file).expanduser()) if file else {}
        for name in ("recipe", "method"):
            if name in given and settings.get(name) not in (None, given[name]):
                raise InputError(f"{file} holds settings of the {name} {given[name]!r}, not of {settings[name]!r}")
        given |= {name: value for name, value in settings.items() if value is not None}
        if isinstance(source := given.get("backbone"), str | os.PathLike):
            local = Path(source).expanduser()  # stored in full, so that the run resumes from any folder
            given["backbone"] = str(local.resolve() if source != NO_BACKBONE and local.exists() else source)
        # A resumed run may find its backbone elsewhere; that it is the same one is checked by its weights.
        self._moved_backbone = (
            given.pop("backbone") if resume and given.get("backbone", NO_BACKBONE) != NO_BACKBONE else None
        )
        super().__init__(out, given, configure, resume=resume, **options)

    def _load_backbone(self, configured: str) -> Backbone | None:
        source = self._moved_backbone or configured
        backbone = None if source == NO_BACKBONE else load_backbone(source)
        self._backbone_digest = backbone.digest if backbone else None
        if self._resumed and self._resumed["backbone_digest"] != self._backbone_digest:
            raise InputError(f"a resumed run keeps its backbone, and {source!r} is not {configured!r} as it was")
        return backbone
