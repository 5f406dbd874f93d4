"""Fast unpaired image-to-image translation."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hitfast.errors import InputError

if TYPE_CHECKING:
    from hitfast import ops
    from hitfast.hit.model import HIT, load
    from hitfast.hit.trainer import HITTrainer

__all__ = ["HIT", "HITTrainer", "InputError", "load", "ops"]

# Imported on first use, so that `hitfast --help` does not wait for torch.
_HOMES = {"HIT": "hitfast.hit.model", "load": "hitfast.hit.model", "HITTrainer": "hitfast.hit.trainer"}


def __getattr__(name: str) -> Any:
    if name == "ops":
        return import_module("hitfast.ops")
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'hitfast' has no attribute {name!r}")
