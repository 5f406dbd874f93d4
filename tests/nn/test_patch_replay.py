"""A replayed call cannot be told from one that ran. Without a GPU, recorded ops stand in for a CUDA graph."""

import copy
import weakref
from unittest.mock import Mock

import pytest
import torch

import hitfast
from hitfast import ops
from hitfast.nn.patching import replay
from tests.conftest import ON_GPU
from tests.nn.hosts import HOSTS, Resnet, Styled, inputs_for, twins
from tests.training.recorded_graph import pretend_cuda


@pytest.fixture(params=["cpu", ON_GPU])
def device(request, monkeypatch):
    monkeypatch.setattr(replay, "WARM_CALLS", 1)
    monkeypatch.setattr(replay, "_gpu_waits", lambda *_: True)
    monkeypatch.setattr(replay, "_has_room", lambda _: True)
    if request.param == "cpu":
        monkeypatch.setattr(replay.Replayer, "serves", staticmethod(lambda _: True))
        pretend_cuda(monkeypatch)
    return request.param


def captures(model):
    owners = [module._hitfast_plans for module in model.modules() if hasattr(module, "_hitfast_plans")]
    plans = [plan for owner in owners for made in owner.made.values() for _, plan in made]
    return sum(getattr(plan.run, "captures", 0) for plan in plans)


def assert_replay_is_invisible(host, device, job):
    """`job` yields tensors. Returns the number of captures."""
    plain, replayed = twins(host, device)
    hitfast.patch(plain, cuda_graphs=False)
    found = []
    for model in (plain, replayed):
        torch.manual_seed(1)
        found.append([x for _ in range(4) for x in job(model)])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)
    assert captures(plain) == 0
    return captures(replayed)


def gradients(model):
    return [x.grad for x in model.parameters() if x.requires_grad]


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("autocast", [False, True])
def test_training_with_two_calls_in_flight(device, host, autocast):
    def step(model):
        x, *rest = inputs_for(model)
        model.zero_grad()
        with torch.autocast(device, torch.bfloat16, autocast, cache_enabled=False):
            there = model(x.requires_grad_(), *rest)
            back = model(there.float(), *rest)
        (back - x).square().mean().backward()
        torch.optim.SGD(model.parameters(), 0.01).step()
        return [there, back, x.grad, *gradients(model)]

    assert assert_replay_is_invisible(host, device, step) in ((4,) if host is HOSTS[1] and device == "cuda" else (2,))


def test_gradients_accumulate_and_results_outlive_the_next_call(device):
    def step(model):
        y = model(*inputs_for(model))
        y.mul_(2).square().mean().backward()
        return [y, *(x.clone() for x in gradients(model))]

    assert assert_replay_is_invisible(Styled, device, step) == 1


def test_a_retained_graph_and_a_gradient_penalty(device):
    def step(model):
        x, style = inputs_for(model)
        y = model(x.requires_grad_(), style)
        (first,) = torch.autograd.grad(y.square().sum(), x, retain_graph=True)
        model(-x, style)  # takes over the recording
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        model.zero_grad()
        (slope.square().mean() + y.mean()).backward()
        return [first, slope, *gradients(model)]

    with ops.strict(False):
        assert assert_replay_is_invisible(Styled, device, step)


def test_modes_shapes_and_frozen_weights_each_get_their_own_recording(device):
    def step(model):
        for mode, batch in ((torch.no_grad, 1), (torch.inference_mode, 1), (torch.no_grad, 2)):
            with mode():
                y = model(*inputs_for(model, batch))
            yield y
        for frozen in (False, True):
            x, style = inputs_for(model.requires_grad_(not frozen))
            yield torch.autograd.grad(model(x.requires_grad_(), style).square().sum(), x)[0]

    assert assert_replay_is_invisible(Styled, device, step) == 4


def test_weights_whose_memory_is_swapped(device):
    def step(model):
        for x in model.parameters():
            x.data = x.data * 1.1
        with torch.no_grad():
            return [model(*inputs_for(model)) for _ in range(3)]

    assert assert_replay_is_invisible(Resnet, device, step) == 4


def test_weights_that_move_between_the_two_passes(device):
    def step(model):
        x, style = inputs_for(model)
        y, scale = model(x.requires_grad_(), style), model.write[0].weight
        if captures(model):
            old, scale.data = scale.data, scale.data.clone()
            old.zero_()
        return torch.autograd.grad(y.square().sum(), x)

    assert assert_replay_is_invisible(Styled, device, step)


def test_checkpointing_runs_the_ops_themselves(device):
    def step(model):
        (x,) = inputs_for(model)
        y = torch.utils.checkpoint.checkpoint(model, x.requires_grad_(), use_reentrant=False)
        return torch.autograd.grad(y.square().sum(), x)

    assert assert_replay_is_invisible(Resnet, device, step) == 0


def test_a_kept_loss_does_not_keep_its_input(device):
    _, model = twins(Resnet, device)
    for _ in range(3):
        x = inputs_for(model)[0]
        loss, alive = model(x).sum(), weakref.ref(x)
        loss.backward()
    del x
    assert (captures(model), alive()) == (1, None)


def test_misuse_is_still_an_error_and_moving_the_model_drops_its_graphs(device):
    _, model = twins(Resnet, device)
    inputs = inputs_for(model)
    for _ in range(3):
        loss = model(*inputs).sum()
        loss.backward()
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()
    loss = model(*inputs).sum()
    torch.optim.SGD(model.parameters(), 0.1).step()
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
    assert (captures(model), captures(copy.deepcopy(model)), captures(model.cpu())) == (1, 0, 0)


def test_a_capture_that_does_not_fit_is_tried_once_and_the_calls_go_on(device, monkeypatch):
    def step(model):
        (x,) = inputs_for(model)
        return torch.autograd.grad(model(x.requires_grad_()).square().sum(), x)

    monkeypatch.setattr(replay, "capture", capture := Mock(side_effect=torch.OutOfMemoryError))
    with pytest.warns(ops.FallbackWarning, match="without a CUDA graph"):
        assert assert_replay_is_invisible(Resnet, device, step) == 0
    capture.assert_called_once()


@pytest.mark.gpu
def test_the_hosts_own_cuda_graph():
    _, model = twins(Resnet, "cuda")
    (x,) = inputs_for(model)
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        for _ in range(replay.WARM_CALLS + 2):
            model(x)
        with torch.cuda.graph(graph):
            y = model(x)
        x.mul_(-1)
        graph.replay()
        torch.testing.assert_close(y, model(x))
