"""Sweep settings, and a closing summary of where an op loses to eager PyTorch or scales badly."""

import pytest

from hitfast.training.devices import choose_device, describe


def pytest_addoption(parser):
    parser.addoption("--device", help="by default, a GPU if there is one")


def pytest_terminal_summary(terminalreporter, config):
    medians = {}
    for run in config._benchmarksession.benchmarks:
        medians.setdefault(run.group, {})[run.extra_info["variant"]] = (run.stats.median, run.extra_info.get("peak"))
    say = terminalreporter.write_line
    say(f"On {describe(choose_device(config.getoption('--device')))}")
    ratios = {
        case: by["eager"][0] / by["hitfast"][0] for case, by in medians.items() if by.keys() >= {"eager", "hitfast"}
    }
    say(f"{sum(ratio < 1 for ratio in ratios.values())} of {len(ratios)} cases are slower than eager. The worst:")
    for case in sorted(ratios, key=ratios.get)[:15]:
        say(f"  {ratios[case]:5.2f}x  {case}")
    for case, by in medians.items():
        if by.keys() >= {"small", "large"}:
            time, memory = (large / small for small, large in zip(by["small"], by["large"], strict=True))
            say(f"{case}: ten times the work takes {time:.1f}x the time and {memory:.1f}x the memory")


@pytest.fixture
def device(request):
    return choose_device(request.config.getoption("--device"))
