"""A run of any model: opening its folder, stepping to a limit, and logging and saving on the way."""

import dataclasses
import logging
import math
import os
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from itertools import chain
from pathlib import Path
from time import perf_counter
from typing import Any, Generic, TypeVar

import torch
from PIL import Image
from torch import nn

from hitfast.data.catalog import HELD_OUT_SHARE
from hitfast.errors import InputError
from hitfast.training import resuming, storage
from hitfast.training.compiling import Compiler
from hitfast.training.devices import choose_device
from hitfast.training.distributed import GradientPool, World, own_device
from hitfast.training.interrupts import deferred_interrupts
from hitfast.training.outputs import check_writable
from hitfast.training.progress import ProgressBar, Status
from hitfast.training.run_folder import Log, RunFolder
from hitfast.training.stepper import ConfigT, Stepper

ModelT = TypeVar("ModelT", bound=nn.Module)
T = TypeVar("T")
Callback = Callable[[Status], object]

_REPORT_SECONDS = 0.5
_FIRST_SHEET_SECONDS = 15
_LONGEST_SHEET_SECONDS = 1800
_CHECKPOINT_SECONDS = 120
_MOST_SKIPPED_AT_THE_END = 2
_logger = logging.getLogger(__name__)


class Trainer(Stepper[ConfigT], Generic[ConfigT, ModelT]):
    """A subclass calls `__init__`, sets `batches`, builds its networks and optimizers into `state`, and calls `_begin`.

    Under torchrun every process makes the same calls, and only the one that `world.leads` touches the run folder.
    """

    kind: str
    """Of model, as a run folder names it."""
    default_minutes = 5.0

    def __init__(
        self,
        out: str | os.PathLike[str],
        settings: Mapping[str, Any],
        configure: Callable[[Mapping[str, Any], str], ConfigT],
        *,
        device: str | torch.device | None,
        compile: bool | None,
        resume: bool,
        overwrite: bool,
    ) -> None:
        if resume and overwrite:
            raise InputError("pass either --resume or --overwrite, not both")
        chosen = choose_device(own_device(device))
        world = World.join(chosen)
        self.run = RunFolder(Path(out).expanduser())
        self._resumed = world.from_leader(lambda: resuming.read_description(self.run, self.kind)) if resume else None
        if self._resumed:
            stored = dataclasses.asdict(configure(self._resumed["settings"], chosen.type))
            resuming.check_settings(self.run, stored, settings)
        else:
            world.from_leader(lambda: self.run.check_unused(overwrite))
            stored = {"held_out": HELD_OUT_SHARE}
        world.from_leader(lambda: check_writable(self.run.path))
        self._options: dict[str, Any] = dict(self._resumed.get("options", {})) if self._resumed else {}
        config = configure({**stored, **settings}, chosen.type)
        super().__init__(config, chosen, world, Compiler(self.option("compile", compile, False)))
        self.seconds = 0.0
        self._log: Log | None = None
        self._stopping = False
        self._goal: resuming.Goal | None = None
        self._unmet_goal: resuming.Goal | None = None

    @abstractmethod
    def model(self) -> ModelT:
        """A copy of the model as it stands, for translating."""

    @abstractmethod
    def sample_sheet(self) -> Image.Image:
        """The same few translations each time, to follow the run by."""

    @abstractmethod
    def _save_model(self, path: Path) -> None: ...

    def option(self, name: str, given: T | None, default: T) -> T:
        """A choice that is no setting of the model. A resumed run keeps its last. Call before `fit`."""
        if given is not None:
            self._options[name] = given
        return self._options.get(name, default)

    def fit(
        self,
        minutes: float | None = None,
        steps: int | None = None,
        callbacks: Sequence[Callback] = (),
        progress: bool = True,
    ) -> ModelT:
        """Train, save, and return the model.

        With no limit given, a resumed run goes on to the limit that it was stopped short of. Any other trains for
        five minutes.

        Args:
            minutes: training time for this call, not counting start-up and saving.
            steps: the run's total, counting earlier calls and resumed steps. With both, the first reached ends it.
            callbacks: each gets a `Status` about twice a second, and may raise `StopIteration` to finish early.
                Under torchrun they run in the first process only.
            progress: show a bar.
        """
        check_limits(minutes, steps)
        if minutes is None and steps is None:
            minutes, steps = self._unmet_goal.left(self.seconds) if self._unmet_goal else (self.default_minutes, None)
        if steps is not None and steps <= self.steps and self.world.leads:
            _logger.warning("Nothing to train: steps is the run's total, and it has %s already.", f"{self.steps:,}")
        budget = math.inf if minutes is None else 60 * minutes
        self._goal = resuming.Goal(None if minutes is None else self.seconds + budget, steps)
        self._stopping, self._unmet_goal = False, None
        with deferred_interrupts() as interrupted, self.world.together(), ExitStack() as held:
            self.world.from_leader(lambda: held.enter_context(self.run.writing()))
            first_step, statuses = self.steps, self._train(budget, math.inf if steps is None else steps, interrupted)
            bar = held.enter_context(ProgressBar(progress and self.world.leads))
            # Nothing is written before a step has worked, so a run that cannot train replaces no earlier one.
            if (first := next(statuses, None)) and self.world.leads:
                self._log = held.enter_context(closing(Log(self.run, first_step)))
                held.callback(setattr, self, "_log", None)
                self._follow(chain([first], statuses), bar, callbacks)
            for _ in statuses:  # the other processes only train
                pass
            if self.steps > first_step and self._skipped >= _MOST_SKIPPED_AT_THE_END:
                raise self._diverged()
            if self.steps and self.world.leads:
                self.save()
                self.run.save_sheet(self.sample_sheet(), self.steps)
                if interrupted():
                    _logger.warning("Stopped and saved at step %s; --resume goes on.", f"{self.steps:,}")
        if self.batches.lost:
            raise InputError(f"{self.batches.lost}; the run is saved, and continues with --resume")
        return self.model()

    def save(self) -> None:
        """Write the checkpoint and the model. `fit` does so by itself."""
        if not self.world.leads:
            return
        position = {"step": self.steps, "seconds": self.seconds, "goal": self._goal or self._unmet_goal}
        tensors = self.state.state_dict() | {f"rng.{self.device.type}": self.rng.get_state()}
        with self.run.writing():
            self.run.begin()
            storage.write_tensors(self.run.checkpoint, "checkpoint", position, tensors)
            self._save_model(self.run.model)

    def record(self, scalars: Mapping[str, float]) -> None:
        """For callbacks: add numbers to the log and to TensorBoard, at the current step."""
        if not self._log:
            raise RuntimeError("the log is open only during fit")
        self._log.write(self.steps, scalars)

    def _train(self, budget: float, last_step: float, interrupted: Callable[[], bool]) -> Iterator[Status]:
        """Steps in bursts, with the only wait for the device at the end of each. All processes take the same steps."""
        first_step, spent, burst = self.steps, 0.0, 1
        images = self.config.batch_size * self.config.accumulate * self.world.size
        while self.steps < last_step and spent < budget:
            starved = self.steps > first_step and self.batches.lost is not None
            if self.world.most(interrupted() or self._stopping or starved)[0]:
                return
            started, before = perf_counter(), self.steps
            warm = self._next_is_warm()
            self._advance()
            while warm and self.steps < min(before + burst, last_step) and self._next_is_warm():
                self._advance()
            losses = self._read_losses()
            elapsed, waited = self.world.most(perf_counter() - started, self.batches.seconds_waited())
            pace = elapsed / (self.steps - before)
            if warm:
                spent += elapsed
                self.seconds += elapsed
                burst = max(1, round(min(_REPORT_SECONDS, budget - spent) / pace))
            left = max(0, min(budget - spent, (last_step - self.steps) * pace))
            fraction = min(1, max(spent / budget, (self.steps - first_step) / (last_step - first_step)))
            yield Status(self.steps, self.seconds, images / pace, fraction, left, losses, waited / elapsed)

    def _follow(self, statuses: Iterator[Status], bar: ProgressBar, callbacks: Sequence[Callback]) -> None:
        next_sheet, next_save = self.seconds + _FIRST_SHEET_SECONDS, self.seconds + _CHECKPOINT_SECONDS
        for status in statuses:
            bar.show(status)
            speed = {name: getattr(status, name) for name in ("seconds", "images_per_second", "data_wait")}
            self.record(speed | status.losses)
            if self.seconds >= next_save and not self._skipped:  # the last good checkpoint outlives a divergence
                self.save()
                next_save = self.seconds + _CHECKPOINT_SECONDS
            try:
                if self.seconds >= next_sheet:
                    self.run.save_sheet(self.sample_sheet(), self.steps)
                    next_sheet = self.seconds + min(max(self.seconds / 4, _FIRST_SHEET_SECONDS), _LONGEST_SHEET_SECONDS)
                for callback in callbacks:
                    callback(status)
            except StopIteration:
                self._stopping, self._goal = True, None
            except Exception:
                if self._skipped < _MOST_SKIPPED_AT_THE_END:
                    self.save()  # a fault outside the step should not cost the steps since the last checkpoint
                raise

    def _begin(self, facts: Mapping[str, Any]) -> None:
        """Restore the checkpoint, or claim the folder. Called last, so that a bad argument costs no earlier run."""
        settings = dataclasses.asdict(self.config)
        self.world.require_same(settings=settings, categories=facts.get("leaves"))
        description = {
            "model": self.kind,
            **facts,
            "processes": self.world.size,
            "options": self._options,
            "settings": settings,
        }
        self.steps, self.seconds, self._unmet_goal = self.world.from_leader(lambda: self._open_run(description))
        self.world.copy_leaders(self.state.state_dict().values())
        for optimizer in self._optimizers():
            optimizer.pool = GradientPool(self.world, self.config.accumulate)

    def _open_run(self, description: Mapping[str, Any]) -> tuple[int, float, resuming.Goal | None]:
        if not self._resumed:
            self.run.reserve(description)
            return self.steps, self.seconds, None
        position, tensors = storage.read_tensors(self.run.checkpoint, "checkpoint")
        if (random_state := tensors.get(f"rng.{self.device.type}")) is not None:
            self.rng.set_state(random_state)
        else:  # saved on another kind of device; a new seed keeps the first batches from coming round again
            self.rng.manual_seed(self.config.seed + position["step"])
        storage.restore(self.state, {k: v for k, v in tensors.items() if not k.startswith("rng.")}, self.run.checkpoint)
        resuming.report_changes(self._resumed, description)
        self.run.revise({**self._resumed, **description})
        return position["step"], position["seconds"], resuming.unmet_goal(position)


def check_limits(minutes: float | None, steps: int | None) -> None:
    if minutes is not None and not 0 < minutes < math.inf:
        raise InputError(f"minutes must be a number above 0, not {minutes}")
    if steps is not None and steps < 1:
        raise InputError(f"steps must be at least 1, not {steps}")
