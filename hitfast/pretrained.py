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
    from huggingface_hub import hf_hub_download

    repository = source if "/" in source else f"timm/{source}"
    config = json.loads(Path(hf_hub_download(repository, "config.json")).read_bytes())
    return config, Path(hf_hub_download(repository, "model.safetensors"))


@contextmanager
def loading(what: str, advice: str) -> Iterator[None]:
    """Make one line of any failure: the hub's client, safetensors and timm each have errors of their own."""
    try:
        yield
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".: ")
        raise InputError(f"cannot load {what} ({type(error).__name__}: {cause}); {advice}") from error
