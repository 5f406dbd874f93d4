"""A step's updates of the shape transformer and its critics. The baseline has the same networks and batching."""

from collections.abc import Callable

import torch
from torch import Tensor

from hitfast.bench.timing import Timing, measure
from hitfast.bench.trainers import measure_trainer
from hitfast.objects.shape.outline_objective import Batch, OutlineObjective
from hitfast.objects.shape.outline_settings import OutlineSettings
from hitfast.objects.shape.outline_step import OutlineStep
from hitfast.objects.shape.transformer import ShapeTransformer
from hitfast.objects.shape.warm_up import BETAS
from hitfast.training.devices import choose_dtype
from hitfast.training.graphs import StepRunner


def time_outline_updates(settings: OutlineSettings, device: torch.device) -> Timing:
    rng, dtype = torch.Generator(device), choose_dtype("auto", device)
    step = OutlineStep(settings, settings.transformer(2).to(device), _outlines(settings), rng, dtype)

    def updates(_kind: object) -> None:
        step()

    runner = StepRunner(updates, rng, overlap=True)
    return measure_trainer(lambda: runner(None), 1, device)


def time_plain_outline_updates(settings: OutlineSettings, device: torch.device, compiled: bool) -> Timing:
    """The faster of bfloat16 autocast and TF32, which launches no casts."""
    timings, precision = [], torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if device.type == "cuda" else precision)
    try:
        for bf16 in {False, choose_dtype("auto", device) == torch.bfloat16}:
            network, by_class = settings.transformer(2).to(device), _outlines(settings)
            timings.append(measure(plain_outline_updates(settings, network, by_class, bf16, compiled), device))
    finally:
        torch.set_float32_matmul_precision(precision)
    return min(timings, key=lambda timing: timing.graph_ms or timing.called_ms)


def plain_outline_updates(
    settings: OutlineSettings, transformer: ShapeTransformer, by_class: list[Tensor], bf16: bool, compiled: bool
) -> Callable[[], None]:
    """Ready for graph capture, and as lean as can be: one backward, one Adam, a constant rate, no check for NaN."""
    device, objective = transformer.ids.device, OutlineObjective(settings, transformer, by_class, None)
    weights = [*transformer.parameters(), *objective.critics.parameters()]
    adam = torch.optim.Adam(weights, settings.outline_lr, BETAS, fused=True, capturable=device.type == "cuda")

    def loss(batch: Batch) -> tuple[Tensor, Tensor]:
        with torch.autocast(device.type, torch.bfloat16, enabled=bf16, cache_enabled=False):
            terms, critic_terms, translations = objective(batch)
        return torch.stack([*terms.values(), *critic_terms.values()]).sum(), translations.float()

    draw, total = (torch.compile(objective.batches), torch.compile(loss)) if compiled else (objective.batches, loss)

    def updates() -> None:
        for batch in draw():
            value, translations = total(batch)
            value.backward()
            adam.step()
            adam.zero_grad()
            objective.last.keep(translations, batch.real, batch.own)

    return updates


def _outlines(settings: OutlineSettings) -> list[Tensor]:
    return list(torch.rand(2, 256, settings.points, 2) * 2 - 1)
