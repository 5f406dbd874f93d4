"""`hitfast.load`."""

import os
from typing import TYPE_CHECKING

import torch

from hitfast.training.model_files import read_model

if TYPE_CHECKING:
    from hitfast.hit.model import HIT
    from hitfast.objects.model import ObjectModel


def load(path: str | os.PathLike[str], device: str | torch.device | None = None) -> "HIT | ObjectModel":
    """Open a run folder or a model file, on the GPU if there is one."""
    stored = read_model(path)
    if stored.header.get("model") == "objects":
        from hitfast.objects import methods

        return methods.restored(stored, device)
    from hitfast.hit import model

    return model.restored(stored, device)
