import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from hitfast.cli.mask_options import Classes, MaskValues
from hitfast.cli.options import Backbone, Device, HeldOut
from hitfast.console import console
from hitfast.errors import printable


def train_objects(
    out: Annotated[Path, Option(help="The run folder to write.")],
    data: Annotated[Path | None, Argument(help="Images with masks, or COCO JSON. --resume remembers it.")] = None,
    classes: Classes = None,
    method: Annotated[str | None, Option(help="split, pyramid or shape.", show_default="split")] = None,
    recipe: Annotated[str | None, Option(help="fast, or paper for the thesis's.", show_default="fast")] = None,
    minutes: Annotated[float | None, Option(help="How long to train, after start-up.", show_default="5")] = None,
    steps: Annotated[int | None, Option(help="Stop when the run has this many steps.")] = None,
    size: Annotated[int | None, Option(help="Side of an object's square.", show_default="128; 64 on a CPU")] = None,
    batch_size: Annotated[int | None, Option(help="Objects of each class a step.", show_default="the recipe's")] = None,
    mask_values: MaskValues = None,
    held_out: HeldOut = None,
    seed: Annotated[int | None, Option(help="Decides the weights and the batches.", show_default="0")] = None,
    backbone: Backbone = None,
    config: Annotated[Path | None, Option(help="Settings in TOML or JSON. Options take precedence.")] = None,
    device: Device = None,
    compile: Annotated[bool | None, Option("--compile/--no-compile", help="Run torch.compile on the networks.")] = None,
    resume: Annotated[bool, Option("--resume", help="Continue the run in --out.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the run in --out.")] = False,
) -> None:
    """Train a model that turns masked objects into another class, and leaves the background alone."""
    from hitfast.objects.trainer import ObjectTrainer
    from hitfast.training.trainer import check_limits

    check_limits(minutes, steps)
    trainer = ObjectTrainer(
        data,
        out,
        classes=classes,
        method=method,
        recipe=recipe,
        size=size,
        batch_size=batch_size,
        mask_values=mask_values,
        held_out=held_out,
        seed=seed,
        backbone=backbone,
        config=config,
        device=device,
        compile=compile,
        resume=resume,
        overwrite=overwrite,
    )
    names, settings = trainer.data.classes, trainer.config
    say = (lambda text: console.print(printable(text))) if trainer.world.leads else (lambda _: None)
    counts = ", ".join(f"{count:,} {name}" for name, count in zip(names, trainer.batches.examples.counts, strict=True))
    say(f"Objects: {counts}; {len(trainer.data.side(held_out=True)):,} images held out")
    say(f"Method {settings.method}, recipe {settings.recipe}, {settings.size} px on {trainer.device}")
    say(f"Sample sheets go to {trainer.run.samples}")
    trainer.fit(minutes, steps)
    direction = ["--from", names[0]] * (len(names) > 2) + ["--to", names[-1]]
    command = shlex.join(["hitfast", "translate", str(out), "PHOTO", "--mask", "MASK", *direction, "--out", "out"])
    say(f"Saved at step {trainer.steps:,}. Next: {command}")
