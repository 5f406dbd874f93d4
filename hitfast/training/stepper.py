"""One update of any model: its batches, its graphs, its schedule, and the watch on non-finite gradients."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from hitfast.errors import InputError, TrainingDiverged, listed
from hitfast.training.compiling import Compiler
from hitfast.training.config import Config
from hitfast.training.devices import choose_dtype, out_of_memory_remedy
from hitfast.training.distributed import World
from hitfast.training.graphs import StepRunner
from hitfast.training.optimizer import Adam

ConfigT = TypeVar("ConfigT", bound=Config)

_MOST_SKIPPED = 20


class BatchSource(Protocol):
    """What the engine uses of `data.batches.Batches`."""

    @property
    def lost(self) -> InputError | None: ...

    def load(self, step: int, part: int = 0) -> None: ...

    def seconds_waited(self) -> float: ...


class _Part(NamedTuple):
    """A step's work on one batch."""

    kind: Hashable
    holds: bool
    """Whether it leaves the update to a later batch."""


class Stepper(ABC, Generic[ConfigT]):
    """The part of a trainer that knows no run folder and no clock."""

    batches: BatchSource

    def __init__(self, config: ConfigT, device: torch.device, world: World, compiler: Compiler) -> None:
        self.config, self.device, self.world, self.compiler = config, device, world, compiler
        self.dtype = choose_dtype(config.precision, device)
        self.rng = torch.Generator(device).manual_seed(config.seed)
        self.state = nn.ModuleDict()
        self.steps = 0
        self._losses: dict[str, Tensor] = {}
        self._skipped = 0
        self._drop_graphs()
        world.before_leaving(self._drop_graphs)

    @abstractmethod
    def _update(self, kind: Hashable) -> dict[str, Tensor]:
        """Train on `batches.current`, under the rules of `StepRunner`, and return the losses."""

    def _kind_of_step(self, step: int) -> Hashable:
        """Steps that run different kernels are of different kinds."""
        return None

    def step(self) -> dict[str, Tensor]:
        """One update. Returns the latest value of each loss, without waiting for the device."""
        self._advance()
        if self.batches.lost:
            raise self.batches.lost
        return dict(zip(self._losses, torch.stack(list(self._losses.values())), strict=True))

    def _parts_of_next_step(self) -> list[_Part]:
        kind, count = self._kind_of_step(self.steps), self.config.accumulate
        return [_Part(kind, holds=i < count - 1) for i in range(count)]

    def _next_is_warm(self) -> bool:
        return all(map(self._runner.is_warm, self._parts_of_next_step()))

    def _advance(self) -> None:
        if halving := self.config.lr_halving_steps:
            for optimizer in self._optimizers():
                optimizer.scale_rates(0.5 ** (self.steps // halving))
        if self.world.size > 1:  # so that a checkpoint needs no process's random state, and fits any number of them
            entropy = np.random.SeedSequence([self.config.seed, self.world.rank, self.steps])
            self.rng.manual_seed(int(entropy.generate_state(1, np.uint64)[0] >> 1))
        with torch.enable_grad(), self._memory_remedy():
            for i, part in enumerate(self._parts_of_next_step()):
                self.batches.load(self.steps, i)
                self._runner(part)
        self.steps += 1

    def _memory_remedy(self) -> AbstractContextManager[None]:
        batch, parts = self.config.batch_size, self.config.accumulate
        halving = f"--batch-size {batch // 2} --accumulate {2 * parts}, --stream or " if batch > 1 else "--stream or "
        return out_of_memory_remedy(self.device, f"train with {halving}a smaller --size")

    def _drop_graphs(self) -> None:
        self._runner = StepRunner(self._update_and_record, self.rng, overlap=not self.compiler.enabled)

    def _update_and_record(self, part: Hashable) -> None:
        assert isinstance(part, _Part)
        for optimizer in self._optimizers():
            optimizer.pool.holding = part.holds
        losses = {name: loss.detach() for name, loss in self._update(part.kind).items()}
        for name, loss in losses.items():
            if name not in self._losses:
                self._losses[name] = torch.empty_like(loss)
        torch._foreach_copy_([self._losses[name] for name in losses], list(losses.values()))

    def _read_losses(self) -> dict[str, float]:
        skipped = torch.stack([optimizer.skipped for optimizer in self._optimizers()]).max()
        *values, most_skipped = torch.stack([*self._losses.values(), skipped]).tolist()
        self._skipped = int(most_skipped)
        if self._skipped >= _MOST_SKIPPED:
            raise self._diverged()
        return dict(zip(self._losses, values, strict=True))

    def _diverged(self) -> TrainingDiverged:
        culprits = listed([name for name, loss in self._losses.items() if not loss.isfinite()]) or "none"
        return TrainingDiverged(
            f"the gradients were not finite for {self._skipped} steps up to step {self.steps} (non-finite losses: "
            f"{culprits}); any earlier checkpoint is kept; try a lower lr"
        )

    def _optimizers(self) -> list[Adam]:
        return [module for module in self.state.values() if isinstance(module, Adam)]

    @contextmanager
    def _seeded(self) -> Iterator[None]:
        """For building networks on the CPU: the same weights on every device, and the caller's random state kept."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.config.seed)
            yield
