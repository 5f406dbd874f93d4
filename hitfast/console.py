"""The terminal that progress bars and messages share."""

import logging
import os
from collections.abc import Iterable
from typing import TypeVar

from rich.console import Console
from rich.progress import track

from hitfast.errors import printable

T = TypeVar("T")

# Markup and emoji codes are off because messages quote users' file and category names.
console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def tracked(items: Iterable[T], total: int, description: str) -> Iterable[T]:
    """`items`, with a progress bar that shows only on a terminal and leaves nothing behind."""
    visible = console.is_terminal and os.environ.get("LOCAL_RANK", "0") == "0"  # torchrun's processes share one
    return track(items, description, total, console=console, transient=True, disable=not visible)


def report_error(error: object) -> None:
    console.print(f"Error: {printable(error)}")


class ConsoleHandler(logging.Handler):
    """Prints log messages above a running progress bar, not through it."""

    def emit(self, record: logging.LogRecord) -> None:
        console.print(printable(record.getMessage()))
