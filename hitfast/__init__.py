"""Fast unpaired image-to-image translation."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hitfast.errors import InputError

if TYPE_CHECKING:
    from hitfast import nn, ops
    from hitfast.hit.evaluation import Evaluator
    from hitfast.hit.extension import HITExtender
    from hitfast.hit.model import HIT
    from hitfast.hit.scoring import Scoring
    from hitfast.hit.trainer import HITTrainer
    from hitfast.loading import load
    from hitfast.nn.patching import patch, unpatch
    from hitfast.objects.evaluation import ObjectEvaluator
    from hitfast.objects.model import ObjectModel
    from hitfast.objects.shape.outlines import Outline
    from hitfast.objects.trainer import ObjectTrainer

__all__ = [
    "HIT",
    "Evaluator",
    "HITExtender",
    "HITTrainer",
    "InputError",
    "ObjectEvaluator",
    "ObjectModel",
    "ObjectTrainer",
    "Outline",
    "Scoring",
    "load",
    "nn",
    "ops",
    "patch",
    "unpatch",
]

# Imported on first use, so that `hitfast --help` does not wait for torch.
_HOMES = {
    "HIT": "hitfast.hit.model",
    "load": "hitfast.loading",
    "HITTrainer": "hitfast.hit.trainer",
    "HITExtender": "hitfast.hit.extension",
    "Evaluator": "hitfast.hit.evaluation",
    "Scoring": "hitfast.hit.scoring",
    "ObjectEvaluator": "hitfast.objects.evaluation",
    "ObjectModel": "hitfast.objects.model",
    "ObjectTrainer": "hitfast.objects.trainer",
    "Outline": "hitfast.objects.shape.outlines",
    "patch": "hitfast.nn.patching",
    "unpatch": "hitfast.nn.patching",
}


def __getattr__(name: str) -> Any:
    if name in ("nn", "ops"):
        return import_module(f"hitfast.{name}")
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'hitfast' has no attribute {name!r}")
