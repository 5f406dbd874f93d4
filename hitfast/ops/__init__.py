"""Fused ops for GANs. Each has a plain reference that is also its path wherever no kernel applies."""

# Training's own, for `diagnose`.
from hitfast.ops import augment, frozen, outline_losses, transformer, upsample_norm  # noqa: F401
from hitfast.ops.bias_act import bias_act, conv2d_act
from hitfast.ops.bottlenext import bottlenext
from hitfast.ops.dispatch import Diagnosis, diagnose
from hitfast.ops.divergence import divergence_loss
from hitfast.ops.entropy import entropy_loss
from hitfast.ops.grouped_conv import grouped_conv2d
from hitfast.ops.kl import gaussian_kl
from hitfast.ops.kl_pairs import pairwise_kl
from hitfast.ops.launch import build_info
from hitfast.ops.norm import adain, instance_norm, sample_norm
from hitfast.ops.paths import FallbackError, FallbackWarning, PathTaken, record_paths, reference_only, strict
from hitfast.ops.resblock import adain_resblock
from hitfast.ops.thin_conv import thin_conv2d
from hitfast.ops.upsample_conv import upsample_conv2d

__all__ = [
    "Diagnosis",
    "FallbackError",
    "FallbackWarning",
    "PathTaken",
    "adain",
    "adain_resblock",
    "bias_act",
    "bottlenext",
    "build_info",
    "conv2d_act",
    "diagnose",
    "divergence_loss",
    "entropy_loss",
    "gaussian_kl",
    "grouped_conv2d",
    "instance_norm",
    "pairwise_kl",
    "record_paths",
    "reference_only",
    "sample_norm",
    "strict",
    "thin_conv2d",
    "upsample_conv2d",
]
