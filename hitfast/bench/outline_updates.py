"""One update of the shape transformer and its critics. The baseline has the same networks, losses and batching."""

from collections.abc import Callable

import torch
from torch import Tensor

from hitfast.bench.timing import Timing, measure
from hitfast.bench.trainers import measure_trainer
from hitfast.objects.shape.corpus import Corpus, LastTranslations
from hitfast.objects.shape.outline_objective import OutlineCritics, OutlineObjective
from hitfast.objects.shape.outline_settings import OutlineSettings
from hitfast.objects.shape.outline_step import OutlineStep
from hitfast.objects.shape.transformer import ShapeTransformer
from hitfast.objects.shape.warm_up import BETAS
from hitfast.objects.step import Terms
from hitfast.training.compiling import Compiler
from hitfast.training.devices import choose_dtype
from hitfast.training.graphs import StepRunner


def time_outline_update(settings: OutlineSettings, device: torch.device) -> Timing:
    rng = torch.Generator(device)
    step = OutlineStep(settings, settings.transformer(2).to(device), _outlines(settings), rng, Compiler())

    def update(_kind: object) -> None:
        step()

    runner = StepRunner(update, rng, overlap=True)
    return measure_trainer(lambda: runner(None), 1, device)


def time_plain_outline_update(settings: OutlineSettings, device: torch.device, compiled: bool) -> Timing:
    update = plain_outline_update(settings, settings.transformer(2).to(device), _outlines(settings), compiled)
    return measure(update, device)


def plain_outline_update(
    settings: OutlineSettings, transformer: ShapeTransformer, by_class: list[Tensor], compiled: bool
) -> Callable[[], None]:
    """At a constant rate, and ready for graph capture."""
    device, count = transformer.ids.device, settings.outline_batch_size
    corpus, critics = Corpus(by_class, device), OutlineCritics(settings, len(by_class)).to(device)
    last = LastTranslations(*corpus.draw(count, None)[:2])
    objective = OutlineObjective(settings, transformer, critics, last)
    adam, critic_adam = (
        torch.optim.Adam(net.parameters(), settings.outline_lr, BETAS, fused=True, capturable=device.type == "cuda")
        for net in (transformer, critics)
    )

    def total(terms: Terms) -> Tensor:
        return torch.stack(list(terms.values())).sum()

    def loss(real: Tensor, own: Tensor, other: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        terms, latents, translations = objective(real, own, other, *objective.noise(real, None))
        return total(terms), latents, translations

    def critic_loss(*arguments: Tensor) -> Tensor:
        return total(critics(*arguments))

    if compiled:
        loss, critic_loss = torch.compile(loss), torch.compile(critic_loss)
    bf16 = choose_dtype("auto", device) == torch.bfloat16
    autocast = torch.autocast(device.type, torch.bfloat16, enabled=bf16, cache_enabled=False)

    def minimise(optimizer: torch.optim.Adam, value: Tensor) -> None:
        value.backward()
        optimizer.step()
        optimizer.zero_grad()

    def update() -> None:
        real, own, other = corpus.draw(count, None)
        critics.requires_grad_(False)
        with autocast:
            value, latents, translations = loss(real, own, other)
        minimise(adam, value)
        critics.requires_grad_(True)
        with autocast:
            value = critic_loss(real, own, other, latents, translations)
        minimise(critic_adam, value)
        last.keep(translations.float(), real, own)

    return update


def _outlines(settings: OutlineSettings) -> list[Tensor]:
    return list(torch.rand(2, 256, settings.points, 2) * 2 - 1)
