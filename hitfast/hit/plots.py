"""All the plots of a run."""

import io
import logging
import os
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import torch
from matplotlib.figure import Figure
from PIL import Image

from hitfast.data.catalog import read_catalog
from hitfast.data.files import Findings
from hitfast.data.images import ImageLike, square
from hitfast.errors import InputError
from hitfast.hit.gaussian_plots import by_pca, by_umap, divergence_figure, ellipses_figure
from hitfast.hit.model import HIT, load
from hitfast.metrics.plots import curves_figure
from hitfast.training import storage
from hitfast.training.outputs import check_free
from hitfast.training.records import data_of_run, run_around
from hitfast.training.run_folder import PLOTS
from hitfast.training.sheets import contact_sheet

_BRANCHES = 3
_STYLES = 6
_log = logging.getLogger(__name__)


def write_plots(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    image: str | os.PathLike[str] | None = None,
    under: str = "/",
    umap: bool = False,
    seed: int = 0,
    device: str | torch.device | None = None,
    overwrite: bool = False,
) -> list[Path]:
    """`hitfast plot`. Returns the files. Those in the default folder, `plots` in the run's, are always replaced."""
    if umap and not find_spec("umap"):
        raise InputError("--umap needs hitfast's umap extra; run pip install umap-learn")
    model, given = load(run, device), Path(run).expanduser()
    top = model.tree.find(under)
    if not model.tree.children[top]:
        top = model.tree.ancestors(top)[-1]  # a leaf is shown among its siblings
    records = run_around(given)
    folder = (
        Path(out).expanduser() if out else given / "plots" if given.is_dir() else given.parent / f"{given.stem}-plots"
    )
    files = {name: folder / f"{name}.png" for name in PLOTS}
    for file in files.values():
        check_free(file, overwrite or not out, [Path(image)] if image else [])

    source = image or _a_photograph(given, model)
    plots: dict[str, Figure | Image.Image | None] = {
        "levels": levels_sheet(model, source, model.tree.find(under), seed) if source else None,
        "gaussians": ellipses_figure(model, top, by_umap if umap else by_pca),
        "divergences": divergence_figure(model, top),
        "losses": curves_figure(records.log) if records and records.log.is_file() else None,
    }
    if not source:
        _log.warning("The sheet of levels needs a photograph: give one with --image.")
    folder.mkdir(parents=True, exist_ok=True)
    for name, plot in plots.items():
        if plot is not None:
            content = io.BytesIO()
            plot.savefig(content, format="png", dpi=110) if isinstance(plot, Figure) else plot.save(content, "PNG")
            storage.write_atomically(files[name], content.getvalue())
    return [file for name, file in files.items() if plots[name] is not None]


def levels_sheet(model: HIT, image: ImageLike, through: int = 0, seed: int = 0) -> Image.Image:
    """A column of styles for each node on the way from the root to a few leaves under `through`."""
    tree = model.tree
    branches = tree.children[through] or [through]
    count = min(len(branches), _BRANCHES)
    chosen = (tree.leaves_under(branches[i * len(branches) // count]) for i in range(count))
    leaves = [under[len(under) // 2] for under in chosen]
    nodes = list(dict.fromkeys(node for leaf in leaves for node in (*tree.ancestors(leaf), leaf)))
    source = Image.fromarray(square(image, model.config.size).numpy())
    columns = [model.render(source, model.sample_style(tree.address(node), _STYLES, seed)) for node in nodes]
    firsts = [source, *[Image.new("RGB", source.size, "white")] * (_STYLES - 1)]
    return contact_sheet(list(zip(firsts, *columns, strict=True)), ["source", *map(tree.label, nodes)])


def _a_photograph(run: Path, model: HIT) -> Path | None:
    """From the run's data, if that is still there."""
    with suppress(InputError, OSError):
        if data := data_of_run(run):
            catalog = read_catalog(data, model.config.held_out, findings=Findings(), leaves=model.tree.leaf_paths)
            return Path(str((catalog.held_out or catalog.train)[0].source))
    return None
