"""The one way into the compiled extension."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

try:
    _extension: ModuleType | None = import_module("hitfast._C")  # after torch, to share its OpenMP thread pool
    _import_problem = ""
except ImportError as error:
    _extension, _import_problem = None, f"the compiled extension did not load ({error})"


@dataclass
class _Emulation:
    module: ModuleType | None = None
    device: int = 0


emulation = _Emulation()


@contextmanager
def emulate_cuda(module: ModuleType, device: int = 0) -> Iterator[None]:
    """Treat CPU tensors as if on a GPU, and launch their kernels in `module`, a host build of the CUDA sources."""
    before = emulation.module, emulation.device
    emulation.module, emulation.device = module, device
    try:
        yield
    finally:
        emulation.module, emulation.device = before


def launch(kernel: str, x: Tensor, *arguments: Tensor | float | None) -> dict[str, int]:
    """Run an exported kernel on `x`'s device and that device's current stream, with `x` as its first argument.

    The binding checks every tensor's device, dtype, shape, strides and alignment before it uses a pointer.
    """
    if emulation.module is not None and x.is_cpu:
        return emulation.module.kernels["cuda_" + kernel](emulation.device, 0, (x, *arguments))
    if _extension is None:
        raise RuntimeError(_import_problem)
    if x.is_cpu:
        return _extension.kernels["cpu_" + kernel](0, 0, (x, *arguments))
    index = x.get_device()
    previous = torch._C._cuda_exchangeDevice(index)  # what torch.cuda.device and current_stream do, at less cost
    try:
        return _extension.kernels["cuda_" + kernel](index, torch._C._cuda_getCurrentRawStream(index), (x, *arguments))
    finally:
        torch._C._cuda_maybeExchangeDevice(previous)


def dense_image(image: Tensor) -> Tensor:
    """Channels-last with no gaps, and aligned for 16-byte accesses: any ordinary such tensor itself, or else a copy."""
    image = image.contiguous(memory_format=torch.channels_last)
    start = image.data_ptr() if type(image) is Tensor else image.storage_offset() * image.itemsize  # a fake has none
    return image.clone() if start % 16 else image


def on_cpu_kernels(x: Tensor) -> bool:
    """Whether `launch` would run a C++ kernel for `x`, and not a CUDA one."""
    return x.is_cpu and emulation.module is None


def on_gpu(x: Tensor) -> bool:
    """Whether `launch` would run a CUDA kernel for `x`."""
    return x.is_cuda or (x.is_cpu and emulation.module is not None)


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def extension_problem(device: torch.device) -> str:
    """Why the extension's kernels cannot run on `device`, or "" if they can."""
    if emulation.module is not None and device.type == "cpu":
        return emulation.module.describe("cuda_problem", emulation.device)
    if _extension is None or device.type != "cuda":
        return _import_problem
    with torch.cuda.device(device):
        problem = _extension.describe("cuda_problem", device.index)
    return "hitfast was built with HITFAST_CPU_ONLY=1" if problem is None else problem


def build_info() -> dict[str, str]:
    """What was compiled, as labelled lines for a report."""
    if _extension is None:
        return {"extension": _import_problem}
    return {
        "extension": str(_extension.__file__),
        "CUDA kernels": _extension.describe("cuda_build", 0) or "not built",
        "CPU kernels": _extension.describe("cpu_build", 0) or "not built",
    }
