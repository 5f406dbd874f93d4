"""The frozen, pretrained ResNet whose features the `fast` recipe judges by."""

import hashlib
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from hitfast.ops.convolution import conv2d
from hitfast.ops.frozen import conv_relu, relu_pool
from hitfast.pretrained import loading, locate

BACKBONE = "timm/resnet18.a1_in1k"
NO_BACKBONE = "none"


class Backbone(nn.Module):
    gain: Tensor
    offset: Tensor

    def __init__(self, resnet: Any) -> None:
        """`resnet`: a timm ResNet."""
        super().__init__()
        self.digest = hashlib.sha256(save(resnet.state_dict())).hexdigest()
        _fold_batch_norms(resnet.eval())
        stem = [resnet.conv1, resnet.bn1, resnet.act1, resnet.maxpool]
        self.stem = _Stem(resnet.conv1) if _is_usual_stem(*stem) else nn.Sequential(*stem)
        layers = resnet.layer1, resnet.layer2, resnet.layer3, resnet.layer4
        self.stages = nn.ModuleList(nn.Sequential(*map(_fused, layer)) for layer in layers)
        self.channels = [stage["num_chs"] for stage in resnet.feature_info[-4:]]
        mean, std = (torch.tensor(resnet.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
        self.register_buffer("gain", 0.5 / std)
        self.register_buffer("offset", (0.5 - mean) / std)
        self.requires_grad_(False).eval()

    def forward(self, images: Tensor, side: int, stages: int = 4) -> list[Tensor]:
        """The outputs of the first `stages` stages, for images in [-1, 1] resized to `side`."""
        x = torch.addcmul(self.offset, images, self.gain)
        x = self.stem(x if x.shape[-1] == side else F.interpolate(x, side, mode="bilinear"))
        outputs = []
        for stage in list(self.stages)[:stages]:
            x = stage(x)
            outputs.append(x)
        return outputs


class _Stem(nn.Module):
    def __init__(self, conv: Any) -> None:
        super().__init__()
        self.conv = conv

    def forward(self, x: Tensor) -> Tensor:
        return relu_pool(conv2d(x, self.conv.weight, None, self.conv.stride, self.conv.padding), self.conv.bias)


def _is_usual_stem(conv: nn.Module, norm: nn.Module, activation: nn.Module, pool: nn.Module) -> bool:
    """timm's ResNets also have deep stems, other norms and activations, and blurred pools."""
    return list(map(type, (conv, norm, activation, pool))) == [nn.Conv2d, nn.Identity, nn.ReLU, nn.MaxPool2d]


class _Block(nn.Module):
    """Convolutions, each under a ReLU; the last adds the shortcut first."""

    def __init__(self, convs: list[Any], shortcut: Any) -> None:
        super().__init__()
        self.convs, self.shortcut = nn.ModuleList(convs), shortcut or nn.Identity()
        for layer in self.shortcut.modules():
            if isinstance(layer, nn.Conv2d) and layer.bias is not None:  # which would take a pass of its own
                convs[-1].bias.data += layer.bias.data
                layer.bias = None

    def forward(self, x: Tensor) -> Tensor:
        convs: list[Any] = list(self.convs)
        residual = self.shortcut(x)
        for conv in convs[:-1]:
            x = conv_relu(x, conv.weight, conv.bias, conv.stride)
        return conv_relu(x, convs[-1].weight, convs[-1].bias, convs[-1].stride, residual)


def _fused(block: Any) -> nn.Module:
    """The block as a `_Block`, unless it has attention, groups, dilation or any other kind of layer."""
    shortcut = list(block.downsample or [])
    layers = [layer for layer in block.children() if layer is not block.downsample]
    convs = [layer for layer in layers if type(layer) is nn.Conv2d]
    plain = {nn.Conv2d, nn.Identity, nn.ReLU} >= set(map(type, layers))
    plain &= {nn.Conv2d, nn.Identity, nn.AvgPool2d} >= set(map(type, shortcut))
    plain &= all(conv.groups == 1 and conv.dilation == (1, 1) for conv in convs)
    return _Block(convs, block.downsample) if plain else block


def load_backbone(source: str) -> Backbone:
    return Backbone(load_resnet(source))


def load_resnet(source: str) -> Any:
    """A timm ResNet: its name on Hugging Face, a folder with that repository's files, or ResNet-18's weights file."""
    import timm  # takes seconds, and translating never needs it

    advice = "give local weights with --backbone PATH, or train without one with --backbone none"
    with loading(f"the backbone {source!r}", advice):
        config, weights_file = locate(source)
        architecture = config.get("architecture", "resnet18")
        statistics = {key: value for key, value in config.get("pretrained_cfg", {}).items() if key in ("mean", "std")}
        resnet = timm.create_model(architecture, num_classes=0, pretrained_cfg_overlay=statistics)
        if not isinstance(resnet, timm.models.ResNet):
            raise ValueError(f"{architecture} is not one of timm's ResNets")
        weights = {name: value for name, value in load_file(weights_file).items() if not name.startswith("fc.")}
        resnet.load_state_dict(weights)
    return resnet


def _fold_batch_norms(resnet: nn.Module) -> None:
    """In timm's ResNets, a batch norm registered straight after a convolution also runs straight after it."""
    for parent in list(resnet.modules()):
        for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            if type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
                setattr(parent, conv_name, fuse_conv_bn_eval(conv, norm))
                setattr(parent, norm_name, nn.Identity())
