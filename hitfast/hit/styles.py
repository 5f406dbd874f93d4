"""Style codes in a JSON file."""

import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING, TypeGuard

import torch
from torch import Tensor

from hitfast.errors import InputError
from hitfast.training import storage
from hitfast.training.outputs import check_free

if TYPE_CHECKING:
    from hitfast.hit.model import HIT

_log = logging.getLogger(__name__)


def is_style_file(source: object) -> TypeGuard[str | os.PathLike[str]]:
    return isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == ".json"


def save_styles(model: "HIT", styles: Tensor, path: str | os.PathLike[str], overwrite: bool = False) -> None:
    file = Path(path).expanduser()
    if not is_style_file(file):
        raise InputError(f"{path} must end in .json")
    check_free(file, overwrite)
    styles = checked_styles(model, styles, "the tensor")
    entries = zip(likeliest_leaves(model, styles), styles.tolist(), strict=True)
    file.parent.mkdir(parents=True, exist_ok=True)
    storage.write_json(file, "styles", {"styles": [{"leaf": leaf, "code": code} for leaf, code in entries]})


def load_styles(model: "HIT", path: str | os.PathLike[str]) -> Tensor:
    stored = storage.read_json(Path(path).expanduser(), "styles")
    try:
        codes = torch.tensor([entry["code"] for entry in stored["styles"]], dtype=torch.float32)
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise InputError(
            f'{path} must list "styles", each with a "code" of {model.config.style_dim} numbers'
        ) from error
    styles = checked_styles(model, codes, str(path))
    # Another model's codes have the right length too. That they mean something else shows in their leaves.
    for entry, leaf in zip(stored["styles"], likeliest_leaves(model, styles), strict=True):
        if not f"{leaf}/".startswith(f"{entry.get('leaf', leaf)}/"):
            _log.warning("%s may be from another model: its style of %s is here one of %s.", path, entry["leaf"], leaf)
            break
    return styles


def checked_styles(model: "HIT", styles: Tensor, origin: str) -> Tensor:
    """[N, D] finite codes, where the model is."""
    if styles.ndim != 2 or styles.shape[1] != model.config.style_dim or not len(styles):
        raise InputError(
            f"the model takes styles of shape [N, {model.config.style_dim}]; {origin} has {[*styles.shape]}"
        )
    if not styles.isfinite().all():
        raise InputError(f"{origin} has a style that is not finite")
    return styles.detach().to(model.gaussians.mean)


@torch.no_grad()
def likeliest_leaves(model: "HIT", styles: Tensor) -> list[str]:
    """For each style, the path of the leaf under whose Gaussian it is most probable."""
    tree = model.tree
    mean, logvar = (moment[tree.leaves].float() for moment in model.gaussians.moments())
    costs = (((some[:, None] - mean).square() / logvar.exp() + logvar).sum(2) for some in styles.split(256))
    return [tree.path(tree.leaves[i]) for cost in costs for i in cost.argmin(1).tolist()]
