"""Fused ops for GANs. Each has a plain reference that is also its path wherever no kernel applies."""

from hitfast.ops.divergence import divergence_loss
from hitfast.ops.entropy import entropy_loss
from hitfast.ops.kl import gaussian_kl, pairwise_kl
from hitfast.ops.norm import adain, instance_norm, sample_norm
from hitfast.ops.resblock import adain_resblock

__all__ = [
    "adain",
    "adain_resblock",
    "divergence_loss",
    "entropy_loss",
    "gaussian_kl",
    "instance_norm",
    "pairwise_kl",
    "sample_norm",
]
