import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from hitfast.cli.evaluate import Dino
from hitfast.cli.options import Backbone, Device, HeldOut
from hitfast.console import console
from hitfast.errors import printable


def train(
    out: Annotated[Path, Option(help="The run folder to write.")],
    data: Annotated[Path | None, Argument(help="A folder of categories, or a manifest. --resume remembers it.")] = None,
    recipe: Annotated[str | None, Option(help="fast or paper.", show_default="fast")] = None,
    minutes: Annotated[float | None, Option(help="Training time, after start-up.", show_default="5")] = None,
    steps: Annotated[int | None, Option(help="Train until the run has this many steps.")] = None,
    size: Annotated[int | None, Option(help="Side of the training images.", show_default="128")] = None,
    batch_size: Annotated[int | None, Option(help="Real images a batch.", show_default="the recipe's")] = None,
    accumulate: Annotated[int | None, Option(help="Batches whose gradients make one step.", show_default="1")] = None,
    fidelity: Annotated[
        float | None,
        Option(help="How closely results keep to their source: 0.5 is loose, 0.85 close.", show_default="not steered"),
    ] = None,
    held_out: HeldOut = None,
    seed: Annotated[int | None, Option(help="Seed of the weights and the batches.", show_default="0")] = None,
    backbone: Backbone = None,
    config: Annotated[Path | None, Option(help="A TOML or JSON file of settings. Options take precedence.")] = None,
    score_every: Annotated[
        float | None, Option(metavar="SECONDS", help="Score the model this often, and keep the best one. 0 is never.")
    ] = None,
    dino: Dino = None,
    device: Device = None,
    compile: Annotated[
        bool | None, Option("--compile/--no-compile", help="Run torch.compile on the networks. Off by default.")
    ] = None,
    loader: Annotated[
        str | None, Option(help="dali, pillow, or auto: DALI for a GPU, if it is installed.", show_default="auto")
    ] = None,
    stream: Annotated[
        bool | None, Option("--stream/--no-stream", help="Keep no images on the device, even if they fit.")
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Continue the run in --out, with its options.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the run in --out.")] = False,
) -> None:
    """Train a model on a tree of folders, such as cat/siamese/ and dog/samoyed/."""
    from hitfast.hit.trainer import HITTrainer
    from hitfast.training.trainer import check_limits

    check_limits(minutes, steps)
    trainer = HITTrainer(
        data,
        out,
        config=config,
        device=device,
        compile=compile,
        loader=loader,
        stream=stream,
        resume=resume,
        overwrite=overwrite,
        recipe=recipe,
        size=size,
        batch_size=batch_size,
        accumulate=accumulate,
        fidelity=fidelity,
        held_out=held_out,
        seed=seed,
        backbone=backbone,
    )
    if not trainer.world.leads:
        trainer.fit(minutes, steps)
        return
    tree, settings, folder = trainer.tree, trainer.config, printable(shlex.quote(str(out)))
    console.print(
        f"{trainer.image_count:,} images in {len(tree.leaves):,} categories, and {len(trainer.catalog.held_out):,} "
        f"held out; {'streamed' if trainer.batches.streams else 'decoded once'} by {trainer.batches.loader}"
    )
    parts = f" x {settings.accumulate}" if settings.accumulate > 1 else ""
    others = f", in each of {trainer.world.size} processes" if trainer.world.size > 1 else ""
    console.print(
        f"Recipe {settings.recipe}, {settings.size} px, width {settings.width}, "
        f"batch {settings.batch_size}{parts} on {trainer.device}{others}"
    )
    console.print(f"Sample sheets go to {printable(trainer.run.samples)}")
    callbacks = []
    dino = trainer.option("dino", str(Path(dino).resolve()) if dino and Path(dino).is_dir() else dino, None)
    if score_every := trainer.option("score_every", score_every, None):
        from hitfast.hit.scoring import Scoring  # timm takes seconds to import

        callbacks.append(Scoring(trainer, score_every, dino=dino) if dino else Scoring(trainer, score_every))
    trainer.fit(minutes, steps, callbacks)
    target = printable(shlex.quote(tree.path(tree.leaves[-1])))
    console.print(f"Saved at step {trainer.steps:,}. Next: hitfast translate {folder} PHOTO --to {target} --out out")
