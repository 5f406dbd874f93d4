"""Dealing a sequence of tasks out to parallel lanes, one task at a time, so that independent ones can overlap."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

SLACK = 40.0
"""Microseconds by which a task must be expected to have ended, before waiting for it counts as free."""


@dataclass(eq=False)
class Task:
    lane: int
    after: list[int]
    """A vector clock: how many tasks of each lane, itself included, are done when this one is."""
    finish: float = 0.0
    """When it would end on a machine wide enough for all lanes. Only speed depends on this estimate."""
    event: Any = None

    def precedes(self, clock: Sequence[int]) -> bool:
        return self.after[self.lane] <= clock[self.lane]


class Schedule:
    def __init__(self, lanes: int) -> None:
        self.tails = [Task(lane, [0] * lanes) for lane in range(lanes)]

    def choose(self, needs: Sequence[Task], among: Iterable[int]) -> Task:
        """The task to queue behind: the latest that delays nothing, which keeps idle lanes for work that is ready."""
        ready = max((task.finish for task in needs), default=0.0)
        clock = [max(counts) for counts in zip(*(task.after for task in needs), [0] * len(self.tails), strict=True)]
        tails = [self.tails[lane] for lane in among]
        harmless = [tail for tail in tails if tail.precedes(clock) or tail.finish + SLACK <= ready]
        return max(harmless, key=_finish) if harmless else min(tails, key=_finish)

    def append(self, lane: int, needs: Iterable[Task]) -> tuple[Task, list[Task]]:
        """A new last task of `lane`, as yet of no duration, and those of `needs` that it must be told to wait for."""
        tail = self.tails[lane]
        task, waits = Task(lane, list(tail.after), tail.finish), []
        for need in sorted(needs, key=_finish, reverse=True):  # a later task often implies the earlier ones
            if not need.precedes(task.after):
                waits.append(need)
                task.after, task.finish = list(map(max, task.after, need.after)), max(task.finish, need.finish)
        task.after[lane] += 1
        self.tails[lane] = task
        return task, waits


def _finish(task: Task) -> float:
    return task.finish
