"""Finding the files of a pretrained network, on Hugging Face or on disk."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hitfast.errors import InputError


def locate(source: str) -> tuple[dict[str, Any], Path]:
    """The config, empty if there is none, and the weights file of a repository's name, a copy of it, or a file."""
    path = Path(source).expanduser()
    if path.is_dir():
        path /= "model.safetensors"
    if path.is_file():
        beside = path.with_name("config.json")
        return (json.loads(beside.read_bytes()) if path.name == "model.safetensors" and beside.exists() else {}), path
    if path.is_absolute() or source.startswith(".") or path.suffix == ".safetensors":
        raise FileNotFoundError(f"there is no {path}")
    repository = source if "/" in source else _timm_repository(source)
    return json.loads(_fetched(repository, "config.json").read_bytes()), _fetched(repository, "model.safetensors")


def import_timm() -> Any:
    """timm imports torchvision, which fails if pip took it from another index than torch."""
    try:
        import timm
    except RuntimeError as error:
        raise InputError(
            f"timm does not import ({error}); install torch and torchvision together, from one index"
        ) from error
    return timm


def _timm_repository(name: str) -> str:
    """Repositories are named `architecture.tag`. Without a tag, timm's default weights are meant."""
    default = None if "." in name else import_timm().get_pretrained_cfg(name)
    if default and default.tag:
        name = f"{name}.{default.tag}"
    return f"timm/{name}"


def _fetched(repository: str, name: str) -> Path:
    """A copy in the hub's cache is taken as it is: no start waits for the network, and no run's weights change."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(repository, name)
    return Path(cached if isinstance(cached, str) else hf_hub_download(repository, name))


@contextmanager
def loading(what: str, advice: str) -> Iterator[None]:
    """Make one line of any failure: the hub's client, safetensors and timm each have errors of their own."""
    try:
        yield
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".: ")
        raise InputError(f"cannot load {what} ({type(error).__name__}: {cause}); {advice}") from error
