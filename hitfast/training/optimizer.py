"""Updating weights with no host sync: Adam that passes over non-finite gradients, and the running average."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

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
        by_rate: dict[float, list[Tensor]] = {}
        for name, weight in trained.items():
            by_rate.setdefault(rates[max(filter(name.startswith, rates), key=len)], []).append(weight)
        self._base_rates, self._rate_scale = list(by_rate), 1.0
        # Rates are tensors so that a captured graph sees them change.
        groups = [{"params": weights, "lr": torch.tensor(float(r), device=device)} for r, weights in by_rate.items()]
        self._adam = torch.optim.Adam(
            groups, betas=betas, weight_decay=weight_decay, fused=True, capturable=device.type == "cuda"
        )
        self.register_buffer("skipped", torch.zeros((), device=device), persistent=False)
        for name, weight in trained.items():
            state = {key: torch.zeros_like(weight) for key in ("exp_avg", "exp_avg_sq")}
            state["step"] = torch.zeros((), device=device)
            self._adam.state[weight] = state
            for key, tensor in state.items():
                self.register_buffer(f"{name.replace('.', '/')}/{key}", tensor)

    @property
    def updates(self) -> Tensor:
        """How many have been made."""
        return self._adam.state[self.weights[0]]["step"]

    @property
    def rates(self) -> list[Tensor]:
        """Those in force, which a step may write."""
        return [group["lr"] for group in self._adam.param_groups]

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
            self._adam.found_inf = not_finite  # type: ignore[attr-defined]  # as torch.amp.GradScaler hands it over
            self._adam.step()
        finally:
            for weight in self.weights:
                weight.grad = None  # also after a failure, or the next step would add to half a gradient
        self.skipped.add_(1).mul_(not_finite)
        return True

    def scale_rates(self, scale: float) -> None:
        if scale != self._rate_scale:
            self._rate_scale = scale
            for group, rate in zip(self._adam.param_groups, self._base_rates, strict=True):
                group["lr"].fill_(rate * scale)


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
