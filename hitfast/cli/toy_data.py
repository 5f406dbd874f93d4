import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from hitfast.errors import InputError, listed, printable


def toy_data(
    folder: Annotated[Path, Argument(metavar="DIR", help="A new or empty folder.")],
    kind: Annotated[str, Option(help="tree, for train; or shapes, with masks, for train-objects.")] = "tree",
    size: Annotated[int, Option(min=32, max=1024, help="Side of the images.")] = 64,
    seed: Annotated[int, Option(min=0, help="Seed of the drawing.")] = 0,
) -> None:
    """Draw a small data set to try things on."""
    from hitfast.data import toy
    from hitfast.training.outputs import check_writable

    kinds = {"tree": (toy.draw_tree, "train"), "shapes": (toy.draw_shapes, "train-objects")}
    if kind not in kinds:
        raise InputError(f"unknown kind {kind!r}; choose from {listed(list(kinds))}")
    folder = folder.expanduser()
    if folder.exists() and (not folder.is_dir() or any(not entry.name.startswith(".") for entry in folder.iterdir())):
        raise InputError(f"{folder} is in use; choose a new or empty folder")
    check_writable(folder)
    draw, command = kinds[kind]
    draw(folder, size=size, seed=seed)  # type: ignore[operator]
    print(f"Next: hitfast {command} {printable(shlex.quote(str(folder)))} --size {size} --out runs/{kind}")
