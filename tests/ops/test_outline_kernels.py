"""The shape transformer's kernels. In float16 their rounding is small enough to show any wrong term."""

import copy
from functools import partial

import numpy as np
import pytest
import torch

from hitfast import ops
from hitfast.objects.shape.outline_settings import OutlineSettings
from hitfast.objects.shape.outline_step import OutlineStep
from hitfast.ops import dispatch
from hitfast.ops.linear_tapes import sample_weights, weight_gradients
from hitfast.ops.outline_losses import HIDDEN, critic_loss, mean_distance
from hitfast.ops.selfcheck import relative_error
from hitfast.ops.transformer import decode_points, encode_points
from hitfast.training.overlap import overlapped
from tests.objects import launch_counts
from tests.ops import operator_contract as contract
from tests.training.recorded_graph import RecordedGraph, Stream, pretend_cuda

HALF = torch.float16


@pytest.fixture
def device(triton_device, monkeypatch):
    """Triton's interpreter keeps bfloat16 as integers, multiplies those, and truncates where a GPU rounds."""
    if triton_device.type == "cpu":
        from triton.language import bfloat16, float32
        from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

        dot, cast = InterpreterBuilder.create_dot, InterpreterBuilder.cast_impl

        def converted(builder, x, wanted):
            if (x.dtype.scalar, wanted.scalar) == (float32, bfloat16):
                return TensorHandle(torch.tensor(x.data).bfloat16().view(torch.uint16).numpy(), bfloat16)
            if (x.dtype.scalar, wanted.scalar) == (bfloat16, float32):
                return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), float32)
            return cast(builder, x, wanted)

        def product(builder, a, b, *rest):
            return dot(builder, converted(builder, a, float32), converted(builder, b, float32), *rest)

        monkeypatch.setattr(InterpreterBuilder, "cast_impl", converted)
        monkeypatch.setattr(InterpreterBuilder, "create_dot", product)
    return triton_device


def assert_near_float64(call, inputs, device, bound):
    with ops.reference_only():
        exact = contract.results(call, contract.in_float64(inputs))
    with ops.record_paths() as taken, contract.deterministic_algorithms():  # which fills new tensors with NaN
        found = contract.results(call, [x.to(device) for x in inputs])
    assert taken[-1].path == "triton"
    for index, (mine, wanted) in enumerate(zip(found, exact, strict=True)):
        assert mine.shape == wanted.shape
        assert relative_error(mine, wanted) < bound, f"result {index}"


def block_weights(width, count):
    shapes = [(3 * width, width), (width, width), (2 * width, width), (width, 2 * width)]
    return sample_weights(contract.seeded(), count * shapes, range(2, 4 * count, 4))


@pytest.mark.parametrize("name", ["shape_transformer", "outline_losses"])
def test_the_self_checks_pass_in_bfloat16_with_room_to_spare(device, monkeypatch, name):
    accuracies, measure = [], dispatch.measure
    monkeypatch.setattr(dispatch, "measure", lambda *given: accuracies.append(measure(*given)) or accuracies[-1])
    dispatch.OPS[name].verdicts.clear()
    assert dispatch.OPS[name].verdict(torch.empty(0, device=device).device).path == "triton"
    assert 1e-3 < accuracies[0].error < 0.015


@pytest.mark.parametrize(("points", "width", "blocks"), [(32, 64, 2), (16, 32, 1)])
def test_the_encoder_and_the_decoder(device, points, width, blocks):
    draw = partial(torch.randn, generator=contract.seeded())
    places, blanked, weights = draw(3, points, 2), draw(3, points, 1) > 0.5, block_weights(width, blocks)

    def encode(*weights):
        return encode_points(places.to(weights[0]), blanked.to(weights[0].device), weights[:4], weights[4:], HALF)

    def decode(tokens, *weights):
        return decode_points(tokens, weights[:2], weights[2:], HALF)

    assert_near_float64(encode, [draw(width, 2), draw(width), draw(width), draw(points, width), *weights], device, 3e-3)
    assert_near_float64(
        decode, [draw(width, 3, points).permute(1, 2, 0), draw(2, width), draw(2), *weights], device, 3e-3
    )


@pytest.mark.parametrize("rows", [1, 600])
def test_weight_gradients_of_ragged_layers(device, rows):
    sizes = (2, 64), (24, 130), (72, 8)
    inputs, gradients = ([torch.randn(rows, size[i]).to(device, HALF) for size in sizes] for i in (0, 1))
    with contract.deterministic_algorithms():
        found = weight_gradients(inputs, gradients)
    pairs = zip(contract.in_float64(inputs), contract.in_float64(gradients), strict=True)
    contract.assert_close(found, [part for x, dy in pairs for part in (dy.T @ x, dy.sum(0))])


@pytest.mark.parametrize(("rows", "inputs", "count", "real"), [(21, 24, 3, None), (40, 128, 17, 13), (1, 1, 2, 1)])
def test_the_critics_losses(device, rows, inputs, count, real):
    weights = sample_weights(contract.seeded(), [(HIDDEN, inputs), (HIDDEN, HIDDEN), (count, HIDDEN)], [0, 1])
    classes = torch.eye(count)[torch.randint(count, (rows,), generator=contract.seeded())]

    def call(x, *weights):
        return critic_loss(x, classes.to(x), weights, 64.0, HALF, real=real)

    assert_near_float64(call, [torch.randn(rows, inputs, generator=contract.seeded(2)), *weights], device, 3e-3)


@pytest.mark.parametrize("squared", [False, True])
@pytest.mark.parametrize("count", [3, 70])
def test_distances(device, count, squared):
    x, target = torch.randn(2, count, 32, 2, generator=contract.seeded())
    x[0] = target[0]
    assert_near_float64(lambda x: mean_distance(x, target.to(x), 0.3, HALF, squared=squared), [x], device, 1e-5)
    x[1, 2, 0] = torch.nan  # which Adam must get to see
    call = partial(mean_distance, target=target.to(device), scale=1.0, dtype=HALF, squared=squared)
    assert all(result.isnan().any() for result in contract.results(call, [x.to(device)]))


def test_an_update_on_the_kernels_follows_the_reference_also_as_a_graph_with_branches(device, monkeypatch):
    settings = OutlineSettings(16, 32, 1, outline_updates=1, outline_batch_size=2, outline_lr=0)

    def gradients(dtype, replayed=False):
        """Adam's first moments, after one update that moves nothing."""
        torch.manual_seed(0)
        network, by_class, rng = settings.transformer(2), torch.randn(2, 3, 16, 2), torch.Generator(device)
        blocks = [*network.encoder.parameters(), *network.decoder.parameters()]
        torch.nn.utils.vector_to_parameters(torch.cat([x.ravel() for x in block_weights(32, 2)]), blocks)
        step = OutlineStep(settings, network.to(device), list(by_class), rng, dtype)
        state, drawn = torch.nn.ModuleDict(step.state), rng.get_state()
        before = copy.deepcopy(state.state_dict())
        if replayed:
            pretend_cuda(monkeypatch)
            with RecordedGraph() as graph, overlapped([Stream() for _ in range(8)]):
                step()
            state.load_state_dict(before)
            rng.set_state(drawn)
        graph.replay() if replayed else step()
        return {name: x for name, x in state.state_dict().items() if name.endswith("exp_avg")}

    exact, found = gradients(torch.float32), gradients(HALF)
    errors = {name: relative_error(found[name], exact[name].double()) for name in exact}
    assert min(errors.values()) > 1e-5
    assert max(errors.values()) < 0.004, errors
    if device.type == "cpu":
        torch.testing.assert_close(gradients(HALF, replayed=True), found, rtol=0, atol=0)


def test_an_update_takes_few_launches():
    pytest.importorskip("triton")
    launches = launch_counts.of_hitfast(OutlineSettings(outline_updates=2, outline_batch_size=32))
    assert launches.counts["shape_transformer.default"] == 4
    assert launches.counts.total() <= 2 * 110
    assert launches.chain <= 2 * 40


def test_other_sizes_and_float32_take_the_reference(device):
    tokens, *weights = (
        x.to(device) for x in (torch.randn(2, 20, 32), torch.ones(2, 32), torch.ones(2), *block_weights(32, 1))
    )
    with ops.record_paths() as taken:
        decode_points(tokens[:, :16], weights[:2], weights[2:], torch.float32)
    assert not taken
    with pytest.raises(ops.FallbackError, match="16 or 32 points"):
        decode_points(tokens, weights[:2], weights[2:], HALF)
