"""That the GPU check's verdicts can fail, and name cases that exist."""

import json
from types import SimpleNamespace

import torch

from hitfast.bench import op_cases, report, suites
from hitfast.bench.timing import Ceilings, Timing
from scripts import targets


def test_each_speed_target_names_a_case_of_a_gpu(monkeypatch):
    gpu = SimpleNamespace(type="cuda")
    monkeypatch.setattr(op_cases.Hierarchy, "to", lambda tree, _: tree)
    monkeypatch.setattr(op_cases, "Format", lambda _, *rest, real=op_cases.Format, **more: real("cpu", *rest, **more))
    monkeypatch.setattr(op_cases, "divergence", lambda _, *shape, real=op_cases.divergence: real("cpu", *shape))
    names = [case.name for case in op_cases.headline_cases(gpu, torch.bfloat16)]
    names += [one.case for name in ("step", "translate", "objects") for one in suites.SUITES[name](torch.device("cpu"))]
    assert [part for part, _, _ in targets.SPEED_UPS if not any(part in name for name in names)] == []


def test_a_slow_case_and_a_failed_stage_are_missed(tmp_path):
    times = {"hitfast": 10, "compiled": 35, "compiled-zeros": 20}
    timings = {name: Timing(0, ms, ms, peak_gib=2.2) for name, ms in times.items()}
    row = report.summarise(suites.Result(suites.Comparison("paper step 8x128", {}), timings), Ceilings(1, 1))
    (tmp_path / "bench-paper.out").write_text(json.dumps({"results": [row]}))
    (tmp_path / "stages.txt").write_text("ok bench-paper 60 s\nFAILED bench-ops 70 s\n")
    assert [check.text for check in targets.checks(tmp_path) if not check.met] == [
        "paper step 8x128, speed-up over compiled-zeros: 2, at least 2.1",
        "bench-ops, 70 s",
    ]
