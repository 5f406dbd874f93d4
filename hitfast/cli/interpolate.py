from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from hitfast.cli.options import Device
from hitfast.console import tracked
from hitfast.errors import InputError, printable


def interpolate(
    run: Annotated[Path, Argument(help="A run folder or a model file.")],
    image: Annotated[Path, Argument(help="The photograph to translate.")],
    stops: Annotated[
        list[str],
        Option("--to", "--like", help="A category, a reference image or saved styles. Repeat it for each stop."),
    ],
    out: Annotated[
        Path | None,
        Option(help="A .png or .jpg strip, a .gif, or a folder for frames.", show_default="IMAGE_interpolated.png"),
    ] = None,
    steps: Annotated[
        int | None, Option(help="Frames from one stop to the next.", show_default="6 in a strip, else 24")
    ] = None,
    loop: Annotated[bool, Option("--loop", help="Return to the first stop.")] = False,
    fps: Annotated[float, Option(help="Frames a second in a .gif.")] = 20,
    seed: Annotated[int | None, Option(help="Makes the categories' styles repeatable.")] = None,
    device: Device = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier result. Never an input.")] = False,
) -> None:
    """Move one image through categories, reference images or saved styles."""
    from hitfast.data.images import decode
    from hitfast.hit.interpolation import route
    from hitfast.hit.model import load
    from hitfast.training.animation import STRIPS, check_destination, write_frames

    out = out or Path(f"{image.stem}_interpolated.png")
    model = load(run, device)
    if steps is None:
        steps = 6 if out.suffix.lower() in STRIPS else 24
    styles, labels = route(model, image, stops, steps, seed, loop)
    check_destination(out, len(styles), fps, overwrite, [image, *map(Path, stops)])
    side = max(256, 2 * model.config.size)
    picture = decode(image, at_least=side if out.suffix else None).image
    if out.suffix:  # a result has no more detail than the model's size, and a camera's would make these files huge
        picture.thumbnail((side, side))
    write_frames(tracked(model.render(picture, styles), len(styles), "Interpolating"), labels, out, fps)
    print(printable(out))


def style(
    run: Annotated[Path, Argument(help="A run folder or a model file.")],
    out: Annotated[Path, Option(help="The .json file to write.")],
    to: Annotated[str | None, Option(help="The category to draw styles from.")] = None,
    like: Annotated[Path | None, Option(help="A reference image to read the style of.")] = None,
    n: Annotated[int, Option("-n", min=1, max=100_000, help="How many to draw.")] = 1,
    seed: Annotated[int | None, Option(help="Draws the styles that translate draws with this seed.")] = None,
    device: Device = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier file.")] = False,
) -> None:
    """Save style codes, which translate and interpolate take as --like."""
    if (to is None) == (like is None):
        raise InputError("give either --to CATEGORY or --like IMAGE")
    from hitfast.hit.model import load
    from hitfast.hit.styles import save_styles

    model = load(run, device)
    save_styles(model, model.choose_styles(to, like, n, seed), out, overwrite)
    print(printable(out))
