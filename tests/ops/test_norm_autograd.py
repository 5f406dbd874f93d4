"""The norm's kernels under the rest of PyTorch: autograd's corners, tracing, streams and graphs."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from hitfast import ops
from hitfast.ops.norm_reference import NormOptions
from tests.ops.norm_cases import ALL_KERNELS, LAYOUTS, backends, draw, results, styled

fused = partial(ops.adain, activation="leaky_relu", pad=1)
close = partial(assert_close, rtol=1e-4, atol=1e-4)


def plain(x, gamma, beta):
    return F.pad(
        F.leaky_relu(F.instance_norm(x) * gamma[..., None, None] + beta[..., None, None], 0.2), (1,) * 4, "reflect"
    )


@pytest.fixture
def inputs(kernel_device):
    torch.manual_seed(0)
    return [x.requires_grad_() for x in styled((2, 8, 6, 6), kernel_device, channels_last=True)]


def gradients(loss, inputs):
    return torch.autograd.grad(loss, inputs)


@ALL_KERNELS
def test_an_overwritten_output_and_an_expanded_gradient(inputs):
    close(gradients(fused(*inputs).mul_(3).sum(), inputs), gradients(plain(*inputs).sum() * 3, inputs))
    close(gradients(fused(*inputs).sum(), inputs), gradients(plain(*inputs).sum(), inputs))


@ALL_KERNELS
@pytest.mark.parametrize("index", range(3))
def test_only_one_input_needs_a_gradient(inputs, index):
    inputs = [x.detach().requires_grad_(i == index) for i, x in enumerate(inputs)]
    close(*(gradients(norm(*inputs).square().sum(), inputs[index]) for norm in (fused, plain)))


@ALL_KERNELS
def test_a_gradient_penalty(inputs):
    def penalty_gradients():
        x, gamma, beta = inputs
        # x also reaches the norm as its residual and through gamma.
        y = fused(x, gamma + x.mean((2, 3)), beta, residual=x)
        (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return gradients(slope.square().mean(), inputs)

    with pytest.raises(ops.FallbackError, match="create_graph"):
        penalty_gradients()
    with ops.strict(False):
        found = penalty_gradients()
    with ops.reference_only():
        close(found, penalty_gradients())


@ALL_KERNELS
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(inputs, reentrant):
    checkpoint(fused, *inputs, use_reentrant=reentrant).square().sum().backward()
    close([x.grad for x in inputs], gradients(plain(*inputs).square().sum(), inputs))


@ALL_KERNELS
def test_inference_mode_and_autocast(inputs):
    x, gamma, beta = inputs
    with torch.inference_mode(), torch.autocast(x.device.type, torch.bfloat16):
        whole, half = fused(x, gamma, beta), fused(x.bfloat16(), gamma, beta)
    close(whole, plain(*inputs))
    assert_close(half, whole.bfloat16(), rtol=0.05, atol=0.05)


@ALL_KERNELS
def test_what_no_kernel_covers_takes_the_reference(inputs):
    x, gamma, beta = inputs
    with ops.strict(False), ops.record_paths() as paths:
        close(fused(x.double(), gamma, beta), plain(x.double(), gamma, beta))
        empty = fused(x[:0], gamma[:0], beta[:0])
        close(torch.func.grad(lambda x: fused(x, gamma, beta).sum())(x), gradients(plain(*inputs).sum(), x)[0])
    assert empty.shape == (0, 8, 8, 8)
    assert not gradients(empty.sum(), x)[0].any()
    assert [step.path for step in paths] == ["reference"] * 3


@ALL_KERNELS
def test_batched_gradients(inputs):
    grads = draw(3, 2, 8, 8, 8, device=inputs[0].device)
    with ops.strict(False):
        close(*(torch.autograd.grad(norm(*inputs), inputs, grads, is_grads_batched=True) for norm in (fused, plain)))


@backends("cpu")
@LAYOUTS
def test_opcheck(kernel_device, channels_last):
    x, residual = draw(4, 8, 6, 6, device=kernel_device, channels_last=channels_last).chunk(2)
    gamma, beta = draw(4, 8, device=kernel_device), draw(8, device=kernel_device)
    tensors = [tensor.clone().requires_grad_() for tensor in (x, gamma, beta, residual)]
    options = NormOptions(slope=0.2, pad=1, styles=2)
    outcome = torch.library.opcheck(torch.ops.hitfast.norm, (*tensors, "adain", *options))
    y, statistics = torch.ops.hitfast.norm(x, gamma, beta, residual, "adain", *options)
    backward = (torch.randn_like(y), x, gamma, beta, statistics, [True, True, True], *options)
    assert {*outcome.values(), *torch.library.opcheck(torch.ops.hitfast.norm_backward, backward).values()} == {
        "SUCCESS"
    }


@ALL_KERNELS
@pytest.mark.parametrize("dynamic", [False, True])
def test_compile_as_one_graph(inputs, dynamic):
    torch.compiler.reset()
    ops.dispatch.OPS["adain"].verdicts.clear()  # so that the self-check runs in the middle of tracing
    compiled = torch.compile(lambda *tensors: fused(*tensors) * 2, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    grad = draw(2, 8, 8, 8, device=inputs[0].device)
    expected = results(lambda *tensors: plain(*tensors) * 2, inputs, grad)
    for switched_off, path in ((False, "cuda cpu"), (True, "reference")):
        with ops.reference_only(switched_off), ops.record_paths() as paths:
            close(results(compiled, inputs, grad), expected)
        assert paths[0].path in path.split()


@ALL_KERNELS
def test_export_keeps_the_kernel(inputs):
    class Model(torch.nn.Module):
        def forward(self, x, gamma, beta):
            return fused(x, gamma, beta)

    ops.dispatch.OPS["adain"].verdicts.clear()
    program = torch.export.export(Model(), tuple(inputs), dynamic_shapes=[{0: torch.export.Dim("batch")}] * 3)
    assert torch.ops.hitfast.norm.default in [node.target for node in program.graph.nodes]
    grad = draw(2, 8, 8, 8, device=inputs[0].device)
    close(results(program.module(), inputs, grad), results(plain, inputs, grad))


@pytest.mark.gpu
@pytest.mark.parametrize("norm", [ops.adain, ops.sample_norm])
def test_a_side_stream_of_the_last_device_and_a_cuda_graph(norm):
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    inputs = styled((2, 16, 64, 64), device, channels_last=True)
    grad = torch.randn_like(inputs[0])
    results(norm, inputs, grad)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device), torch.cuda.graph(graph, stream=torch.cuda.Stream(device)):
        captured = results(norm, inputs, grad)
    inputs[0].normal_()
    graph.replay()
    assert all(map(torch.equal, captured, results(norm, inputs, grad)))
