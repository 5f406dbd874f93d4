"""Results as JSON, as a table and as a chart."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.table import Table

from hitfast.bench.suites import OTHER_FUNCTION, OURS, Result
from hitfast.bench.timing import Ceilings

Row = dict[str, Any]
_WAYS = {"called_ms": "called from Python", "graph_ms": "replayed as a graph"}


def summarise(result: Result, ceilings: Ceilings) -> Row:
    """The timings, hitfast's speed-up over the best baseline run the same way, and its rate."""
    comparison, timings = result.comparison, {name: dataclasses.asdict(t) for name, t in result.timings.items()}
    ours = timings[OURS]
    baselines = [timing for name, timing in timings.items() if name not in (OURS, OTHER_FUNCTION)]
    speedup = {way: min(t[way] for t in baselines) / ours[way] for way in _WAYS if baselines and ours[way]}
    seconds = (ours["graph_ms"] or ours["called_ms"]) / 1e3
    rate = None
    for amount, unit, size, ceiling in [
        (comparison.bytes, "GB/s", 1e9, ceilings.bytes_per_s),
        (comparison.flop, "TFLOP/s", 1e12, ceilings.flop_per_s),
        (comparison.images, "images/s", 1, None),
    ]:
        if amount:
            rate = {
                "value": amount / seconds / size,
                "unit": unit,
                "of_ceiling": ceiling and amount / seconds / ceiling,
            }
    return {"case": comparison.case, "timings": timings, "speedup": speedup, "rate": rate}


def table(rows: Sequence[Row]) -> Table:
    graphs = any(row["timings"][OURS]["graph_ms"] for row in rows)
    headings = ["case", "variant", "ms, call / graph" if graphs else "ms", "speed-up", "rate (of ceiling)"]
    result = Table(*headings, box=None, pad_edge=False)
    for row in rows:
        for name, timing in row["timings"].items():
            times = " / ".join(_figure(timing[way]) for way in _WAYS if timing[way])
            if name == OURS:
                speedups = " / ".join(f"{ratio:.2f}x" for ratio in row["speedup"].values())
                result.add_row(row["case"], name, times, speedups, _rate(row["rate"]))
            else:
                result.add_row("", name, times)
    return result


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"


def _rate(rate: dict[str, Any] | None) -> str:
    if rate is None:
        return ""
    return f"{_figure(rate['value'])} {rate['unit']}" + (f" ({rate['of_ceiling']:.0%})" if rate["of_ceiling"] else "")


def save_chart(rows: Sequence[Row], hardware: str, path: Path) -> None:
    from matplotlib.figure import Figure  # slow to import

    rows = [row for row in rows if row["speedup"]]
    ways = [way for way in _WAYS if any(way in row["speedup"] for row in rows)]
    figure = Figure(figsize=(9, 1.6 + 0.35 * len(rows) * len(ways)), layout="constrained")
    axes = figure.subplots()
    for i, way in enumerate(ways):
        thickness = 0.8 / len(ways)
        ratios = {y - 0.4 + (i + 0.5) * thickness: r["speedup"][way] for y, r in enumerate(rows) if way in r["speedup"]}
        bars = axes.barh(list(ratios), list(ratios.values()), thickness, label=_WAYS[way])
        axes.bar_label(bars, fmt="%.2fx", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(rows)), [row["case"] for row in rows])
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.set(xlabel="speed-up over the fastest PyTorch variant (1 is level with it)", title=f"hitfast on {hardware}")
    if len(ways) > 1:
        axes.legend()
    figure.savefig(path, dpi=120)
