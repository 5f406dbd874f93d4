"""Holding translations as close to their sources as the user asks."""

import math
from typing import Any

import torch
from torch import Tensor, nn

_RATE = 0.008
_LEAST_ROOM = 0.05
_MOST_LOG_GAIN = math.log(8)
_FREE_STEPS = 200  # a young generator correlates badly for want of skill, which no weight mends


class StructureGain(nn.Module):
    """A factor on the structure losses, which rises while the edges correlate less than `fidelity`, and else falls.

    It follows the edges, because their correlation means the same for every backbone and size of network. The layouts'
    is nearly as high for a generator that ignores its sources as for one that keeps to them.
    """

    log_gain: Tensor
    steps: Tensor

    def __init__(self, fidelity: float, device: torch.device, batches_a_step: int = 1) -> None:
        super().__init__()
        self._fidelity, self._share = fidelity, 1 / batches_a_step
        # A gain removes a share of the decorrelation, so near 1 the same shortfall takes a larger change.
        self._rate = _RATE * self._share / max(1 - fidelity, _LEAST_ROOM)
        self.register_buffer("log_gain", torch.zeros((), device=device))
        self.register_buffer("steps", torch.zeros((), device=device))

    @torch.no_grad()
    def forward(self, correlation: Tensor) -> Tensor:
        """Take note of this batch's correlation, and return the factor."""
        shortfall = (self._fidelity - correlation).nan_to_num(0) * (self.steps.add_(self._share) > _FREE_STEPS)
        return self.log_gain.add_(shortfall, alpha=self._rate).clamp_(-_MOST_LOG_GAIN, _MOST_LOG_GAIN).exp()

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *others: Any) -> None:
        """A checkpoint may have no gain, which then starts at 1."""
        super()._load_from_state_dict(self.state_dict(prefix=prefix) | state_dict, prefix, *others)
