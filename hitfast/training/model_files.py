"""Opening a model file, whatever model it holds."""

import os
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from hitfast.errors import InputError
from hitfast.training import storage
from hitfast.training.run_folder import MODEL_FILE


class StoredModel(NamedTuple):
    file: Path
    header: storage.Header
    tensors: dict[str, Tensor]


def read_model(path: str | os.PathLike[str]) -> StoredModel:
    """`path`: a run folder or a model file."""
    file, advice = Path(path).expanduser(), f"give the folder of a training run, or its {MODEL_FILE}"
    if file.is_dir():
        file /= MODEL_FILE
        if not file.exists():
            raise InputError(f"{path} has no {MODEL_FILE}; {advice}")
    try:
        return StoredModel(file, *storage.read_tensors(file, "model"))
    except InputError as error:
        if file.name == MODEL_FILE:
            raise
        raise InputError(f"{error}; {advice}") from error
