"""The errors that a user can put right, and the quoting of users' text in messages."""

from collections.abc import Sequence


class InputError(ValueError):
    """A path, name, setting or file that cannot be used. The message is one line that names the cause."""


class TrainingDiverged(RuntimeError):
    """The gradients stayed non-finite."""


def printable(text: object) -> str:
    """Spell out control characters and undecodable bytes, so that a file name cannot drive a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def listed(choices: Sequence[object], most: int = 50) -> str:
    shown = ", ".join(map(str, choices[:most]))
    return shown if len(choices) <= most else f"{shown} and {len(choices) - most} more"


def naming(file: object, error: InputError) -> InputError:
    """The error with the file's name in front, unless it has that already."""
    return error if str(file) in str(error) else InputError(f"{file}: {error}")
