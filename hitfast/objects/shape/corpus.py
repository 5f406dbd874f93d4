"""What the shape transformer trains on, kept on the device."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


def mirrored(outlines: Tensor) -> Tensor:
    """Left for right, still from 12 o'clock and counter-clockwise."""
    x, y = outlines.flip(1).roll(1, 1).unbind(2)
    return torch.stack([-x, y], 2)


class Corpus:
    """The outlines [N, K, 2] of each class, and their mirror images."""

    def __init__(self, by_class: Sequence[Tensor], device: torch.device) -> None:
        self._outlines = torch.cat([x for outlines in by_class for x in (outlines, mirrored(outlines))]).to(device)
        self._counts = torch.tensor([2 * len(outlines) for outlines in by_class], device=device)
        self._starts = self._counts.cumsum(0) - self._counts
        self._one_hot = torch.eye(len(by_class), device=device)

    def draw(self, count: int, rng: torch.Generator | None) -> tuple[Tensor, Tensor, Tensor]:
        """Outlines, their classes, and another class for each. Classes are one-hot, and equally likely."""
        classes = len(self._counts)
        own, other, row = torch.randint(2**31, (3, count), generator=rng, device=self._counts.device)
        own = own % classes
        other = (own + 1 + other % (classes - 1)) % classes
        return self._outlines[self._starts[own] + row % self._counts[own]], self._one_hot[own], self._one_hot[other]


class LastTranslations(nn.Module):
    """One update's translations, for the next to translate back.

    They are the frozen pass: no gradient reaches the weights that made them. Having them at hand lets an update do
    all its tasks in one pass through the transformer.
    """

    translations: Tensor
    originals: Tensor
    classes: Tensor

    def __init__(self, originals: Tensor, classes: Tensor) -> None:
        super().__init__()
        for name, tensor in {"translations": originals, "originals": originals, "classes": classes}.items():
            self.register_buffer(name, tensor.clone())

    @torch.no_grad()
    def keep(self, translations: Tensor, originals: Tensor, classes: Tensor) -> None:
        torch._foreach_copy_([self.translations, self.originals, self.classes], [translations, originals, classes])
