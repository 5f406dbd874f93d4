"""All that a host may do with its model still works."""

import copy
import gc
import io
import random
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm

import hitfast
from hitfast import ops
from tests.nn.hosts import HOSTS, Assigning, Resnet, Skip, Styled, assert_same, inputs_for, results, stage, twins


@pytest.mark.parametrize("host", HOSTS)
def test_the_model_looks_the_same_and_unpatch_restores_it(host):
    def looks():
        names = [(name, id(part), type(part).__name__) for name, part in model.named_modules()]
        return names, repr(model), list(model.state_dict()), [(id(x), x.stride()) for x in model.parameters()]

    model = host()
    before, kinds, attributes = looks(), [type(x) for x in model.modules()], [set(vars(x)) for x in model.modules()]
    for _ in range(2):
        assert hitfast.patch(model).replaced
        model(*inputs_for(model))
    assert looks() == before
    assert all(map(isinstance, model.modules(), kinds))
    hitfast.unpatch(model)
    assert [type(x) for x in model.modules()] == kinds
    assert [set(vars(x)) for x in model.modules()] == attributes


def test_another_instance_is_not_touched():
    model, _ = twins(Resnet)
    assert assert_same(model, model, inputs_for(model)) == []


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.assigning = 0, Assigning()
        self.stateful = nn.Sequential(spectral_norm(nn.Conv2d(3, 3, 1)), nn.BatchNorm2d(3), nn.Dropout())

    def forward(self, x):
        self.calls += 1
        return self.assigning(self.stateful(x)) * random.random()


def test_patching_leaves_no_trace_even_with_example_inputs():
    model, x = Restless(), torch.randn(2, 3, 12, 12)
    state, rng, python_rng = copy.deepcopy(model.state_dict()), torch.get_rng_state(), random.getstate()
    assert hitfast.patch(model, x).replaced
    assert torch.equal(torch.get_rng_state(), rng)
    assert (random.getstate(), model.calls) == (python_rng, 0)
    assert all(x.grad is None for x in model.parameters())
    torch.testing.assert_close(copy.deepcopy(model).state_dict(), state, rtol=0, atol=0)


def test_the_first_call_draws_no_random_numbers():
    _, patched = twins(Styled)
    inputs, rng = inputs_for(patched), torch.get_rng_state()
    patched(*inputs)
    assert torch.equal(torch.get_rng_state(), rng)


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_is_patched_and_has_its_own_weights(duplicate):
    model, patched = twins(Styled)
    patched(*inputs_for(model))
    other = duplicate(patched)
    for x in patched.parameters():
        x.data.zero_()
    assert len(assert_same(model, other, inputs_for(model))) == 5


def test_a_replica_of_data_parallel_uses_its_own_tensors():
    def replica(module, source):
        made = module._replicate_for_data_parallel()
        made._former_parameters = {}
        for name, x in source._parameters.items():
            if x is None:
                made._parameters[name] = None
            else:
                made._former_parameters[name] = vars(made)[name] = x * 1
        made._modules = {name: replica(child, source._modules[name]) for name, child in module._modules.items()}
        return made

    (_, patched), other = twins(Assigning), Assigning()
    inputs = inputs_for(other)
    for _ in range(2):
        with ops.record_paths() as taken:
            torch.testing.assert_close(replica(patched, other)(*inputs), other(*inputs), rtol=1e-4, atol=1e-4)
    assert len(taken) == 6


def test_ddp_gets_a_gradient_for_every_parameter(tmp_path):
    model, patched = twins(Resnet)
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        wrapped, inputs = nn.parallel.DistributedDataParallel(patched), inputs_for(model)
        for each in (wrapped, wrapped, model, model):  # a second pass fails if the first missed a parameter
            each(*inputs).square().mean().backward()
    finally:
        torch.distributed.destroy_process_group()
    for mine, theirs in zip(patched.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(mine.grad, theirs.grad, rtol=1e-3, atol=1e-5)
    assert not patched.layers[1].bias.grad.any()


def test_the_first_call_under_autocast_loses_no_gradient():
    _, patched = twins(Styled)
    with torch.autocast("cpu", torch.bfloat16):
        y = patched(*inputs_for(patched))
    y.sum().backward()
    assert all(x.grad is not None for x in patched.parameters())


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_outputs_and_gradients_can_be_viewed(kernel_device, layout):
    model, patched = twins(lambda: nn.Sequential(*stage(3, 8), *stage(8, 8)[:3]), kernel_device)
    x = inputs_for(model)[0].contiguous(memory_format=layout).requires_grad_()
    y = patched(x)
    assert y.stride() == model(x).stride()
    leaves = [x, *patched.parameters()]
    gradients = torch.autograd.grad(y.view(2, -1).mul_(2).square().sum(), leaves)
    assert [gradient.stride() for gradient in gradients] == [leaf.stride() for leaf in leaves]


def test_layers_tapped_by_index_or_run_as_a_slice():
    model, patched = twins(Resnet)
    inputs = inputs_for(model)
    assert len(assert_same(model, patched, inputs, taps=[0, 1, 2, 5, 9, 15])) == 9
    assert assert_same(model.layers[:9], patched.layers[:9], inputs)


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook"])
@pytest.mark.parametrize("path", ["", "layers.5", "layers.9.body.1", "layers.9.body.6"])
def test_a_hook_fires_once_a_call_whenever_it_is_added(kind, path):
    model, patched = twins(Resnet)
    inputs, seen = inputs_for(model), []
    patched(*inputs)
    for each in (model, patched):
        handle = getattr(each.get_submodule(path), f"register_{kind}")(
            lambda *args: seen.append(args[-1][0].detach().clone())
        )
        results(each, inputs)
    assert len(seen) == 2
    torch.testing.assert_close(*seen, rtol=1e-3, atol=1e-3)
    handle.remove()
    results(patched, inputs)
    assert len(seen) == 2


def test_a_global_hook_sees_every_layer():
    model, patched = twins(Resnet)
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(type(module).__name__)):
        for each in (model, patched):
            each(*inputs_for(model))
    assert seen[: len(seen) // 2] == seen[len(seen) // 2 :]


@pytest.mark.parametrize(
    "change",
    [
        lambda layers: setattr(layers[2], "eps", 0.5),
        lambda layers: setattr(layers[5], "padding", (2, 2)),
        lambda layers: setattr(layers[15], "bias", None),
        lambda layers: setattr(layers[15], "weight", nn.Parameter(torch.randn(3, 4, 3, 3))),
        lambda layers: setattr(layers[3], "forward", torch.sin),
        lambda layers: layers.__setitem__(3, nn.SiLU()),
        lambda layers: layers[8].body.append(nn.Sigmoid()),
        lambda layers: spectral_norm(layers[5]).eval(),
        lambda layers: layers.load_state_dict(Resnet().layers.state_dict(), assign=True),
    ],
)
def test_a_later_change_to_the_model_takes_effect(change):
    model, patched = twins(Resnet)
    inputs = inputs_for(model)
    before = patched(*inputs)
    for each in (model, patched):
        torch.manual_seed(2)
        change(each.layers)
    assert len(assert_same(model, patched, inputs)) == 9
    assert not torch.equal(patched(*inputs), before)


def test_a_setting_that_keeps_changing_is_not_traced_again_until_it_settles():
    class Fading(Skip):
        share = 1.0

        def forward(self, x):
            return x + self.share * self.body(x)

    model, patched = twins(lambda: Fading(*stage(3, 3)))
    for step in range(20):
        model.share = patched.share = step / 20
        assert assert_same(model, patched, inputs_for(model)) == ["instance_norm"]
    assert len(patched._hitfast_plans.made[0]) < 20
    for _ in range(64):
        patched(*inputs_for(model))
    assert any(plan.run for _, plan in patched._hitfast_plans.made[0] if 19 / 20 in plan.watch.values())


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    model, patched = twins(Resnet)
    (x,) = inputs_for(model)
    torch.utils.checkpoint.checkpoint(patched, x.requires_grad_(), use_reentrant=reentrant).sum().backward()
    torch.testing.assert_close(x.grad, torch.autograd.grad(model(x).sum(), x)[0], rtol=1e-3, atol=1e-3)


def test_inference_mode_tracers_and_an_empty_batch():
    model, patched = twins(lambda: Skip(*stage(3, 3)))
    (x,) = inputs_for(model)
    with torch.inference_mode():
        torch.testing.assert_close(patched(x), model(x))
    for variant in (
        patched,
        torch.compile(patched, fullgraph=True, backend="eager"),
        torch.export.export(patched, (x,)).module(),
        lambda x: torch.func.vmap(patched)(x[:, None])[:, 0],
        lambda x: torch.func.functional_call(patched, dict(model.named_parameters()), (x,)),
    ):
        torch.testing.assert_close(variant(x), model(x))
    assert patched(x[:0]).shape == (0, *x.shape[1:])


def test_a_model_is_freed_without_the_garbage_collector():
    _, patched = twins(Styled)
    patched(*inputs_for(patched))
    gc.collect()
    weight = weakref.ref(patched.read.weight)
    del patched
    assert weight() is None
