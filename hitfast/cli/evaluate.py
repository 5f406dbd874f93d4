import dataclasses
import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from hitfast.cli.options import Device
from hitfast.errors import InputError

Dino = Annotated[
    str | None, Option(metavar="NAME|FOLDER", help="The DINOv2 to score with.", show_default="facebook/dinov2-small")
]


def evaluate(
    run: Annotated[Path, Argument(help="A run folder or a model file.")],
    data: Annotated[
        list[Path] | None, Argument(help="As for training. Its held-out part is translated.", show_default="the run's")
    ] = None,
    samples: Annotated[int | None, Option(help="Translations to score.", show_default="1776")] = None,
    seed: Annotated[int, Option(help="Seed of the targets and styles.")] = 0,
    skip: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Leave out fid, like, diversity or memorisation. May be repeated."),
    ] = None,
    dino: Dino = None,
    inception: Annotated[str | None, Option(metavar="NAME|PATH", help="Inception v3's weights, for FID.")] = None,
    vgg: Annotated[str | None, Option(metavar="NAME|PATH", help="VGG-16's weights, for diversity.")] = None,
    device: Device = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON, with each leaf's accuracy too.")] = False,
) -> None:
    """Score a model: image quality, accuracy, source match, diversity and memorisation."""
    from hitfast.hit.evaluation import Evaluator
    from hitfast.hit.model import load
    from hitfast.training.records import data_of_run

    skipped = [name.strip().lower() for names in skip or () for name in names.split(",")]
    given: dict[str, Any] = {"samples": samples, "dino": dino, "inception": inception, "vgg": vgg}
    options = {name: value for name, value in given.items() if value is not None}
    model = load(run, device)
    if not (photographs := data or data_of_run(run)):
        raise InputError(f"{run} does not say where its photographs are; give their folder too")
    report = Evaluator(model, photographs, seed=seed, skip=skipped, **options)(model, progress=True)
    print(json.dumps(dataclasses.asdict(report), indent=2) if as_json else report)
