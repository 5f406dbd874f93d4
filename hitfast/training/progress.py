"""How far a run has come, and the bar that shows it."""

import datetime
import math
from dataclasses import dataclass
from typing import Self

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from hitfast.console import console

_PLAIN_LINE_SECONDS = 30
_NOTABLE_WAIT = 0.02


@dataclass(frozen=True)
class Status:
    """What callbacks receive."""

    step: int
    """Steps of the whole run."""
    seconds: float
    """Training time of the whole run."""
    images_per_second: float
    fraction: float
    """Of this call to `fit`."""
    seconds_left: float
    losses: dict[str, float]
    data_wait: float
    """The share of the time since the last status that the device stood idle for a batch."""


class ProgressBar:
    """A bar on a terminal; in a file or pipe, a line every half minute."""

    def __init__(self, visible: bool) -> None:
        live = visible and (console.is_terminal or console.is_jupyter)
        columns = TextColumn("Training"), BarColumn(), TaskProgressColumn(), TextColumn("{task.description}")
        self._bar = Progress(*columns, console=console, disable=not live, refresh_per_second=4)
        self._task = self._bar.add_task("starting up", total=1)
        self._next_line = 0.0 if visible and not live else math.inf

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def show(self, status: Status) -> None:
        left = datetime.timedelta(seconds=round(status.seconds_left))
        text = f"step {status.step:,}  {status.images_per_second:,.1f} images/s  {left} left"
        if status.data_wait >= _NOTABLE_WAIT:
            text += f"  {status.data_wait:.0%} waiting for data"
        self._bar.update(self._task, completed=status.fraction, description=text)
        if status.seconds >= self._next_line:
            console.print(text)
            self._next_line = status.seconds + _PLAIN_LINE_SECONDS
