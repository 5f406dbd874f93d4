"""The training loop. A model supplies its networks and one step; this does everything else."""

import dataclasses
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path
from time import perf_counter
from typing import Any, Generic, TypeVar

import torch
from PIL import Image
from torch import Tensor, nn

from hitfast.errors import InputError, TrainingDiverged, listed
from hitfast.training import storage
from hitfast.training.compiling import Compiler
from hitfast.training.config import Config
from hitfast.training.devices import choose_device, choose_dtype
from hitfast.training.graphs import StepRunner
from hitfast.training.interrupts import deferred_interrupts
from hitfast.training.optimizer import Adam
from hitfast.training.progress import ProgressBar, Status
from hitfast.training.run_folder import Log, RunFolder

ConfigT = TypeVar("ConfigT", bound=Config)
ModelT = TypeVar("ModelT", bound=nn.Module)
Callback = Callable[[Status], object]

DEFAULT_MINUTES = 5.0
_REPORT_SECONDS = 0.5
_FIRST_SHEET_SECONDS = 15
_LONGEST_SHEET_SECONDS = 1800
_CHECKPOINT_SECONDS = 120
_MOST_SKIPPED = 20


class Trainer(ABC, Generic[ConfigT, ModelT]):
    """A subclass calls `__init__`, builds its networks and optimizers into `state`, and then calls `_begin`."""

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
        self.device = choose_device(device)
        self.run = RunFolder(Path(out).expanduser())
        self._resumed = self._read_resumed(settings) if resume else None
        if not resume:
            self.run.check_unused(overwrite)
        self.config = configure(self._resumed["settings"] if self._resumed else settings, self.device.type)
        self.dtype = choose_dtype(self.config.precision, self.device)
        self.compiler = Compiler.choose(compile, self.device)
        self.rng = torch.Generator(self.device).manual_seed(self.config.seed)
        self.state = nn.ModuleDict()
        self.steps = 0
        self.seconds = 0.0
        self._losses: dict[str, Tensor] = {}
        self._runner = StepRunner(self._update_and_record, self.rng)

    @abstractmethod
    def _update(self, kind: Hashable) -> dict[str, Tensor]:
        """Take one step, under the rules of `StepRunner`, and return its losses."""

    def _kind_of_step(self, step: int) -> Hashable:
        """Steps that run different kernels are of different kinds."""
        return None

    @abstractmethod
    def model(self) -> ModelT:
        """A copy of the model as it stands, for translating."""

    @abstractmethod
    def sample_sheet(self) -> Image.Image:
        """The same few translations each time, to follow the run by."""

    @abstractmethod
    def _save_model(self, path: Path) -> None: ...

    def step(self) -> dict[str, Tensor]:
        """One update. Returns the latest value of each loss, without waiting for the device."""
        self._advance()
        return dict(zip(self._losses, torch.stack(list(self._losses.values())), strict=True))

    def fit(
        self,
        minutes: float | None = None,
        steps: int | None = None,
        callbacks: Sequence[Callback] = (),
        progress: bool = True,
    ) -> ModelT:
        """Train, save, and return the model. With no limit given, trains for five minutes.

        Args:
            minutes: training time for this call, not counting start-up and saving.
            steps: the run's total, counting earlier calls and resumed steps. With both, the first reached ends it.
            callbacks: each gets a `Status` about twice a second, and may raise `StopIteration` to finish early.
            progress: show a bar.
        """
        check_limits(minutes, steps)
        budget = 60 * minutes if minutes is not None else 60 * DEFAULT_MINUTES if steps is None else math.inf
        with deferred_interrupts() as interrupted, self.run.writing(), ProgressBar(progress) as bar:
            first_step, statuses = self.steps, self._train(budget, math.inf if steps is None else steps, interrupted)
            # Nothing is written before a step has worked, so a run that cannot train replaces no earlier one.
            if first := next(statuses, None):
                with closing(Log(self.run, first_step)) as log:
                    self._follow(chain([first], statuses), bar, log, callbacks)
            if self.steps:
                self.save()
                self.run.save_sheet(self.sample_sheet(), self.steps)
        return self.model()

    def save(self) -> None:
        """Write the checkpoint and the model. `fit` does so by itself."""
        position = {"step": self.steps, "seconds": self.seconds}
        tensors = self.state.state_dict() | {f"rng.{self.device.type}": self.rng.get_state()}
        with self.run.writing():
            self.run.begin()
            storage.write_tensors(self.run.checkpoint, "checkpoint", position, tensors)
            self._save_model(self.run.model)

    def _train(self, budget: float, last_step: float, interrupted: Callable[[], bool]) -> Iterator[Status]:
        """Steps in bursts, with the only wait for the device at the end of each."""
        first_step, spent, burst = self.steps, 0.0, 1
        while self.steps < last_step and spent < budget and not interrupted():
            started, before = perf_counter(), self.steps
            warm = self._next_is_warm()
            self._advance()
            while warm and self.steps < min(before + burst, last_step) and self._next_is_warm() and not interrupted():
                self._advance()
            losses = self._read_losses()
            elapsed = perf_counter() - started
            pace = elapsed / (self.steps - before)
            if warm:
                spent += elapsed
                self.seconds += elapsed
                burst = max(1, round(min(_REPORT_SECONDS, budget - spent) / pace))
            left = max(0, min(budget - spent, (last_step - self.steps) * pace))
            fraction = min(1, max(spent / budget, (self.steps - first_step) / (last_step - first_step)))
            yield Status(self.steps, self.seconds, self.config.batch_size / pace, fraction, left, losses)

    def _follow(self, statuses: Iterator[Status], bar: ProgressBar, log: Log, callbacks: Sequence[Callback]) -> None:
        next_sheet, next_save = self.seconds + _FIRST_SHEET_SECONDS, self.seconds + _CHECKPOINT_SECONDS
        for status in statuses:
            bar.show(status)
            speed = {"seconds": status.seconds, "images_per_second": status.images_per_second}
            log.write(self.steps, speed | status.losses)
            if self.seconds >= next_sheet:
                self.run.save_sheet(self.sample_sheet(), self.steps)
                next_sheet = self.seconds + min(max(self.seconds / 4, _FIRST_SHEET_SECONDS), _LONGEST_SHEET_SECONDS)
            if self.seconds >= next_save:
                self.save()
                next_save = self.seconds + _CHECKPOINT_SECONDS
            try:
                for callback in callbacks:
                    callback(status)
            except StopIteration:
                return
            except Exception:
                self.save()  # a callback's fault should not cost the steps since the last checkpoint
                raise

    def _next_is_warm(self) -> bool:
        return self._runner.is_warm(self._kind_of_step(self.steps))

    def _advance(self) -> None:
        if halving := self.config.lr_halving_steps:
            for optimizer in self._optimizers():
                optimizer.scale_rates(0.5 ** (self.steps // halving))
        with torch.enable_grad():
            self._runner(self._kind_of_step(self.steps))
        self.steps += 1

    def _update_and_record(self, kind: Hashable) -> None:
        losses = {name: loss.detach() for name, loss in self._update(kind).items()}
        for name, loss in losses.items():
            if name not in self._losses:
                self._losses[name] = torch.empty_like(loss)
        torch._foreach_copy_([self._losses[name] for name in losses], list(losses.values()))

    def _read_losses(self) -> dict[str, float]:
        skipped = torch.stack([optimizer.skipped for optimizer in self._optimizers()]).max()
        *values, most_skipped = torch.stack([*self._losses.values(), skipped]).tolist()
        losses = dict(zip(self._losses, values, strict=True))
        if most_skipped >= _MOST_SKIPPED:
            culprits = listed([name for name, value in losses.items() if not math.isfinite(value)]) or "none"
            raise TrainingDiverged(
                f"the gradients were not finite for {most_skipped:.0f} steps up to step {self.steps} (non-finite "
                f"losses: {culprits}); any earlier checkpoint is kept; try a lower lr"
            )
        return losses

    def _optimizers(self) -> list[Adam]:
        return [module for module in self.state.values() if isinstance(module, Adam)]

    @contextmanager
    def _seeded(self) -> Iterator[None]:
        """For building networks on the CPU: the same weights on every device, and the caller's random state kept."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.config.seed)
            yield

    def _read_resumed(self, settings: Mapping[str, Any]) -> storage.Header:
        if not self.run.checkpoint.is_file():
            raise InputError(f"{self.run.path} has no checkpoint to resume from; leave out --resume to start a run")
        description = storage.read_json(self.run.config, "run")
        stored = description["settings"]
        changed = [
            f"{name} is {stored.get(name)!r}, not {new!r}" for name, new in settings.items() if new != stored.get(name)
        ]
        if changed:
            raise InputError(f"a resumed run keeps its settings, and in {self.run.path} {'; '.join(changed)}")
        return description

    def _begin(self, description: Mapping[str, Any]) -> None:
        """Restore the checkpoint, or claim the folder. Called last, so that a bad argument costs no earlier run."""
        if not self._resumed:
            self.run.reserve({**description, "settings": dataclasses.asdict(self.config)})
            return
        position, tensors = storage.read_tensors(self.run.checkpoint, "checkpoint")
        self.steps, self.seconds = position["step"], position["seconds"]
        if (random_state := tensors.get(f"rng.{self.device.type}")) is not None:
            self.rng.set_state(random_state)
        else:  # saved on another kind of device; a new seed keeps the first batches from coming round again
            self.rng.manual_seed(self.config.seed + self.steps)
        storage.restore(self.state, {k: v for k, v in tensors.items() if not k.startswith("rng.")}, self.run.checkpoint)


def check_limits(minutes: float | None, steps: int | None) -> None:
    if minutes is not None and not 0 < minutes < math.inf:
        raise InputError(f"minutes must be a number above 0, not {minutes}")
    if steps is not None and steps < 1:
        raise InputError(f"steps must be at least 1, not {steps}")
