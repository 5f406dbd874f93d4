"""That the benchmarks compare equal work and report it rightly. No test here depends on a time."""

import pytest
import torch
from PIL import Image
from rich.console import Console

from hitfast.bench import op_cases, report, suites, timing
from hitfast.bench.op_cases import Format
from hitfast.bench.suites import Comparison, Result
from hitfast.bench.timing import Ceilings, Timing

CPU = torch.device("cpu")
DOUBLE = Format(CPU, torch.float64)
IMAGE_OPS = op_cases.adain, op_cases.resblock, op_cases.bottlenext, op_cases.grouped_conv, op_cases.upsample_conv
CASES = [
    *(case(DOUBLE, 2, 64, 7) for case in IMAGE_OPS),
    op_cases.divergence(CPU, 3, 4, 8),
    op_cases.entropy(DOUBLE, 6, 5, 3, 4),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_every_baseline_computes_what_the_op_does(case):
    def results(function):
        torch.manual_seed(0)
        return case.forward_and_backward(function)()

    for baseline in case.baselines().values():
        torch.testing.assert_close(results(baseline), results(case.ours), rtol=1e-4, atol=1e-4)


def test_each_suite_runs_its_variants():
    small = {"size": 64, "batch_size": 1, "width": 8, "discriminator_width": 4, "r1_every": 2, "gaussian_fit_steps": 0}
    comparisons = [
        next(suites.ops_suite(CPU)),
        *suites.step_suite(CPU, "none", **small),
        *suites.translate_suite(CPU, [(1, 16)]),
        *suites.data_suite(CPU, 4, 2),
    ]
    timed = [list(suites.run(comparison, ["eager"]).timings) for comparison in comparisons]
    assert timed == [["hitfast", "eager"]] * 2 + [["hitfast"]] + [["hitfast", "eager"]] * 2


def test_the_time_is_the_median_for_one_piece_without_the_first_call(monkeypatch):
    now, costs = [0.0], iter([50, 0.2, 0.2, 0.9, 0.2, 0.1, 0.2, 0.2])
    monkeypatch.setattr(timing, "perf_counter", lambda: now[0])
    measured = timing.measure(lambda: now.append(now.pop() + next(costs)), CPU, repeats=4)
    assert (measured.first_call_s, measured.called_ms) == (50, pytest.approx(50))


def test_the_speed_up_is_over_the_best_baseline_of_the_same_function(tmp_path):
    times = {"hitfast": (2, 1), "eager": (6, 5), "compiled": (8, 4), "compiled-zeros": (1, 1)}
    result = Result(Comparison("case", {}, bytes=10**9), {name: Timing(0, *ms) for name, ms in times.items()})
    row = report.summarise(result, Ceilings(4e12, 1))
    assert row["speedup"] == {"called_ms": 3, "graph_ms": 4}
    console = Console(width=120)
    with console.capture() as printed:
        console.print(report.table([row]))
    assert "3.00x / 4.00x  1,000 GB/s (25%)" in printed.get()
    report.save_chart([row], "a card", tmp_path / "chart.png")
    assert Image.open(tmp_path / "chart.png").format == "PNG"
