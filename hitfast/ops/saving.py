"""What the backward passes of the loss and convolution operators have in common."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def save_inputs(ctx: Any, inputs: Sequence[Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def fill_gaps(gradients: Sequence[Tensor], needed: Sequence[bool]) -> tuple[Tensor | None, ...]:
    """An operator returns only the gradients that are needed; autograd wants None for each of the others."""
    remaining = iter(gradients)
    return tuple(next(remaining) if need else None for need in needed)


def awaited(ctx: Any, count: int) -> list[bool]:
    """`needs_input_grad` of the first `count` inputs, less those that a gradient penalty does not ask for."""
    needed = list(ctx.needs_input_grad[:count])
    if torch.is_grad_enabled():
        for i, (node, _) in enumerate(ctx.next_functions[:count]):
            # The engine refuses the question for a leaf.
            needed[i] = needed[i] and (hasattr(node, "variable") or torch._C._will_engine_execute_node(node))
    return needed
