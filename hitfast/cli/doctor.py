import platform
from importlib.metadata import PackageNotFoundError, version

from rich.console import Console
from rich.table import Table
from typer import Exit

from hitfast.cli.options import Device
from hitfast.console import report_error
from hitfast.errors import listed, printable

_PACKAGES = ("hitfast", "torch", "triton", "timm", "pillow")


def doctor(device: Device = None) -> None:
    """Print versions and the path that each op takes, and check each against its float64 reference."""
    import torch

    from hitfast import ops
    from hitfast.training.devices import choose_device, describe

    chosen = choose_device(device)
    facts = {"python": platform.python_version(), **{name: _version(name) for name in _PACKAGES}}
    facts |= {
        "torch's CUDA": torch.version.cuda or "none",
        **ops.build_info(),
        "device": f"{chosen}: {describe(chosen)}",
    }
    for name, value in facts.items():
        print(f"{name:<14}{printable(value)}")

    diagnoses = ops.diagnose(chosen)
    table = Table("op", "path", "error", "check", "why not a kernel", box=None, pad_edge=False)
    for op, path, reason, error, ok in diagnoses:
        why = reason or ("it is made of PyTorch's own ops" if path == "reference" else "")
        table.add_row(op, path, f"{error:.1e}", "ok" if ok else "FAILED", why)
    Console(markup=False, highlight=False, width=120).print("", table)
    if failed := [diagnosis.op for diagnosis in diagnoses if not diagnosis.ok]:
        report_error(f"these ops disagree with their references: {listed(failed)}")
        raise Exit(1)


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"
