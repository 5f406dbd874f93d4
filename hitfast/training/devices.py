"""Choosing the device and the precision to compute in."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import nn

from hitfast.errors import InputError, listed

ModuleT = TypeVar("ModuleT", bound=nn.Module)


class OutOfMemory(InputError, torch.OutOfMemoryError):
    """With the remedy."""


def choose_device(name: str | torch.device | None) -> torch.device:
    """The named device if it exists. By default, the current CUDA device, or else the CPU."""
    choices = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if torch.backends.mps.is_available():
        choices.append("mps")
    wanted = str(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if str(name).isdecimal():  # a GPU's index, as in torch
        wanted = f"cuda:{name}"
    if wanted == "cuda" and torch.cuda.is_available():
        wanted = f"cuda:{torch.cuda.current_device()}"
    if wanted not in choices:
        cause = f" ({why_no_gpu()})" if wanted.startswith(("cuda", "gpu")) and not torch.cuda.is_available() else ""
        raise InputError(f"there is no device {wanted!r} here{cause}; choose from {listed(choices)}")
    return torch.device(wanted)


def why_no_gpu() -> str:
    if not torch.backends.cuda.is_built():
        return "this torch is built without CUDA"
    return "torch finds no GPU: check nvidia-smi and CUDA_VISIBLE_DEVICES"


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpu = f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads"
    return cpu if device.type == "cpu" else device.type


def choose_dtype(precision: str, device: torch.device) -> torch.dtype:
    """By default bfloat16 on the GPUs that have it in hardware, and float32 elsewhere."""
    has_bf16 = device.type == "cuda" and torch.cuda.get_device_properties(device).major >= 8
    return torch.bfloat16 if precision == "bf16" or (precision == "auto" and has_bf16) else torch.float32


@contextmanager
def out_of_memory_remedy(device: torch.device, remedy: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and "DefaultCPUAllocator" not in str(error):
            raise
        raise OutOfMemory(f"{device} is out of memory; {remedy}") from error


def placed(module: ModuleT, device: torch.device) -> ModuleT:
    """On `device` and channels-last, the layout in which convolutions are fastest on GPUs and CPUs alike."""
    return module.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
