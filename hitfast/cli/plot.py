from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from hitfast.cli.options import Device
from hitfast.errors import printable


def plot(
    run: Annotated[Path, Argument(help="A run folder or a model file.")],
    out: Annotated[Path | None, Option(help="The folder for the plots.", show_default="RUN/plots")] = None,
    image: Annotated[
        Path | None, Option(help="The photograph to show at every level.", show_default="one of the run's data")
    ] = None,
    under: Annotated[str, Option(help="Show only this category and what lies under it.")] = "/",
    umap: Annotated[bool, Option("--umap", help="Project the Gaussians by UMAP, not by PCA.")] = False,
    seed: Annotated[int, Option(help="Seed of the styles.")] = 0,
    device: Device = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace earlier plots in --out.")] = False,
) -> None:
    """Draw the Gaussians, their KL divergences, the losses, and one image at every level of the tree."""
    from hitfast.hit.plots import write_plots

    for file in write_plots(
        run, out, image=image, under=under, umap=umap, seed=seed, device=device, overwrite=overwrite
    ):
        print(printable(file))
