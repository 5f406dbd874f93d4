"""What may change between the parts of a run, and what the user is told about it."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from hitfast.errors import InputError, listed, printable
from hitfast.training import storage
from hitfast.training.run_folder import RunFolder

# Another machine may need other batches, `fidelity` is chosen by looking at the results so far, and masks that are
# refused as unclear need their values named.
_FREE_SETTINGS = ("batch_size", "accumulate", "fidelity", "mask_values")
_BEFORE_STORED = {"processes": 1, "accumulate": 1, "fidelity": 0.0}  # what older runs did without these
_ROUNDING_SECONDS = 1e-6
_log = logging.getLogger(__name__)


class Goal(NamedTuple):
    """Where a call to `fit` ends, in the whole run's training time and steps. The first reached counts."""

    seconds: float | None
    steps: int | None

    def left(self, spent: float) -> tuple[float | None, int | None]:
        """As the arguments `minutes` and `steps`."""
        return None if self.seconds is None else (self.seconds - spent) / 60, self.steps


def unmet_goal(position: Mapping[str, Any]) -> Goal | None:
    if not position.get("goal"):
        return None
    goal = Goal(*position["goal"])
    out_of_time = goal.seconds is not None and position["seconds"] > goal.seconds - _ROUNDING_SECONDS
    return None if out_of_time or (goal.steps is not None and position["step"] >= goal.steps) else goal


def read_description(run: RunFolder, kind: str = "hit") -> storage.Header:
    if not run.checkpoint.is_file():
        raise InputError(f"{run.path} has no checkpoint to resume from; leave out --resume to start a run")
    description = storage.read_json(run.config, "run")
    if description["model"] != kind:
        command = "train" if description["model"] == "hit" else "train-objects"
        raise InputError(f"{run.path} holds another kind of model; continue it with hitfast {command}")
    return description


def check_settings(run: RunFolder, stored: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    changed = [
        f"{name} is {stored[name]!r}, not {new!r}"
        for name, new in given.items()
        if name not in _FREE_SETTINGS and stored.get(name, new) != new
    ]
    if changed:
        raise InputError(f"a resumed run keeps its settings, and in {run.path} {'; '.join(changed)}")


def check_leaves(stored: list[str], found: list[str]) -> None:
    """Node numbers follow from the leaves."""
    if changed := sorted(set(stored) ^ set(found)):
        raise InputError(f"a resumed run keeps its categories, but these were added or removed: {listed(changed)}")


def report_changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    before, now = ({**_BEFORE_STORED, **facts, **facts["settings"]} for facts in (before, now))
    for name in ("data", "images", "processes", *_FREE_SETTINGS):
        if before.get(name) != now.get(name):
            change = f"{name}, from {before.get(name)} to {now.get(name)}"
            _log.warning("Changed since the last save: %s.", printable(change))
    if before["fidelity"] and now["fidelity"] and "fidelity_of" not in before:
        _log.warning("This run's fidelity was a correlation of layouts, and is now one of edges; choose it again.")
    digest = now.get("images_digest")
    if before.get("images") == now.get("images") and before.get("images_digest", digest) != digest:
        _log.warning("Changed since the last save: some images were renamed, refiled or replaced by others.")
