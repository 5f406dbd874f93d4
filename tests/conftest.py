"""Fixtures that run one test body on a GPU and, without one, on a host build of the same CUDA sources."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import pytest
import torch
from hypothesis import HealthCheck, settings

from hitfast import ops
from hitfast.ops.launch import emulate_cuda
from tests.host_shim.build import DEVICES, host_kernels

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when Triton is imported

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

ON_GPU = pytest.param("cuda", marks=pytest.mark.gpu)


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def _strict_on_gpu(request: pytest.FixtureRequest) -> Iterator[None]:
    with ops.strict() if request.node.get_closest_marker("gpu") else nullcontext():
        yield


@pytest.fixture(autouse=True)
def _seeded() -> None:
    """So that no test's numbers depend on which ran before it."""
    torch.manual_seed(0)


@contextmanager
def kernels_on(backend: str) -> Iterator[torch.device]:
    """Strictly the kernels of "cuda", "cpu", "host" (an emulated H100) or another name in DEVICES."""
    native = backend in ("cuda", "cpu")
    with nullcontext() if native else emulate_cuda(host_kernels(), DEVICES.get(backend, 0)), ops.strict():
        yield torch.device(backend if native else "cpu")


@pytest.fixture(params=["host", ON_GPU])
def kernel_device(request: pytest.FixtureRequest) -> Iterator[torch.device]:
    """Where to put tensors so that ops run their GPU kernels, or fail. Parametrise indirectly for other backends."""
    with kernels_on(request.param) as device:
        yield device


def skip_without_triton(backend: str) -> None:
    pytest.importorskip("triton")
    if backend != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("Triton runs on a CPU only in its interpreter")


@pytest.fixture
def triton_device(kernel_device: torch.device) -> torch.device:
    skip_without_triton(kernel_device.type)
    return kernel_device
