"""A pretrained ResNet's weights, and the layers that they make once they are frozen."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval, fuse_conv_bn_weights

from hitfast.errors import InputError
from hitfast.ops.convolution import conv2d
from hitfast.ops.frozen import conv_relu, relu_pool
from hitfast.pretrained import import_timm, locate

# Blocks a stage. These run on fused ops and without timm, which takes two seconds to import; it builds its variants.
_CLASSIC = {
    "resnet18": (2, 2, 2, 2),
    "resnet34": (3, 4, 6, 3),
    "resnet50": (3, 4, 6, 3),
    "resnet101": (3, 4, 23, 3),
    "resnet152": (3, 8, 36, 3),
}
_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_NORM_EPS = 1e-5


class Layers(NamedTuple):
    stem: nn.Module
    stages: list[nn.Module]
    channels: list[int]
    """Of each stage's output."""


class ResNet(NamedTuple):
    """As timm names and stores it, without the classifier."""

    architecture: str
    mean: Sequence[float]
    std: Sequence[float]
    tensors: Mapping[str, Tensor]

    def layers(self) -> Layers:
        """In float32, with the batch norms folded into the convolutions."""
        return _classic_layers(self) if self.architecture in _CLASSIC else _timm_layers(self)


def read_resnet(source: str) -> ResNet:
    """By its name on Hugging Face, from a folder with that repository's files, or from ResNet-18's weights file."""
    config, weights_file = locate(source)
    architecture = config.get("architecture", "resnet18")
    usual = _IMAGENET if architecture in _CLASSIC else vars(_timm_with(architecture).get_pretrained_cfg(architecture))
    statistics = usual | config.get("pretrained_cfg", {})
    stored = safetensors.torch.load(weights_file.read_bytes())
    tensors = {k: v.float() if v.is_floating_point() else v for k, v in stored.items() if not k.startswith("fc.")}
    # As in a loaded network, since a run knows its backbone by the digest of these.
    norms = [name.removesuffix("running_var") for name in tensors if name.endswith("running_var")]
    counters = {f"{norm}num_batches_tracked": torch.tensor(0) for norm in norms}
    return ResNet(architecture, statistics["mean"], statistics["std"], counters | tensors)


class _Conv(nn.Module):
    weight: Tensor
    bias: Tensor

    def __init__(self, weight: Tensor, bias: Tensor, stride: int) -> None:
        super().__init__()
        self.register_buffer("weight", weight)
        self.register_buffer("bias", bias)
        self.stride = stride, stride


class _Stem(_Conv):
    def forward(self, x: Tensor) -> Tensor:
        return relu_pool(conv2d(x, self.weight, None, self.stride, (3, 3)), self.bias)


class _Block(nn.Module):
    """Convolutions, each under a ReLU; the last adds the shortcut first."""

    def __init__(self, convs: list[_Conv], shortcut: _Conv | None) -> None:
        super().__init__()
        self.convs, self.shortcut = nn.ModuleList(convs), shortcut
        if shortcut:
            convs[-1].bias += shortcut.bias  # which would take a pass of its own

    def forward(self, x: Tensor) -> Tensor:
        convs: list[Any] = list(self.convs)
        residual = F.conv2d(x, self.shortcut.weight, None, self.shortcut.stride) if self.shortcut else x
        for conv in convs[:-1]:
            x = conv_relu(x, conv.weight, conv.bias, conv.stride)
        return conv_relu(x, convs[-1].weight, convs[-1].bias, convs[-1].stride, residual)


def _classic_layers(resnet: ResNet) -> Layers:
    left = {name: value.float() for name, value in resnet.tensors.items() if value.is_floating_point()}

    def folded(conv: str, norm: str) -> tuple[Tensor, Tensor]:
        names = f"{conv}.weight", *(f"{norm}.{key}" for key in ("running_mean", "running_var", "weight", "bias"))
        if missing := [name for name in names if name not in left]:
            raise ValueError(f"these are not {resnet.architecture}'s weights: {missing[0]} is missing")
        weight, mean, variance, gain, offset = map(left.pop, names)
        weight, bias = fuse_conv_bn_weights(weight, None, mean, variance, _NORM_EPS, gain, offset)
        return weight.data, bias.data

    def block(name: str, stride: int) -> _Block:
        strides = (1, stride, 1) if f"{name}.conv3.weight" in left else (stride, 1)
        convs = [_Conv(*folded(f"{name}.conv{i}", f"{name}.bn{i}"), step) for i, step in enumerate(strides, 1)]
        projection = f"{name}.downsample.0", f"{name}.downsample.1"
        return _Block(convs, _Conv(*folded(*projection), stride) if f"{projection[0]}.weight" in left else None)

    stem = _Stem(*folded("conv1", "bn1"), stride=2)
    stages: list[Any] = [
        nn.Sequential(*(block(f"layer{stage}.{i}", 2 if stage > 1 and i == 0 else 1) for i in range(depth)))
        for stage, depth in enumerate(_CLASSIC[resnet.architecture], 1)
    ]
    if left:
        raise ValueError(f"these are not {resnet.architecture}'s weights: it has no {min(left)}")
    return Layers(stem, stages, [len(stage[-1].convs[-1].bias) for stage in stages])


def _timm_layers(resnet: ResNet) -> Layers:
    timm = _timm_with(resnet.architecture)
    with torch.random.fork_rng(devices=[]):
        network = timm.create_model(resnet.architecture, num_classes=0).eval()
    if not isinstance(network, timm.models.ResNet):
        raise ValueError(f"{resnet.architecture} is not one of timm's ResNets")
    network.load_state_dict(resnet.tensors)
    for parent in list(network.modules()):  # a batch norm registered straight after a convolution also runs there
        for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            if type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
                setattr(parent, conv_name, fuse_conv_bn_eval(conv, norm))
                setattr(parent, norm_name, nn.Identity())
    return Layers(
        nn.Sequential(network.conv1, network.bn1, network.act1, network.maxpool),
        [network.layer1, network.layer2, network.layer3, network.layer4],
        [stage["num_chs"] for stage in network.feature_info[-4:]],
    )


def _timm_with(architecture: str) -> Any:
    timm = import_timm()
    if not timm.is_model(architecture):
        raise InputError(f"this timm has no {architecture!r}; upgrade timm")
    return timm
