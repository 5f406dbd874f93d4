"""A run that needs no download and little time: small networks on drawn shapes."""

import itertools
from pathlib import Path

from hitfast.data.toy import draw_tree
from hitfast.errors import InputError
from hitfast.hit.trainer import HITTrainer
from hitfast.training.devices import choose_device

STEPS = 3000

# Every setting that differs by device is given, so that the demo is the same run on a CPU and a GPU.
SETTINGS = {
    "size": 32,
    "batch_size": 8,
    "source_share": 0.5,
    "styles_per_source": 2,
    "backbone": "none",
    "width": 16,
    "discriminator_width": 8,
    "content_size": 8,
    "augment": False,
    "lr": 1e-3,
    "lr_halving_steps": 1100,  # faster or constant rates relapse now and then, or saturate a leaf for good
    "ema_rate": 5e-3,
    "r1_gamma": 0.05,
    "class_weight": 1.0,
    "image_weight": 10.0,
    "edge_weight": 2.0,
    "diversity_weight": 0.0,
}


def prepare(folder: Path | None, device: str | None) -> HITTrainer:
    """Draw the shapes into `folder/shapes`, and set up a run in `folder/run`. By default the folder is a new one."""
    chosen = choose_device(device)
    if folder is None:
        names = (Path("runs", f"demo-{i}" if i > 1 else "demo") for i in itertools.count(1))
        folder = next(name for name in names if not name.exists())
    elif folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is in use; the demo needs a new or empty folder")
    draw_tree(folder / "shapes")
    return HITTrainer(folder / "shapes", folder / "run", device=chosen, **SETTINGS)  # type: ignore[arg-type]
