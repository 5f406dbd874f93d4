"""Training in several processes under torchrun, and pooling gradients across them and across batches."""

import atexit
import gc
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from hitfast.errors import InputError

T = TypeVar("T")

_PATIENCE = timedelta(hours=6)  # one process may still be checking a large set, or scoring the model


@dataclass(frozen=True)
class World:
    """The processes that train one run. Every one must make the same calls in the same order. Alone, they are free."""

    rank: int = 0
    size: int = 1
    control: Any = None
    """A group on the CPU, for decisions: they should not queue behind a GPU's work."""

    @classmethod
    def join(cls, device: torch.device) -> "World":
        """The program's own process group if it has one, or else the one that torchrun describes."""
        if not dist.is_available() or not (dist.is_initialized() or dist.is_torchelastic_launched()):
            return cls()
        if device.type == "cuda":
            if dist.is_initialized() and "cuda:nccl" not in dist.get_backend_config():  # no other works in a graph
                raise InputError(
                    'training on GPUs needs NCCL: call init_process_group("nccl"), or leave that to hitfast'
                )
            torch.cuda.set_device(device)
        if not dist.is_initialized():
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
            atexit.register(_leave)
        return cls(dist.get_rank(), dist.get_world_size(), _control_group(dist.group.WORLD))

    @property
    def leads(self) -> bool:
        """Only this process reads and writes the run folder."""
        return self.rank == 0

    @property
    def joined(self) -> bool:
        return self.control is not None

    def from_leader(self, action: Callable[[], T]) -> T:
        """Run `action` in the leader. Its result, or its complaint about the input, goes to all."""
        if not self.joined:
            return action()
        outcome: list[Any] = [None]
        if self.leads:
            try:
                outcome = [action()]
            except InputError as error:
                outcome = [error]
        dist.broadcast_object_list(outcome, 0, self.control)
        if isinstance(outcome[0], InputError):
            raise outcome[0]
        return outcome[0]

    def most(self, *values: float) -> list[float]:
        """The largest of each value in any process."""
        if not self.joined:
            return list(values)
        shared = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(shared, dist.ReduceOp.MAX, self.control)
        return shared.tolist()

    def require_same(self, **facts: object) -> None:
        leaders = self.from_leader(lambda: facts)
        for name, differs in zip(facts, self.most(*(leaders[name] != facts[name] for name in facts)), strict=True):
            if differs:
                raise InputError(f"the processes of a run need the same {name}; give each the same command and files")

    def copy_leaders(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors if self.joined else ():
            dist.broadcast(dense := tensor.contiguous(), 0)
            tensor.copy_(dense)

    @contextmanager
    def together(self) -> Iterator[None]:
        """No process leaves the block before the others, unless it fails."""
        try:
            yield
        except BaseException:
            atexit.unregister(_leave)  # an orderly leaving would wait for processes that are waiting for this one
            raise
        self.most(0)

    def before_leaving(self, method: Callable[[], None]) -> None:
        """For freeing CUDA graphs: NCCL does not shut down while one holds a collective."""
        if self.joined:
            weak = weakref.WeakMethod(method)
            atexit.register(lambda: (alive := weak()) and alive())


def own_device(name: str | torch.device | None) -> str | torch.device | None:
    """Under torchrun, "a GPU" means this process's."""
    if "LOCAL_RANK" in os.environ and (name is None or str(name) == "cuda") and torch.cuda.is_available():
        return f"cuda:{os.environ['LOCAL_RANK']}"
    return name


class GradientPool:
    """Makes one optimizer's gradients the mean over a step's batches and over the processes, in one all-reduce.

    Attributes:
        holding: whether more batches of this step are to come. A graph captures one value of it.
    """

    def __init__(self, world: World | None = None, batches: int = 1) -> None:
        self._world, self._batches, self.holding = world or World(), batches, False
        self._sums: dict[tuple[torch.Size, ...], tuple[Tensor, list[Tensor]]] = {}

    def combine(self, gradients: Sequence[Tensor]) -> bool:
        """True once `gradients` hold the mean, and it is time to update."""
        if self._batches == 1 and not self._world.joined:
            return True
        if (shapes := tuple(gradient.shape for gradient in gradients)) not in self._sums:
            self._sums[shapes] = _flat_zeros(gradients)
        flat, sums = self._sums[shapes]
        torch._foreach_add_(sums, list(gradients))
        if self.holding:
            return False
        if self._world.joined:
            dist.all_reduce(flat)
        flat.div_(self._batches * self._world.size)
        torch._foreach_copy_(list(gradients), sums)
        flat.zero_()
        return True


def _flat_zeros(like: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """One buffer, and a view of it in each tensor's layout, which the fused kernels need."""
    sizes = [tensor.numel() for tensor in like]
    flat = torch.zeros(sum(sizes), device=like[0].device)
    layouts = (torch.empty_like(tensor, device="meta") for tensor in like)
    return flat, [part.as_strided(x.shape, x.stride()) for part, x in zip(flat.split(sizes), layouts, strict=True)]


@cache
def _control_group(_default_group: object) -> Any:
    return dist.new_group(backend="gloo", timeout=_PATIENCE)


def _leave() -> None:
    if dist.is_initialized():
        gc.collect()
        dist.destroy_process_group()
