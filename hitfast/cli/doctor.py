import platform
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec

from rich.console import Console
from rich.table import Table

from hitfast.cli.options import Device
from hitfast.errors import InputError, listed, printable

_PACKAGES = ("hitfast", "torch", "torchvision", "triton", "timm", "pillow")
_EXTRAS = {
    "dali": "nvidia.dali",
    "detector": "transformers",
    "heic": "pillow_heif",
    "onnx": "onnxscript",
    "umap": "umap",
}


def doctor(device: Device = None) -> None:
    """Print versions and the path that each op takes, and check each against its float64 reference."""
    import torch

    from hitfast import ops
    from hitfast.pretrained import import_timm
    from hitfast.training.devices import choose_device, describe, why_no_gpu

    chosen = choose_device(device)
    facts = {"python": platform.python_version(), **{name: _version(name) for name in _PACKAGES}}
    facts |= {
        "extras": listed([extra for extra, module in _EXTRAS.items() if _is_installed(module)]) or "none",
        "torch's CUDA": torch.version.cuda or "none",
        **ops.build_info(),
        "device": f"{chosen}: {describe(chosen)}",
    }
    if not torch.cuda.is_available():
        facts["no GPU"] = why_no_gpu()
    for name, value in facts.items():
        print(f"{name:<14}{printable(value)}")

    diagnoses = ops.diagnose(chosen)
    table = Table("op", "path", "error", "check", "why not a kernel", box=None, pad_edge=False)
    for op, path, reason, error, ok in diagnoses:
        why = reason or ("PyTorch's own ops serve here" if path == "reference" else "")
        table.add_row(op, path, f"{error:.1e}", "ok" if ok else "FAILED", why)
    Console(markup=False, highlight=False, width=120).print("", table)
    if failed := [diagnosis.op for diagnosis in diagnoses if not diagnosis.ok]:
        raise InputError(
            f"these ops disagree with their references: {listed(failed)}; HITFAST_REFERENCE_ONLY=1 avoids all kernels"
        )
    import_timm()  # which evaluating needs, and training does not


def _is_installed(module: str) -> bool:
    return bool(find_spec(module.partition(".")[0]) and find_spec(module))


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"
