"""The threads and the memory that reading images may take."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    import torch

T = TypeVar("T")
U = TypeVar("U")

BATCH = 64
"""Images that are decoded together."""
_MOST_THREADS = 12  # more only queue for the GIL
_MEMORY_SHARE = 0.25


def core_count() -> int:
    """This process's share of the cores. Not torch's count, which torchrun sets to 1."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // _local_processes())


def thread_count() -> int:
    return min(core_count(), _MOST_THREADS)


def started_ahead(tasks: Iterable[T], ahead: int) -> Iterator[T]:
    """For tasks that start as they are drawn. `Executor.map` would start them all, and hold all their results."""
    started: deque[T] = deque()
    for task in tasks:
        started.append(task)
        if len(started) > ahead:
            yield started.popleft()
    yield from started


def in_threads(function: Callable[[T], U], items: list[T]) -> Iterator[U]:
    """`map`, for calls that may be so short that a task for each would cost as much."""
    threads = thread_count()
    size = max(1, min(len(items) // (4 * threads), 32))
    with ThreadPoolExecutor(threads) as pool:
        tasks = (pool.submit(list, map(function, items[i : i + size])) for i in range(0, len(items), size))
        for task in started_ahead(tasks, 2 * threads):
            yield from task.result()


def fits(count: int, size: int, device: "torch.device") -> bool:
    """Whether so many squares may stay on `device`."""
    if device.type == "cuda":
        import torch

        memory = torch.cuda.mem_get_info(device)[0]
    else:
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        with suppress(OSError, ValueError):  # a container's limit, or "max"
            memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
        memory //= _local_processes()
    return count * size * size * 3 <= _MEMORY_SHARE * memory


def _local_processes() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))
