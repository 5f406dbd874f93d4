"""Typed, checked settings, and the files that hold them."""

import dataclasses
import difflib
import json
import math
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self, get_args, get_origin

from hitfast.errors import InputError, listed


def setting(default: Any, least: float = 0, most: float = math.inf) -> Any:
    """A numeric field with its range. Numbers without one must not be negative."""
    return field(default=default, metadata={"range": (least, most)})


@dataclass(frozen=True)
class Config:
    """What the engine needs of every model's settings."""

    size: int = setting(128, 32, 1024)
    batch_size: int = setting(32, 1)
    accumulate: int = setting(1, 1)
    seed: int = setting(0, 0, 2**63 - 1)
    held_out: float = setting(0.0, 0, 0.9)  # as older files did; a new run gets `catalog.HELD_OUT_SHARE`
    depth: int = 0
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    lr_halving_steps: int = 0

    def __post_init__(self) -> None:
        for spec in dataclasses.fields(self):
            if expected := _unmet(spec, value := getattr(self, spec.name)):
                raise InputError(f"{spec.name} must be {expected}, not {value!r}")

    def updated(self, settings: Mapping[str, Any]) -> Self:
        names = [spec.name for spec in dataclasses.fields(self)]
        for name in settings:
            if name in ("minutes", "steps", "epochs"):
                raise InputError(f"{name!r} is no setting; give a run's length as --minutes or --steps, or to fit()")
            if name not in names:
                close = difflib.get_close_matches(name, names, 1)
                hint = f"did you mean {close[0]!r}?" if close else f"choose from {listed(names, len(names))}"
                raise InputError(f"unknown setting {name!r}; {hint}")
        return dataclasses.replace(self, **settings)


def _unmet(spec: dataclasses.Field[Any], value: object) -> str | None:
    if get_origin(spec.type) is Literal:
        return None if value in get_args(spec.type) else f"one of {listed(get_args(spec.type))}"
    if spec.type is bool or spec.type is str:
        return None if isinstance(value, spec.type) else "true or false" if spec.type is bool else "text"
    least, most = spec.metadata.get("range", (0, math.inf))
    is_number = isinstance(value, int if spec.type is int else int | float) and not isinstance(value, bool)
    if is_number and least <= value <= most and math.isfinite(value):  # type: ignore[arg-type]
        return None
    bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
    return f"{'a whole number' if spec.type is int else 'a number'} {bounds}"


def read_settings(path: Path) -> dict[str, Any]:
    """A TOML or JSON file of `name = value` settings. A run's own config.json will do."""
    is_json = path.suffix.lower() == ".json"
    try:
        text = path.read_text("utf-8-sig")
        settings = json.loads(text) if is_json else tomllib.loads(text)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        form = 'JSON, such as {"recipe": "paper"}' if is_json else 'TOML, with lines such as recipe = "paper"'
        raise InputError(f"cannot read {path}: {error}; it must be UTF-8 {form}") from error
    if isinstance(settings, dict) and "format" in settings:
        settings = settings.get("settings")
    if not isinstance(settings, dict):
        raise InputError(f"{path} must hold settings by name")
    return settings
