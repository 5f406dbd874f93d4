"""Small networks in the conventions of other codebases, and comparing one with its patched copy."""

import copy
import math

import torch
import torch.nn.functional as F
from torch import nn

import hitfast
from hitfast import ops
from hitfast.ops.selfcheck import relative_error

STYLE = 5


class Skip(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.body = nn.Sequential(*layers)

    def forward(self, x):
        return x + self.body(x)


def stage(inputs, outputs, side=3, stride=1, pad=nn.ReflectionPad2d):
    return [pad(side // 2), nn.Conv2d(inputs, outputs, side, stride), nn.InstanceNorm2d(outputs), nn.ReLU(True)]


class Resnet(nn.Module):
    """One long Sequential, as in CycleGAN. `taps` collects layers' outputs by index, as CUT does."""

    def __init__(self, pad=nn.ReflectionPad2d, dropout=False):
        super().__init__()
        middle = [nn.Dropout(0.5)] if dropout else []
        blocks = [Skip(*stage(8, 8, pad=pad), *middle, *stage(8, 8, pad=pad)[:3]) for _ in range(3)]
        up = nn.ConvTranspose2d(8, 4, 3, 2, 1, 1), nn.InstanceNorm2d(4, affine=True), nn.ReLU(True)
        self.layers = nn.Sequential(
            *stage(3, 4, 7), *stage(4, 8, 3, 2, nn.ZeroPad2d), *blocks, *up, *stage(4, 3, 7)[:2], nn.Tanh()
        )

    def forward(self, x, taps=()):
        if not taps:
            return self.layers(x)
        seen = []
        for index, layer in enumerate(self.layers):
            x = layer(x)
            if index in taps:
                seen.append(x)
        return torch.cat([y.view(len(y), -1) for y in seen], 1)


class AssignedNorm(nn.Module):
    """MUNIT's AdaIN: the host finds it by its class name, and assigns a flat scale and shift."""

    def __init__(self, channels):
        super().__init__()
        self.num_features, self.eps = channels, 1e-5
        self.weight = self.bias = None
        self.register_buffer("running_mean", torch.zeros(channels))

    def forward(self, x):
        assert self.weight is not None
        folded = x.contiguous().view(1, -1, *x.shape[2:])
        return F.batch_norm(folded, None, None, self.weight, self.bias, True, 0.0, self.eps).view_as(x)


class SampleNorm(nn.Module):
    """MUNIT's layer norm by default. It fails on channels-last."""

    def __init__(self, channels, *, per_sample=True, unbiased=True, outside=True, offset=0, eps=1e-5):
        super().__init__()
        self.per_sample, self.unbiased, self.outside, self.offset, self.eps = per_sample, unbiased, outside, offset, eps
        self.shift, self.scale = nn.Parameter(torch.randn(channels)), nn.Parameter(torch.rand(channels) + 0.5)

    def forward(self, x):
        rows = x.view(x.size(0), 1 if self.per_sample else x.size(1), -1)
        var = rows.var(2, keepdim=True, unbiased=self.unbiased)
        rows = (rows - rows.mean(2, keepdim=True)) / (
            var.sqrt() + self.eps if self.outside else (var + self.eps) ** 0.5
        )
        across = [-1] + [1] * (x.dim() - 2)
        return rows.view_as(x) * (self.offset + self.scale.view(across)) + self.shift.view(across)


class Unit(nn.Module):
    def __init__(self, inputs, outputs, side, norm=None, activation=nn.ReLU):
        super().__init__()
        self.pad, self.conv = nn.ReflectionPad2d(side // 2), nn.Conv2d(inputs, outputs, side)
        self.norm, self.activation = norm and norm(outputs), activation and activation()

    def forward(self, x):
        x = self.conv(self.pad(x))
        for layer in (self.norm, self.activation):
            if layer:
                x = layer(x)
        return x


class SkipInPlace(Skip):
    def forward(self, x):
        y = self.body(x)
        y += x
        return y


class Assigning(nn.Module):
    """As MUNIT."""

    def __init__(self):
        super().__init__()
        self.style = nn.Sequential(Unit(3, 4, 7), Unit(4, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Conv2d(4, 64, 1))
        self.content = nn.Sequential(Unit(3, 8, 3, nn.InstanceNorm2d), nn.AvgPool2d(2))
        blocks = [SkipInPlace(Unit(8, 8, 3, AssignedNorm), Unit(8, 8, 3, AssignedNorm, None)) for _ in range(2)]
        up = nn.Upsample(scale_factor=2), Unit(8, 4, 5, SampleNorm)
        self.decoder = nn.Sequential(*blocks, *up, Unit(4, 3, 7, None, nn.Tanh))

    def forward(self, x):
        parts = iter(self.style(x).view(len(x), -1).float().to(x.dtype).split(8, 1))
        for module in self.modules():
            if type(module).__name__ == "AssignedNorm":
                module.bias, module.weight = next(parts).flatten(), next(parts).flatten() + 1
        return self.decoder(self.content(x))


class StyledNorm(nn.Module):
    """StarGAN v2's AdaIN by default."""

    def __init__(self, channels, *, offset=1, shift_first=False, norm=nn.InstanceNorm2d, affine=False):
        super().__init__()
        self.offset, self.shift_first = offset, shift_first
        self.norm, self.fc = norm(channels, affine=affine), nn.Linear(STYLE, 2 * channels)
        self.across = (None,) * (2 if norm is nn.InstanceNorm2d else 1)

    def forward(self, x, style):
        scale, shift = self.fc(style)[(..., *self.across)].chunk(2, 1)[:: -1 if self.shift_first else 1]
        return shift + self.norm(x) * (scale + self.offset)


class Resampling(nn.Module):
    """A block that activates first, and halves or doubles the size on both of its branches."""

    def __init__(self, inputs, outputs, up):
        super().__init__()
        self.up, self.act = up, nn.LeakyReLU(0.2)
        self.first, self.second = nn.Conv2d(inputs, outputs, 3, 1, 1), nn.Conv2d(outputs, outputs, 3, 1, 1)
        self.side = nn.Conv2d(inputs, outputs, 1, bias=False)
        norms = (StyledNorm(c) if up else nn.InstanceNorm2d(c, affine=True) for c in (inputs, outputs))
        self.norms = nn.ModuleList(norms)

    def resized(self, conv, x):
        return conv(F.interpolate(x, scale_factor=2, mode="nearest")) if self.up else F.avg_pool2d(conv(x), 2)

    def forward(self, x, *style):
        y = self.resized(self.first, self.act(self.norms[0](x, *style)))
        y = self.second(self.act(self.norms[1](y, *style)))
        return (y + self.resized(self.side, x)) / math.sqrt(2)


class Styled(nn.Module):
    """As StarGAN v2."""

    def __init__(self):
        super().__init__()
        self.read, self.down, self.up = nn.Conv2d(3, 4, 3, 1, 1), Resampling(4, 8, False), Resampling(8, 4, True)
        self.write = nn.Sequential(nn.InstanceNorm2d(4, affine=True), nn.LeakyReLU(0.2), nn.Conv2d(4, 3, 1))

    def forward(self, x, style):
        return self.write(self.up(self.down(self.read(x)), style))


HOSTS = [Resnet, Assigning, Styled]


def twins(build, device="cpu", dtype=torch.float32, **options):
    """A model, and a patched copy."""
    torch.manual_seed(0)
    model = build().to(device, dtype)
    patched = copy.deepcopy(model)
    hitfast.patch(patched, **options)
    return model, patched


def inputs_for(model, batch=2, size=(12, 16)):
    like = next(model.parameters())
    shapes = [(batch, 3, *size), (batch, STYLE)][: 1 + isinstance(model, Styled)]
    return [torch.randn(shape).to(like) for shape in shapes]


def results(model, inputs, **keywords):
    """The output, the inputs' gradients, and those of all parameters in one vector."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    torch.manual_seed(1)
    y = model(*(x.clone() for x in inputs), **keywords)
    weights = torch.arange(y.numel(), device=y.device).view(y.shape).sin().to(y.dtype)
    found = torch.autograd.grad(y, [*inputs, *model.parameters()], weights)
    return [y.detach(), *found[: len(inputs)], torch.cat([y.new_ones(1), *(x.flatten() for x in found[len(inputs) :])])]


def assert_same(model, patched, inputs, tolerance=2e-4, **keywords):
    """Returns the ops that the patched model's forward ran, once it had been checked."""
    expected, found = results(model, inputs, **keywords), results(patched, inputs, **keywords)
    assert (found[0].shape, found[0].dtype) == (expected[0].shape, expected[0].dtype)
    errors = [relative_error(mine, theirs.double()) for mine, theirs in zip(found, expected, strict=True)]
    assert max(errors) <= tolerance, errors
    with ops.record_paths() as taken, torch.no_grad():
        patched(*(x.clone() for x in inputs), **keywords)
    return [step.op for step in taken]
