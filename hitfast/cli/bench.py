import dataclasses
import json
from functools import partial
from pathlib import Path
from typing import Annotated

from rich.console import Console
from typer import Argument, Option

from hitfast.cli.options import Backbone, Device
from hitfast.console import console
from hitfast.errors import InputError, listed, printable


def bench(
    suites: Annotated[
        list[str] | None,
        Argument(metavar="[ops|step|translate|data|objects]...", help="What to measure. By default, all."),
    ] = None,
    case: Annotated[str, Option(help="Only the cases whose names hold this text.")] = "",
    against: Annotated[
        list[str] | None, Option(help="Only this baseline, such as eager. May be repeated.", show_default="all")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON in place of the table.")] = False,
    chart: Annotated[Path | None, Option(help="Also draw the speed-ups in this new PNG or SVG file.")] = None,
    backbone: Backbone = None,
    device: Device = None,
) -> None:
    """Time hitfast against eager and compiled PyTorch. Compiling the baselines takes minutes."""
    import torch

    from hitfast.bench import report, timing
    from hitfast.bench.suites import BASELINES, SUITES, run
    from hitfast.training.devices import choose_device, choose_dtype, describe

    if unknown := [name for name in suites or [] if name not in SUITES]:
        raise InputError(f"unknown benchmark {unknown[0]!r}; choose from {listed(list(SUITES))}")
    if unknown := [name for name in against or [] if name not in BASELINES]:
        raise InputError(f"unknown baseline {unknown[0]!r}; choose from {listed(BASELINES)}")
    if chart and (chart.exists() or chart.suffix not in (".png", ".svg") or not chart.parent.is_dir()):
        raise InputError(f"--chart takes a new .png or .svg file in an existing folder, not {chart}")
    chosen = choose_device(device)
    if chosen.type == "cuda":
        torch.cuda.set_device(chosen)
    makers = dict(SUITES)
    makers |= {name: partial(SUITES[name], backbone=backbone) for name in ("step", "objects")}
    comparisons = [comparison for name in suites or SUITES for comparison in makers[name](chosen)]
    if not (wanted := [comparison for comparison in comparisons if case in comparison.case]):
        raise InputError(f"no case holds {case!r}; choose from {listed([c.case for c in comparisons])}")

    hardware, ceilings = describe(chosen), timing.ceilings(chosen, choose_dtype("auto", chosen))
    rows = []
    for comparison in wanted:
        console.print(f"Timing {comparison.case}")
        rows.append(report.summarise(run(comparison, against or BASELINES), ceilings))
    if as_json:
        facts = {"hardware": hardware, "torch": torch.__version__, "ceilings": dataclasses.asdict(ceilings)}
        print(json.dumps(facts | {"results": rows}, indent=2))
    else:
        print(f"{hardware}, torch {torch.__version__}")
        print(f"Ceilings: {ceilings.bytes_per_s / 1e9:,.0f} GB/s, {ceilings.flop_per_s / 1e12:.3g} TFLOP/s\n")
        Console(markup=False, highlight=False, width=120).print(report.table(rows))
    if chart:
        report.save_chart(rows, hardware, chart)
        console.print(f"Chart: {printable(chart)}")
