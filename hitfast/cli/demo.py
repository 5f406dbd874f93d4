from pathlib import Path
from typing import Annotated

from typer import Option

from hitfast.cli.options import Device
from hitfast.console import console
from hitfast.errors import printable


def demo(
    out: Annotated[Path | None, Option(help="A new folder for the demo's files.", show_default="runs/demo")] = None,
    minutes: Annotated[float, Option(help="The longest that it may train.")] = 2.5,
    device: Device = None,
) -> None:
    """Draw a small tree of shapes, train on it, and save a sheet of translations. Needs no download."""
    from hitfast.hit.demo import STEPS, prepare
    from hitfast.training.trainer import check_limits

    check_limits(minutes, STEPS)
    trainer = prepare(out, device)
    console.print(f"{trainer.tree}\n{trainer.image_count:,} drawn shapes, on {trainer.device}")
    trainer.fit(minutes, STEPS)
    sheet = trainer.run.path.with_name("sheet.png")
    trainer.sample_sheet().save(sheet)
    print(f"Open {printable(sheet)}: each row turns the shape on the left into each category.")
