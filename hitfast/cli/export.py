from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from hitfast.errors import printable


def export(
    run: Annotated[Path, Argument(help="A run folder or a model file.")],
    out: Annotated[Path, Option(help="The file to write: .onnx, or .pt2 for torch.export.")],
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier file.")] = False,
) -> None:
    """Write the generator in standard ops, for any batch and image size, and check it against PyTorch."""
    from hitfast.hit.export import write_export
    from hitfast.hit.model import load

    gap = write_export(load(run, "cpu"), out, overwrite=overwrite)
    runner = "ONNX Runtime" if out.suffix.lower() == ".onnx" else "the loaded program"
    print(f"{printable(out)}: at three sizes, {runner} differs from PyTorch by at most {gap:.1e}")
