import dataclasses
import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from hitfast.cli.mask_options import MaskValues, refuse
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
    samples: Annotated[int | None, Option(help="Translations to score.", show_default="1776; 400 a class")] = None,
    seed: Annotated[int, Option(help="Seed of the targets and styles.")] = 0,
    skip: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Leave out fid, like, diversity, memorisation or detector. May be repeated."),
    ] = None,
    dino: Dino = None,
    inception: Annotated[str | None, Option(metavar="NAME|PATH", help="Inception v3's weights, for FID.")] = None,
    vgg: Annotated[str | None, Option(metavar="NAME|PATH", help="VGG-16's weights, for diversity.")] = None,
    detector: Annotated[
        str | None, Option(metavar="NAME|FOLDER", help="For objects.", show_default="facebook/detr-resnet-50")
    ] = None,
    mask_values: MaskValues = None,
    device: Device = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON, with each leaf's accuracy too.")] = False,
) -> None:
    """Score a model: image quality, accuracy, source match, and more for each kind of model."""
    from hitfast.hit.model import HIT
    from hitfast.loading import load
    from hitfast.training.records import data_of_run

    skipped = [name.strip().lower() for names in skip or () for name in names.split(",")]
    of_hit, of_objects = {"inception": inception, "vgg": vgg}, {"detector": detector, "mask_values": mask_values}
    given: dict[str, Any] = {"samples": samples, "dino": dino, **of_hit, **of_objects}
    options = {name: value for name, value in given.items() if value is not None}
    model = load(run, device)
    if not (photographs := data or data_of_run(run)):
        raise InputError(f"{run} does not say where its photographs are; give their folder too")
    report: Any
    if isinstance(model, HIT):
        refuse(f"{run} translates whole images", **of_objects)
        report = model.evaluate(photographs, seed=seed, skip=skipped, **options)
    else:
        refuse(f"{run} translates masked objects", **of_hit)
        if len(photographs) > 1:
            raise InputError("an object model is scored on one folder, or one file of COCO annotations")
        report = model.evaluate(photographs[0], skip=skipped, **options)
    print(json.dumps(dataclasses.asdict(report), indent=2) if as_json else report)
