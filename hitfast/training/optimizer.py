"""Updating weights with no host sync: Adam that passes over non-finite gradients, and the running average."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from hitfast.nn.adam import Moments, adam_update
from hitfast.training.distributed import GradientPool


class Adam(nn.Module):
    """Fused Adam. Its moments are this module's buffers, so they are saved and restored like any weights."""

    skipped: Tensor
    """How many updates in a row were passed over because a gradient was not finite."""

    def __init__(
        self, network: nn.Module, rates: Mapping[str, float], betas: tuple[float, float], weight_decay: float
    ) -> None:
        """Trains the parameters that require a gradient, each at the rate of the longest prefix of its name."""
        super().__init__()
        trained = {name: weight for name, weight in network.named_parameters() if weight.requires_grad}
        self.weights, self.pool = list(trained.values()), GradientPool()
        device = self.weights[0].device
        self.register_buffer("skipped", torch.zeros((), device=device), persistent=False)
        self._by_rate: dict[float, list[tuple[Tensor, Moments]]] = {}
        for name, weight in trained.items():
            moments, rate = Moments.of(weight), rates[max(filter(name.startswith, rates), key=len)]
            self._by_rate.setdefault(rate, []).append((weight, moments))
            for key, tensor in moments._asdict().items():
                self.register_buffer(f"{name.replace('.', '/')}/{key}", tensor)
        # Those in force are tensors, so that a captured graph sees them change.
        self.rates = [torch.tensor(float(rate), device=device) for rate in self._by_rate]
        self._rate_scale, self._betas, self._weight_decay = 1.0, betas, weight_decay

    @property
    def updates(self) -> Tensor:
        """How many have been made."""
        (_, moments), *_ = next(iter(self._by_rate.values()))
        return moments.step

    def minimise(self, terms: Mapping[str, Tensor]) -> bool:
        """One update that lowers the sum of `terms`. False if the gradients were only kept for a later one."""
        try:
            # Not through their sum, for which every term's backward would have to wait.
            torch.autograd.backward([term for term in terms.values() if term.requires_grad], inputs=self.weights)
            gradients = [weight.grad for weight in self.weights if weight.grad is not None]
            if not self.pool.combine(gradients):
                return False
            # Two kernels that the update waits for, where `isfinite` and its negation as a float take six.
            not_finite = torch.nn.utils.get_total_norm(gradients).mul(0).ne_(0).float()
            for trained, rate in zip(self._by_rate.values(), self.rates, strict=True):
                adam_update(trained, rate, self._betas, self._weight_decay, skip=not_finite)
        finally:
            for weight in self.weights:
                weight.grad = None  # also after a failure, or the next step would add to half a gradient
        self.skipped.add_(1).mul_(not_finite)
        return True

    def scale_rates(self, scale: float) -> None:
        if scale != self._rate_scale:
            self._rate_scale = scale
            for in_force, rate in zip(self.rates, self._by_rate, strict=True):
                in_force.fill_(rate * scale)


class Average(nn.Module):
    """A copy of a model whose weights follow the trained ones: closely at first, then at `rate` a step."""

    updates: Tensor
    _RAMP = 0.05

    def __init__(self, model: nn.Module, rate: float) -> None:
        super().__init__()
        self.model, self.rate = model, rate
        self.register_buffer("updates", torch.zeros((), device=next(model.parameters()).device))

    @torch.no_grad()
    def follow(self, trained: Iterable[Tensor]) -> None:
        rate = (1 / (1 + self._RAMP * self.updates.add_(1))).clamp_min(self.rate)
        # The foreach ops would take three passes for a rate that is a tensor.
        for averaged, weight in zip(self.model.parameters(), trained, strict=True):
            averaged.lerp_(weight, rate)
