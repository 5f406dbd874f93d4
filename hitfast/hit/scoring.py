"""Scoring a run as it trains."""

import logging
import math
from typing import TYPE_CHECKING, Any

from hitfast.console import console
from hitfast.data.catalog import Data
from hitfast.errors import InputError
from hitfast.hit.evaluation import OPTIONAL, Evaluator
from hitfast.hit.model import HIT, load
from hitfast.metrics.report import Report, figure
from hitfast.training.progress import Status

if TYPE_CHECKING:
    from hitfast.hit.trainer import HITTrainer

_CPU_SAMPLES = 144
_SHOWN = ("fd_dinov2", "accuracy/leaves", "source_match")
_log = logging.getLogger(__name__)


class Scoring:
    """A callback for `fit`. It logs scores, keeps the best model as `best.safetensors`, and warns of failures.

    Args:
        every: seconds of training between two scorings. The end of the run is scored too.
        data: by default the trainer's.
        **options: of `Evaluator`. By default only DINOv2 runs, and a CPU scores fewer samples.

    Attributes:
        latest, best: the reports so far, or None.
    """

    def __init__(self, trainer: "HITTrainer", every: float = 60, data: Data | None = None, **options: Any) -> None:
        if not 0 < every < math.inf:
            raise InputError(f"the time between scorings must be a number of seconds above 0, not {every}")
        options = {"skip": OPTIONAL, **({"samples": _CPU_SAMPLES} if trainer.device.type == "cpu" else {}), **options}
        self._evaluate = Evaluator(trainer.model(), trainer.catalog if data is None else data, **options)
        self._trainer, self._every, self._due = trainer, every, trainer.seconds + every
        self.latest: Report | None = None
        self.best: Report | None = None

    def __call__(self, status: Status) -> None:
        if status.seconds < self._due and status.fraction < 1:
            return
        self._due = status.seconds + self._every
        model, earlier = self._trainer.model(), self.latest
        report = self.latest = self._evaluate(model)
        self._trainer.record({f"score/{name}": value for name, value in report.scores.items()})
        shown = ", ".join(f"{name} {figure(name, report[name])}" for name in _SHOWN)
        console.print(f"step {status.step:,}  {shown}{' (best so far)' if self._keep(model, report) else ''}")
        for kind, warning in report.warnings.items():
            # Every model starts out bad, so a fault counts once it has lasted, or at the end.
            if status.fraction >= 1 or (earlier and kind in earlier.warnings):
                _log.warning("Warning: %s.", warning)

    def _keep(self, model: HIT, report: Report) -> bool:
        """The best model has the fewest warnings, and among those the lowest FD-DINOv2."""
        file = self._trainer.run.best
        if self.best is None and file.exists():  # of a resumed run, which may have been scored with other options
            self.best = self._evaluate(load(file, self._trainer.device))
        if self.best and _rank(self.best) <= _rank(report):
            return False
        self.best = report
        model.save(file)
        return True


def _rank(report: Report) -> tuple[int, float]:
    return len(report.warnings), report["fd_dinov2"]
