"""Modules built on `hitfast.ops`."""

from hitfast.nn.blocks import AdaINResBlock, BottlenextBlock, UpsampleConv2d
from hitfast.nn.gaussians import NestedGaussians
from hitfast.nn.losses import HierarchicalEntropyLoss
from hitfast.nn.norms import AdaIN, InstanceNorm1d, InstanceNorm2d, InstanceNorm3d

__all__ = [
    "AdaIN",
    "AdaINResBlock",
    "BottlenextBlock",
    "HierarchicalEntropyLoss",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "NestedGaussians",
    "UpsampleConv2d",
]
