"""What cannot be proved equal is left as written, and the report says why."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hitfast
from hitfast import ops
from hitfast.nn import InstanceNorm2d
from hitfast.nn.patching import steps
from tests.nn.hosts import Assigning, Resnet, SampleNorm, Skip, assert_same, inputs_for, stage, twins

GAIN = 2.0
CALLS = []


def named(name, base, forward):
    return type(name, (base,), {"forward": forward})


def standardised(x):
    return (x - x.mean((2, 3), keepdim=True)) / (x.var((2, 3), keepdim=True, unbiased=False) + 1e-5).sqrt()


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: standardised(x) * 1.0001,
        lambda self, x: x if x.size(2) > 32 else standardised(x),
        lambda self, x: x if len(x) == 8 else standardised(x),
        lambda self, x: x if float(x.shape[2] * x.shape[3]) / 2 >= 1e3 else standardised(x),
        lambda self, x: standardised(x).clamp(-50, 50),
        lambda self, x: standardised(x - x.detach() / 2),
        lambda self, x: (x - x.mean((2, 3), keepdim=True).detach()) / x.std((2, 3), keepdim=True),
        lambda self, x: standardised(x) if x.sum() < 1e6 else x,
        lambda self, x: standardised(x) + 1e-9 * torch.randn_like(x),
        lambda self, x: (x - x.mean((0, 2, 3), keepdim=True)) / x.std((0, 2, 3), keepdim=True),
        lambda self, x: x * torch.rsqrt(x.square().mean((2, 3), keepdim=True) + 1e-5),
    ],
)
def test_a_lookalike_of_a_norm_is_left(forward):
    model, patched = twins(partial(named("InstanceNorm2d", nn.InstanceNorm2d, forward), 3))
    assert assert_same(model, patched, [torch.randn(2, 3, 4, 5)], tolerance=0) == []


def test_the_genuine_article_is_taken_under_any_name():
    model, patched = twins(named("Whitener", nn.Module, lambda self, x: standardised(x)))
    assert assert_same(model, patched, [torch.randn(2, 3, 4, 5)]) == ["instance_norm"]


def remembering(self, x):
    self.last = self.body(x)
    return self.last


def appending(self, x):
    CALLS.append(x)
    return self.body(x)


def frozen(self, x):
    with torch.no_grad():
        gain = x.std()
    return self.body(x) * gain


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (remembering, "sets the attribute last"),
        (appending, "cannot be followed"),
        (frozen, "has a try or with block"),
        (lambda self, x: self.body(x) * random.choice([2]), "uses random"),
        (lambda self, x: self.body(x) + torch.randn(1), "uses torch.randn"),
        (lambda self, x: self.body(x) if x.size(2) > 4 else x, "branches"),
        (lambda self, x: self.body(x) * torch.is_autocast_enabled(), "uses torch.is_autocast_enabled"),
        (lambda self, x: self.body(F.relu(x, inplace=True)), "in place"),
    ],
)
def test_a_forward_that_does_more_than_compute_runs_itself_and_its_parts_are_fused(forward, reason):
    model, patched = twins(lambda: named("Host", Skip, forward)(*stage(3, 3)))
    CALLS.clear()
    report = hitfast.patch(patched)
    assert not CALLS
    assert not hasattr(patched, "last")
    assert [entry.path for entry in report.replaced] == ["body"]
    assert reason in report.left[0].detail
    assert assert_same(model, patched, inputs_for(model)) == ["instance_norm"]
    CALLS.clear()


def test_a_global_number_is_watched(monkeypatch):
    model, patched = twins(lambda: named("Host", Skip, lambda self, x: self.body(x) * GAIN)(*stage(3, 3)))
    assert_same(model, patched, inputs_for(model))
    monkeypatch.setitem(globals(), "GAIN", 3.0)
    assert_same(model, patched, inputs_for(model))


def test_a_hand_written_norm_is_examined_again_when_a_setting_changes():
    model, patched = twins(partial(SampleNorm, 3))
    x = torch.randn(2, 3, 4, 5)
    assert assert_same(model, patched, [x]) == ["sample_norm"]
    model.offset = patched.offset = 0.5
    assert assert_same(model, patched, [x]) == []


def test_a_group_norm_is_not_taken_for_what_it_equals_at_few_channels():
    def forward(self, x):
        return standardised(x.reshape(len(x), min(32, x.size(1)), -1, 1)).view_as(x)

    assert assert_same(*twins(named("Norm", nn.Module, forward)), [torch.randn(2, 64, 4, 5)], tolerance=0) == []


class ClassLevel(nn.Module):
    eps = 1e-4

    def forward(self, x):
        count = x.size(2) * x.size(3)
        x = x - (x.mean((2, 3), keepdim=True) if x.size(0) == 1 else x.sum((2, 3), keepdim=True) / count)
        return x / (x.square().sum((2, 3), keepdim=True) / float(count - 1) + self.eps).sqrt() * (GAIN / 2)


def test_a_norms_class_attributes_and_globals_are_watched(monkeypatch):
    model, patched = twins(ClassLevel)
    x = torch.randn(2, 3, 4, 5) / 30
    assert assert_same(model, patched, [x]) == ["instance_norm"]
    monkeypatch.setattr(ClassLevel, "eps", 1e-3)
    assert assert_same(model, patched, [x]) == ["instance_norm"]
    model.eps = patched.eps = 1e-2
    assert assert_same(model, patched, [x]) == ["instance_norm"]
    monkeypatch.setitem(globals(), "GAIN", 3.0)
    assert assert_same(model, patched, [x]) == []


def test_running_statistics_are_still_kept():
    model, patched = twins(lambda: nn.Sequential(*stage(3, 3), nn.InstanceNorm2d(3, track_running_stats=True)))
    assert hitfast.patch(patched).left == [("4", "InstanceNorm2d", "tracks running statistics")]
    (x,) = inputs_for(model)
    torch.testing.assert_close(patched(x), model(x))
    torch.testing.assert_close(patched.state_dict(), model.state_dict())
    assert patched[4].running_mean.any()


def test_a_wrong_fusion_is_caught_on_the_first_call(monkeypatch):
    model, patched = twins(lambda: nn.Sequential(*stage(3, 3)[:2], nn.Conv2d(3, 3, 1), *stage(3, 3)[2:]))
    monkeypatch.setattr(steps, "pad_image", lambda x, pad, _: F.pad(x, (pad,) * 4))
    with pytest.warns(ops.FallbackWarning, match="differs from its fused form"):
        assert_same(model, patched, inputs_for(model))


def test_a_wrong_gradient_is_caught_by_example_inputs(monkeypatch):
    model = Resnet()
    monkeypatch.setattr(steps._WithZeroGradients, "backward", lambda ctx, grad: (100 * grad, *[None] * len(ctx.unused)))
    with pytest.warns(ops.FallbackWarning, match="leaves the whole Resnet"):
        assert not hitfast.patch(model, inputs_for(model)).replaced
    assert type(model) is Resnet


def test_an_image_without_a_batch_axis():
    model, patched = twins(lambda: nn.Sequential(*stage(3, 3)))
    with pytest.warns(ops.FallbackWarning, match="4 axes"):
        assert assert_same(model, patched, [torch.randn(3, 6, 7)]) == []


def test_the_hosts_own_errors_come_through():
    model, patched = twins(Assigning)
    x = torch.randn(2, 8, 6, 6)
    with pytest.raises(AssertionError):
        patched.decoder(x)
    with pytest.raises(RuntimeError, match="channels"):
        patched(x)
    assert len(assert_same(model, patched, inputs_for(model))) == 6


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_the_report_names_runs_and_reasons():
    model = nn.Sequential(*stage(3, 3), nn.Dropout(), *stage(3, 3), nn.BatchNorm2d(3), InstanceNorm2d(3))
    model.append(torch.jit.script(nn.Tanh()))
    assert str(hitfast.patch(model)).splitlines() == [
        "Replaced:",
        "  [0:4]  Sequential             norms: 1, activations: 1, cancelled biases: 1",
        "  [5:9]  Sequential             norms: 1, activations: 1, cancelled biases: 1",
        "Left as written:",
        "  4      Dropout                draws random numbers",
        "  9      BatchNorm2d            is a batch norm",
        "  10     InstanceNorm2d         runs on the ops already",
        "  11     RecursiveScriptModule  has a hook, or a forward of its own instance",
    ]
    assert model(torch.randn(2, 3, 6, 6)).shape == (2, 3, 6, 6)


def test_wrong_arguments():
    with pytest.raises(TypeError, match="each network"):
        hitfast.patch({"generator": Resnet()})
    with pytest.raises(TypeError, match="example_inputs"):
        hitfast.patch(Resnet(), {"x": torch.zeros(1)})
