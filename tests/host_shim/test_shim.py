"""The shim is only worth trusting if broken kernels fail on it."""

import pytest
import torch

from hitfast.ops.launch import launch
from tests.conftest import kernels_on

# In the order of the enum in mistakes.cu.
MISTAKES = ["none", "no wait", "no block barrier", "no cluster barrier", "early exit", "overrun", "divergent", "greedy"]


def reverses(mistake: str, backend: str = "h100") -> bool:
    x, out = torch.arange(128.0), torch.zeros(128)
    with kernels_on(backend):
        launch("reverse", x, out, MISTAKES.index(mistake))
    return torch.equal(out, x.flip(0))


@pytest.mark.parametrize("mistake", MISTAKES[1:5])
def test_a_race_gives_a_wrong_answer(mistake):
    assert not reverses(mistake)
    assert reverses("none")


@pytest.mark.parametrize(
    ("mistake", "backend", "message"),
    [
        ("overrun", "h100", "past the shared memory"),
        ("divergent", "h100", "deadlock"),
        ("greedy", "h100", "too much shared memory"),
        ("none", "a100", "invalid cluster size"),
    ],
)
def test_a_fault_is_an_error_and_the_next_launch_works(mistake, backend, message):
    with pytest.raises(RuntimeError, match=message):
        reverses(mistake, backend)
    assert reverses("none")
