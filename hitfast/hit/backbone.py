"""The frozen, pretrained ResNet whose features the `fast` recipe judges by."""

import hashlib
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from hitfast.pretrained import loading, locate


class Backbone(nn.Module):
    gain: Tensor
    offset: Tensor

    def __init__(self, resnet: Any) -> None:
        """`resnet`: a timm ResNet."""
        super().__init__()
        self.digest = hashlib.sha256(save(resnet.state_dict())).hexdigest()
        _fold_batch_norms(resnet.eval())
        self.stem = nn.Sequential(resnet.conv1, resnet.bn1, resnet.act1, resnet.maxpool)
        self.stages = nn.ModuleList([resnet.layer1, resnet.layer2, resnet.layer3, resnet.layer4])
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


def load_backbone(source: str) -> Backbone:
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
    return Backbone(resnet)


def _fold_batch_norms(resnet: nn.Module) -> None:
    """In timm's ResNets, a batch norm registered straight after a convolution also runs straight after it."""
    for parent in list(resnet.modules()):
        for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            if type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
                setattr(parent, conv_name, fuse_conv_bn_eval(conv, norm))
                setattr(parent, norm_name, nn.Identity())
