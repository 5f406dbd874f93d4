"""What the loss ops and the grouped convolution must all do, written once."""

from collections.abc import Callable, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from hitfast import ops
from hitfast.ops.selfcheck import relative_error

# A result that is computed in float32 and rounded once.
ROUNDING = {torch.float32: 1e-5, torch.float16: 6e-4, torch.bfloat16: 5e-3}
FLOAT_DTYPES = list(ROUNDING)


@contextmanager
def deterministic_algorithms():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def seeded(seed: int = 0) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def leaves(inputs: Sequence[Tensor]) -> list[Tensor]:
    return [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]


def in_float64(inputs: Sequence[Tensor]) -> list[Tensor]:
    return [x.cpu().double() if x.is_floating_point() else x.cpu() for x in inputs]


def results(call: Callable[..., Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """The output and every float input's gradient, under an upstream gradient that is exact in all dtypes."""
    inputs = leaves(inputs)
    out = call(*inputs)
    upstream = (torch.randint(-4, 4, out.shape, generator=seeded(1)) + 0.5).to(out)
    return [out.detach(), *torch.autograd.grad(out, [x for x in inputs if x.requires_grad], upstream)]


def assert_close(found: Sequence[Tensor], exact: Sequence[Tensor], slack: float = 1.0) -> None:
    for index, (mine, wanted) in enumerate(zip(found, exact, strict=True)):
        assert mine.shape == wanted.shape
        assert relative_error(mine, wanted) <= slack * ROUNDING[mine.dtype], f"result {index}"


def assert_matches_float64(call: Callable[..., Tensor], inputs: Sequence[Tensor], slack: float = 1.0) -> None:
    with ops.reference_only():
        exact = results(call, in_float64(inputs))
    assert_close(results(call, inputs), exact, slack)


def assert_as_accurate_as_pytorch(call: Callable[..., Tensor], inputs: Sequence[Tensor]) -> None:
    with ops.reference_only():
        exact, plain = results(call, in_float64(inputs)), results(call, inputs)
    for mine, theirs, wanted in zip(results(call, inputs), plain, exact, strict=True):
        luck = 2 * torch.finfo(mine.dtype).eps if mine.numel() == 1 else 0  # one number can round well by chance
        assert relative_error(mine, wanted) <= max(2 * relative_error(theirs, wanted), luck)


def assert_second_derivatives(call: Callable[..., Tensor], inputs: Sequence[Tensor], slack: float = 1.0) -> None:
    """A gradient penalty, as in R1, through the kernel's forward."""

    def penalty(*inputs: Tensor) -> Tensor:
        gradients = torch.autograd.grad(call(*inputs).square().sum(), inputs[0], create_graph=True)
        return gradients[0].square().mean()

    # Deterministic, so that no timing sends the forward pass to cuDNN.
    with ops.strict(False), torch.backends.cudnn.flags(True, deterministic=True), ops.record_paths() as taken:
        assert_matches_float64(penalty, inputs, slack)
    assert {"cuda", "triton", "cpu"} & {step.path for step in taken}


def assert_same_under_torch_features(call: Callable[..., Tensor], inputs: Sequence[Tensor]) -> None:
    """Bit for bit: a second run, the compiler, checkpointing, an output modified in place, export, inference_mode."""

    class Module(torch.nn.Module):
        def forward(self, *inputs: Tensor) -> Tensor:
            return call(*inputs)

    expected = results(call, inputs)
    torch.compiler.reset()
    for variant in (
        call,
        torch.compile(call, fullgraph=True, backend="aot_eager"),
        torch.compile(call, fullgraph=True, backend="aot_eager", dynamic=True),
        lambda *inputs: torch.utils.checkpoint.checkpoint(call, *inputs, use_reentrant=False),
        lambda *inputs: call(*inputs).mul_(1),
    ):
        torch.testing.assert_close(results(variant, inputs), expected, rtol=0, atol=0)
    assert torch.equal(torch.export.export(Module(), tuple(inputs)).module()(*inputs), expected[0])
    with torch.inference_mode():
        assert torch.equal(call(*inputs), expected[0])


def assert_replays_in_a_graph(call: Callable[..., Tensor], inputs: Sequence[Tensor]) -> None:
    """Forward and backward are captured, which rules out any sync or host copy, and follow new input values."""
    inputs = leaves([x.clone() for x in inputs])
    floats = [x for x in inputs if x.requires_grad]

    def step() -> list[Tensor]:
        out = call(*inputs)
        return [out.detach(), *torch.autograd.grad(out.sum(), floats)]

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step()
    floats[0].detach().mul_(0.5)
    graph.replay()
    torch.testing.assert_close(replayed, step(), rtol=0, atol=0)
