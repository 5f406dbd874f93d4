"""Fused ops for GANs. Each has a plain reference that is also its path wherever no kernel applies."""

from hitfast.ops.divergence import divergence_loss
from hitfast.ops.entropy import entropy_loss
from hitfast.ops.kl import gaussian_kl, pairwise_kl

__all__ = ["divergence_loss", "entropy_loss", "gaussian_kl", "pairwise_kl"]
