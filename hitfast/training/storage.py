"""Stored files: versioned, written atomically, and never pickled."""

import json
import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from hitfast.errors import InputError

FORMAT_VERSION = 1
_HEADER_KEY = "hitfast"

Header = dict[str, Any]


class _Fields(dict[str, Any]):
    """A header as it was read, in which a missing field is the file's fault."""

    def __init__(self, fields: Header, path: Path) -> None:
        super().__init__(fields)
        self._path = path

    def __missing__(self, name: str) -> Any:
        raise InputError(f"{self._path} is damaged: it has no {name!r}")

    def __reduce__(self) -> tuple[Any, ...]:
        return _Fields, (dict(self), self._path)


def stamped(kind: str, fields: Mapping[str, Any]) -> Header:
    return {"format": f"hitfast-{kind}", "version": FORMAT_VERSION, **fields}


def write_atomically(path: Path, content: bytes) -> None:
    """Whenever the process dies or the disk fills, `path` holds either its old content or the new."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, kind: str, fields: Mapping[str, Any]) -> None:
    write_atomically(path, (json.dumps(stamped(kind, fields), indent=2) + "\n").encode())


def read_json(path: Path, kind: str) -> Header:
    with _reading(path, kind):
        return _checked(json.loads(path.read_bytes()), path, kind)


def write_tensors(path: Path, kind: str, fields: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    plain = {name: tensor.detach().contiguous().cpu() for name, tensor in tensors.items()}
    header = stamped(kind, {**fields, "crc32": _checksum(plain)})
    write_atomically(path, save(plain, {_HEADER_KEY: json.dumps(header)}))


def read_tensors(path: Path, kind: str) -> tuple[Header, dict[str, Tensor]]:
    with _reading(path, kind), safe_open(path, "pt") as file:
        header = _checked(json.loads((file.metadata() or {}).get(_HEADER_KEY, "{}")), path, kind)
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a mapping)
    if "crc32" in header and header["crc32"] != _checksum(tensors):
        raise InputError(f"{path} is damaged: its tensors do not match their checksum")
    return header, tensors


def _checksum(tensors: Mapping[str, Tensor]) -> int:
    """safetensors notices a file that is cut short, but not one whose values have changed."""
    value = 0
    for name in sorted(tensors):
        value = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, value)
    return value


@contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise InputError(f"{path} does not exist") from error
    except (SafetensorError, json.JSONDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is damaged, or is not a hitfast {kind} file ({error})") from error


def _checked(header: object, path: Path, kind: str) -> Header:
    if not isinstance(header, dict) or header.get("format") != f"hitfast-{kind}":
        raise InputError(f"{path} is not a hitfast {kind} file")
    if header.get("version") != FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {header.get('version')}, and this hitfast reads version {FORMAT_VERSION}; "
            "upgrade hitfast"
        )
    return _Fields(header, path)


def restore(module: nn.Module, tensors: Mapping[str, Tensor], path: Path) -> None:
    try:
        module.load_state_dict(tensors)
    except RuntimeError as error:
        cause = str(error).splitlines()[-1].strip()[:200]
        raise InputError(f"the tensors in {path} do not fit the settings stored with them: {cause}") from error
