"""Fused ops for GANs. Each runs a kernel where one covers the case, and its plain PyTorch reference elsewhere."""

from hitfast.ops.norm import adain, instance_norm, sample_norm
from hitfast.ops.resblock import adain_resblock

__all__ = [
    "adain",
    "adain_resblock",
    "instance_norm",
    "sample_norm",
]
