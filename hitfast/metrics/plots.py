"""A run's curves, and users' names in any plot."""

import json
import math
from array import array
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.ticker import EngFormatter, MaxNLocator

from hitfast.errors import InputError
from hitfast.lettering import lettering

_POINTS = 100
_COLUMNS = 4
_LONGEST_NAME = 36
_NOT_CURVES = ("step", "seconds")
_GROUP_COLOURS = {"generator": "C0", "discriminator": "C1", "score": "C2"}


def as_text(name: str, size: float) -> dict[str, Any]:
    """The properties of a label with a user's text: never read as mathematics, and in a font that has its script."""
    text, font = lettering(name)
    half = _LONGEST_NAME // 2
    text = text if len(text) <= _LONGEST_NAME else f"{text[: half - 2]}...{text[1 - half :]}"
    return {"text": text, "fontproperties": FontProperties(fname=font, size=size), "parse_math": False, "usetex": False}


def curves_figure(log: Path) -> Figure | None:
    """A panel for each scalar of a log, or None if it has none."""
    curves = _read_curves(log)
    if not curves:
        return None
    rows = math.ceil(len(curves) / _COLUMNS)
    figure = Figure((3.2 * _COLUMNS, 2.1 * rows + 0.6), layout="constrained")
    groups = [*_GROUP_COLOURS, ""]
    names = sorted(curves, key=lambda name: next(i for i, group in enumerate(groups) if name.startswith(group)))
    for i, name in enumerate(names, 1):
        axes, colour = figure.add_subplot(rows, _COLUMNS, i), _GROUP_COLOURS.get(name.partition("/")[0], "C7")
        points = np.reshape(curves[name], (-1, 2))
        spans = np.array_split(points, min(len(points), _POINTS))
        steps, means = np.transpose([span.mean(0) for span in spans])
        axes.plot(steps, means, color=colour, linewidth=1.2, marker="." if len(spans) < 30 else "")
        lows, highs = np.transpose([np.percentile(span[:, 1], (25, 75)) for span in spans])
        axes.fill_between(steps, lows, highs, color=colour, alpha=0.2, linewidth=0)
        axes.title.set(**as_text(name, 10))
        axes.xaxis.set(major_locator=MaxNLocator(5, integer=True), major_formatter=EngFormatter(sep=""))
        axes.tick_params(labelsize=8)
        axes.grid(alpha=0.3)
    figure.supxlabel(
        "Step. Losses are weighted. A line is the mean of neighbouring log entries, a band their middle half.", size=10
    )
    return figure


def _read_curves(log: Path) -> "dict[str, array[float]]":
    """For each name, its steps and values in turn."""
    curves: dict[str, array[float]] = defaultdict(lambda: array("d"))
    with log.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                entry = json.loads(line)
                for name, value in entry.items() if "step" in entry else ():
                    if name not in _NOT_CURVES and value is not None:
                        curves[name].extend((entry["step"], value))
            except (ValueError, TypeError, AttributeError) as error:
                if line.strip() and line.endswith(b"\n"):  # a run that is going on may have half a last line
                    raise InputError(f"line {number} of {log} is damaged ({error})") from error
    return curves
