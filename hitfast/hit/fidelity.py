"""Holding translations to their sources."""

import math

import torch
from torch import Tensor, nn

_RATE = 0.02
_MOST_GAIN = 8.0
_FREE_STEPS = 2000  # a young generator correlates badly for want of skill, which no weight mends


class StructureGain(nn.Module):
    """A factor on the structure losses, which rises while the correlation with the sources is under `fidelity`.

    Under fixed weights, translations drift from their sources as the discriminators grow stronger.
    """

    log_gain: Tensor
    steps: Tensor
    fidelity: Tensor

    def __init__(self, fidelity: float, device: torch.device, batches_a_step: int = 1) -> None:
        super().__init__()
        self._share = 1 / batches_a_step
        self.register_buffer("log_gain", torch.zeros((), device=device))
        self.register_buffer("steps", torch.zeros((), device=device))
        self.register_buffer("fidelity", torch.tensor(float(fidelity), device=device), persistent=False)

    @torch.no_grad()
    def forward(self, correlation: Tensor) -> Tensor:
        """Take note of this batch's correlation, and return the factor."""
        shortfall = (self.fidelity - correlation).nan_to_num(0) * (self.steps.add_(self._share) > _FREE_STEPS)
        return self.log_gain.add_(shortfall, alpha=_RATE * self._share).clamp_(0, math.log(_MOST_GAIN)).exp()
