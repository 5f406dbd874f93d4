"""The threads and the memory that reading images may take."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import torch

T = TypeVar("T")
U = TypeVar("U")

_MOST_THREADS = 12  # more only queue for the GIL
_MEMORY_SHARE = 0.25


def thread_count() -> int:
    """This process's share of the cores. Not torch's count, which torchrun sets to 1."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores // _local_processes(), _MOST_THREADS))


def in_order(futures: Iterable[Future[U]], ahead: int) -> Iterator[U]:
    """The results, taking from `futures` only so far ahead. `Executor.map` would hold them all."""
    started: deque[Future[U]] = deque()
    for future in futures:
        started.append(future)
        if len(started) > ahead:
            yield started.popleft().result()
    while started:
        yield started.popleft().result()


def in_threads(function: Callable[[T], U], items: list[T]) -> Iterator[U]:
    """`map`, for calls that may be so short that a task for each would cost as much."""
    threads = thread_count()
    size = max(1, min(len(items) // (4 * threads), 32))
    with ThreadPoolExecutor(threads) as pool:
        tasks = (pool.submit(list, map(function, items[i : i + size])) for i in range(0, len(items), size))
        for results in in_order(tasks, 2 * threads):
            yield from results


def fits(count: int, size: int, device: torch.device) -> bool:
    """Whether so many squares may stay on `device`."""
    if device.type == "cuda":
        memory = torch.cuda.mem_get_info(device)[0]
    else:
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        with suppress(OSError, ValueError):  # a container's limit, or "max"
            memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
        memory //= _local_processes()
    return count * size * size * 3 <= _MEMORY_SHARE * memory


def _local_processes() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))
