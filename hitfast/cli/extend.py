from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from hitfast.cli.options import Backbone, Device
from hitfast.console import console
from hitfast.errors import listed, printable


def extend(
    out: Annotated[Path, Option(help="The new run folder to write.")],
    run: Annotated[Path | None, Argument(help="The folder of a trained run. It is not changed.")] = None,
    data: Annotated[Path | None, Argument(help="The new categories, alone or among the run's own.")] = None,
    seen: Annotated[
        bool, Option("--seen", help="The run has trained on the new categories' photographs, under other labels.")
    ] = False,
    minutes: Annotated[
        float | None, Option(help="Training time, after start-up.", show_default="a quarter of the run's, at least 1")
    ] = None,
    steps: Annotated[int | None, Option(help="Train for this many steps.")] = None,
    seed: Annotated[int | None, Option(help="Seed of the batches.", show_default="the run's")] = None,
    backbone: Backbone = None,
    config: Annotated[Path | None, Option(help="A TOML or JSON file of settings, on top of the run's.")] = None,
    device: Device = None,
    resume: Annotated[bool, Option("--resume", help="Continue the extension in --out, as it began.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the run in --out.")] = False,
) -> None:
    """Add categories to a trained model, without starting again."""
    from hitfast.hit.extension import HITExtender
    from hitfast.training.trainer import check_limits

    check_limits(minutes, steps)
    trainer = HITExtender(
        run,
        data,
        out,
        seen=seen,
        config=config,
        device=device,
        resume=resume,
        overwrite=overwrite,
        seed=seed,
        backbone=backbone,
    )
    if trainer.world.leads:
        console.print(printable(f"Adding {listed(trainer.added, 10)}, on {trainer.device}"))
    trainer.fit(minutes, steps)
    if trainer.world.leads:
        console.print(f"Saved in {printable(out)} after {trainer.steps:,} steps.")
