from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from hitfast.cli.mask_options import MaskValues, refuse
from hitfast.cli.options import Device
from hitfast.console import report_error, tracked
from hitfast.errors import InputError, printable


def translate(
    run: Annotated[Path, Argument(help="A run folder or a model file.")],
    inputs: Annotated[list[Path], Argument(help="Images, or folders of them.", readable=False)],
    out: Annotated[Path, Option(help="The folder for the results.")],
    to: Annotated[str | None, Option(help="A category's name or path, such as dog or dog/samoyed.")] = None,
    like: Annotated[Path | None, Option(help="A reference image to take the style from, or saved styles.")] = None,
    n: Annotated[int, Option("-n", help="Results for each image.")] = 1,
    seed: Annotated[int | None, Option(help="Makes the results repeatable.")] = None,
    native: Annotated[bool, Option("--native", help="Run at each image's own resolution.")] = False,
    mask: Annotated[
        list[Path] | None,
        Option(help="For an object model: a mask (may be repeated), a folder of masks, or COCO JSON."),
    ] = None,
    source: Annotated[str | None, Option("--from", help="The objects' class, if the model has over two.")] = None,
    mask_values: MaskValues = None,
    outlines: Annotated[bool, Option("--outlines", help="For a shape model: write the new outlines as JSON.")] = False,
    stages: Annotated[bool, Option("--stages", help="For a shape model: write a picture of each stage.")] = False,
    device: Device = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace earlier results. Never an input.")] = False,
) -> None:
    """Translate images, or their masked objects, into a category, or into the style of a reference image."""
    if (to is None) == (like is None):
        raise InputError("give either --to CATEGORY or --like IMAGE")
    if like and (like.is_dir() or not like.exists()):
        raise InputError(f"--like takes an image or saved styles, and there is no file {like}; a category goes in --to")
    if outlines and stages:
        raise InputError("give either --outlines or --stages, not both")
    from hitfast.hit.folders import FileTranslation
    from hitfast.hit.model import HIT
    from hitfast.loading import load
    from hitfast.training.outputs import check_writable

    work: Any
    if isinstance(model := load(run, device), HIT):
        for_objects = {"mask": mask, "mask_values": mask_values, "from": source, "outlines": outlines, "stages": stages}
        refuse(f"{run} translates whole images", **for_objects)
        work = FileTranslation(model, inputs, out, to, like, n, seed, native=native, overwrite=overwrite)
    else:
        from hitfast.objects.folders import ObjectFileTranslation
        from hitfast.objects.shape.folders import OutlineFiles, StageFiles

        refuse(f"{run} gives one result for masked objects", like=like, n=n != 1, native=native)
        work = (OutlineFiles if outlines else StageFiles if stages else ObjectFileTranslation)(
            model, inputs, out, mask or [], to or "", source=source, mask_values=mask_values, overwrite=overwrite
        )
    check_writable(out)
    failed = False
    for outcome in tracked(work, len(work), "Translating"):
        if isinstance(outcome, InputError):
            report_error(outcome)
            failed = True
        else:
            print(*map(printable, outcome), sep="\n")
    raise Exit(int(failed))
