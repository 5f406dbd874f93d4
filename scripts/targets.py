"""Compares the figures that gpu-check left in a folder with the project's targets. Usage: targets.py FOLDER"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

GRAPH, CALL = "graph_ms", "called_ms"

# By a part of the case's name: the least speed-up over the best baseline that was run the same way.
SPEED_UPS = [
    ("paper step", GRAPH, 3.4),
    ("adain+relu 8x256x32 bfloat16", GRAPH, 1.7),
    ("adain+relu 48x256x32 bfloat16", GRAPH, 1.7),
    ("adain+relu 40x64x128 bfloat16", GRAPH, 1.7),
    ("adain+relu 8x64x256 float32", GRAPH, 1.4),
    ("resblock", GRAPH, 1.35),
    ("bottlenext", GRAPH, 1.75),
    ("grouped conv", GRAPH, 2),
    ("divergence 2081x64", GRAPH, 10),
    ("entropy 256x16x2080", GRAPH, 3),
    ("adain+relu 8x256x32 bfloat16", CALL, 3),
    ("divergence 16x8", CALL, 3),
    ("entropy 8x5x15", CALL, 3),
    ("translate", GRAPH, 2),
    ("translate", CALL, 2),
    ("split step", GRAPH, 2),
    ("pyramid step", GRAPH, 2),
    ("outline updates", GRAPH, 2),
]


class Check(NamedTuple):
    text: str
    met: bool


def at_least(name: str, value: float, bound: float) -> Check:
    return Check(f"{name}: {value:.4g}, at least {bound:.4g}", value >= bound)


def at_most(name: str, value: float, bound: float) -> Check:
    return Check(f"{name}: {value:.4g}, at most {bound:.4g}", value <= bound)


def speed(row: dict[str, Any]) -> Iterator[Check]:
    case, timings = row["case"], row["timings"]
    ours = timings["hitfast"]
    for part, way, bound in SPEED_UPS:
        if part in case and way in row["speedup"]:
            yield at_least(f"{case}, speed-up in {way}", row["speedup"][way], bound)
    if case.startswith("paper step"):
        yield at_least(f"{case}, speed-up over compiled-zeros", timings["compiled-zeros"][GRAPH] / ours[GRAPH], 2.1)
        yield at_most(f"{case}, GiB", ours["peak_gib"], 2.3)
    if case.startswith("fast step"):
        yield at_most(f"{case}, ms", ours[GRAPH], 10)
    if case.startswith("stream"):
        yield at_least(f"{case}, images/s", row["rate"]["value"], 10_000)


def quality(scores: dict[str, float], run: Path) -> Iterator[Check]:
    yield at_most("FD-DINOv2", scores["fd_dinov2"], 450)
    for name, bound in {"accuracy/leaves": 0.92, "source_match": 0.5, "like/accuracy": 0.85}.items():
        yield at_least(name, scores[name], bound)
    root, species, breed = (scores[f"diversity/{level}"] for level in ("root", "level_1", "leaves"))
    yield Check(f"diversity falls: {root:.3f}, {species:.3f}, {breed:.3f}", root > species > breed)
    lines = map(json.loads, (run / "log.jsonl").read_text().splitlines())
    yield at_most("share of time waiting for data", mean(one["data_wait"] for one in lines if "data_wait" in one), 0.02)


def extension(breed: str, before: dict[str, float], after: dict[str, float]) -> Iterator[Check]:
    lost = mean(before[leaf] - after[leaf] for leaf in before.keys() & after.keys())
    yield at_most(f"accuracy that the old leaves lose to the {breed}", lost, 0.03)
    yield at_least(f"accuracy of the {breed}", after[f"dog/{breed}"], 0.8)


def directions(report: dict[str, dict[str, float]]) -> dict[str, dict[str, float]]:
    return {way: scores for way, scores in report.items() if not way.startswith("real ")}


def convergence(early: dict[str, dict[str, float]], late: dict[str, dict[str, float]]) -> Iterator[Check]:
    for way, scores in directions(early).items():
        yield at_least(f"{way}, back-translation IoU at 2 minutes", first := scores["outline/back_iou"], 0.8)
        yield at_most(f"{way}, its gain in 3 more", late[way]["outline/back_iou"] - first, 0.01)


def figures(folder: Path, stage: str, seconds: int) -> Iterator[Check]:
    def read(stage: str, field: str) -> Any:
        return json.loads((folder / f"{stage}.out").read_text())[field]

    kind, _, name = stage.partition("-")
    if kind == "bench":
        for row in read(stage, "results"):
            yield from speed(row)
    elif kind == "sweep":
        (summary,) = (text for text in (folder / "sweep.out").read_text().splitlines() if "than eager" in text)
        yield Check(summary, summary.startswith("0 of"))
    elif name.startswith("cold-"):
        yield at_most(f"{name}, seconds to start, step and save", seconds, 30)
    elif stage == "score-pets":
        yield from quality(read(stage, "scores"), folder / name)
    elif stage in ("score-samoyed", "score-beagle"):
        yield from extension(name, read("score-before", "accuracy_by_leaf"), read(stage, "accuracy_by_leaf"))
    elif stage in ("score-split", "score-pyramid"):
        for way, scores in directions(read(stage, "scores")).items():
            yield at_least(f"{name}, {way}, recognised", scores["recognised"], 0.8)
    elif stage == "score-shape":
        yield from convergence(read("score-shape+early", "scores"), read(stage, "scores"))


def checks(folder: Path) -> Iterator[Check]:
    for line in (folder / "stages.txt").read_text().splitlines():
        outcome, stage, seconds, _ = line.split()
        yield Check(f"{stage}, {seconds} s", outcome == "ok")
        try:
            yield from figures(folder, stage, int(seconds)) if outcome == "ok" else ()
        except (KeyError, ValueError, OSError) as error:  # the other stages' verdicts still count
            yield Check(f"{stage}: its figures cannot be read ({error!r})", False)


if __name__ == "__main__":
    missed = False
    for text, met in checks(Path(sys.argv[1])):
        print("ok    " if met else "MISSED", text)
        missed |= not met
    sys.exit(missed)
