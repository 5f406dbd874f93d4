"""The learning rate schedule of transformers."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from hitfast.training.optimizer import Adam

BETAS = 0.5, 0.98


class WarmedAdam(Adam):
    """Its rate rises in a line for `warm_up` updates, and then falls as the inverse square root of their number.

    The rate is worked out on the device, so a captured step may hold any number of updates.
    """

    def __init__(self, network: nn.Module, peak_rate: float, warm_up: int) -> None:
        super().__init__(network, {"": peak_rate}, BETAS, weight_decay=0.0)
        self._unscaled_peak, self._warm_up = peak_rate, warm_up
        self._peak = torch.full_like(self.skipped, peak_rate)

    def minimise(self, terms: Mapping[str, Tensor]) -> bool:
        progress = (self.updates + 1) / self._warm_up
        torch.mul(self._peak, torch.minimum(progress, progress.rsqrt()), out=self.rates[0])
        return super().minimise(terms)

    def scale_rates(self, scale: float) -> None:
        self._peak.fill_(self._unscaled_peak * scale)
