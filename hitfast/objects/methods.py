"""The methods, by name."""

from collections.abc import Mapping
from typing import Any

import torch

from hitfast.errors import InputError, listed
from hitfast.objects.config import ObjectConfig
from hitfast.objects.cycle import CycleModel
from hitfast.objects.model import ObjectModel
from hitfast.objects.shape.model import ShapeModel
from hitfast.training import storage
from hitfast.training.devices import choose_device, placed
from hitfast.training.model_files import StoredModel

METHODS: dict[str, type[ObjectModel]] = {"split": CycleModel, "pyramid": CycleModel, "shape": ShapeModel}


def configure(settings: Mapping[str, Any], device_type: str) -> ObjectConfig:
    if not isinstance(method := settings.get("method", ObjectConfig.method), str) or method not in METHODS:
        raise InputError(f"method must be one of {listed(list(METHODS))}, not {method!r}")
    return METHODS[method].configure(settings, device_type)


def restored(stored: StoredModel, device: str | torch.device | None) -> ObjectModel:
    file, header, tensors = stored
    config = configure(header["settings"], "cuda")  # so that a setting the file lacks has its field's default
    with torch.random.fork_rng(devices=[]):
        model = METHODS[config.method](config, header["classes"], header["fills"])
    storage.restore(model, tensors, file)
    return placed(model, choose_device(device)).eval()
