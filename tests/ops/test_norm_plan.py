"""The choice of launch shape, for inputs far larger than the host could run."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.host_shim.build import DEVICES, host_kernels

SHARED_PER_MULTIPROCESSOR = {"h100": 228 * 1024, "a100": 164 * 1024, "rtx3060": 100 * 1024}


def plan(device, samples, channels, pixels, *, size=2, vector=8, operands=1, channels_last=True, per_sample=False):
    arguments = (samples, channels, pixels, size, vector, operands, channels_last, per_sample)
    return host_kernels().kernels["cuda_norm_plan"](DEVICES[device], 0, arguments)


@settings(max_examples=1000)
@given(
    device=st.sampled_from(sorted(SHARED_PER_MULTIPROCESSOR)),
    samples=st.integers(1, 100),
    columns=st.integers(1, 300),
    steps=st.integers(1, 5000) | st.integers(1, 2**22),
    size=st.sampled_from([2, 4]),
    operands=st.integers(1, 2),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_every_plan_covers_the_input_and_fits_the_device(device, samples, columns, steps, size, operands, flags):
    wide, channels_last, per_sample = flags
    vector = 16 // size if wide else 1
    channels, pixels = (columns * vector, steps) if channels_last else (columns, steps * vector)
    options = {"size": size, "vector": vector, "operands": operands, "channels_last": channels_last}
    chosen = plan(device, samples, channels, pixels, per_sample=per_sample, **options)
    assert chosen["groups"] * chosen["tile_channels"] >= channels
    assert chosen["chunks"] * chosen["chunk_steps"] >= steps
    assert chosen["items"] <= 32
    assert 2 * (chosen["shared_bytes"] + 1024) <= SHARED_PER_MULTIPROCESSOR[device]  # CUDA reserves 1 KB a block
    if chosen["launches"] == 1:
        assert not per_sample
        assert chosen["chunks"] <= (16 if device == "h100" else 1)


@pytest.mark.parametrize("operands", [1, 2])
@pytest.mark.parametrize("samples", [8, 48])
def test_a_residual_blocks_norm_is_one_launch_that_fills_the_chip(samples, operands):
    for device, multiprocessors in (("h100", 132), ("a100", 108)):
        chosen = plan(device, samples, 256, 32 * 32, operands=operands)
        assert chosen["launches"] == 1
        assert chosen["blocks"] >= 0.9 * multiprocessors


@pytest.mark.parametrize("device", sorted(SHARED_PER_MULTIPROCESSOR))
@pytest.mark.parametrize("channels_last", [True, False])
def test_one_large_image_fills_the_chip(device, channels_last):
    assert plan(device, 1, 64, 1024 * 1024, channels_last=channels_last)["blocks"] >= 3 * 132
