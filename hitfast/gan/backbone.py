"""The frozen, pretrained ResNet whose features the `fast` recipe judges by."""

import hashlib

import torch
import torch.nn.functional as F
from safetensors.torch import save
from torch import Tensor, nn

from hitfast.gan.resnet import ResNet, read_resnet
from hitfast.pretrained import loading

BACKBONE = "timm/resnet18.a1_in1k"
NO_BACKBONE = "none"


class Backbone(nn.Module):
    gain: Tensor
    offset: Tensor

    def __init__(self, resnet: ResNet) -> None:
        super().__init__()
        self.resnet = resnet
        self.stem, stages, self.channels = resnet.layers()
        self.stages = nn.ModuleList(stages)
        mean, std = (torch.tensor(values)[:, None, None] for values in (resnet.mean, resnet.std))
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

    @property
    def digest(self) -> str:
        return hashlib.sha256(save(dict(self.resnet.tensors))).hexdigest()


def load_backbone(source: str) -> Backbone:
    advice = "give local weights with --backbone PATH, or train without one with --backbone none"
    with loading(f"the backbone {source!r}", advice):
        return Backbone(read_resnet(source))
