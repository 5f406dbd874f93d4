"""Running a whole model, forward and backward, and leaving no trace of it."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from hitfast.nn.patching.replay import without_autocast_cache


def trial(model: nn.Module, inputs: Sequence[Any]) -> tuple[Tensor, Tensor]:
    """All float outputs in one vector, and in another the gradients of the parameters and inputs."""
    with _undone(model), torch.enable_grad(), without_autocast_cache():
        leaves: list[Tensor] = [x for x in model.parameters() if x.requires_grad]

        def fresh(x: Tensor) -> Tensor:
            leaves.append(x.detach().requires_grad_(x.is_floating_point()))
            return leaves[-1].clone()  # the model may change it in place

        result = model(*tree_map_only(Tensor, fresh, tuple(inputs)))
        outputs = [y.flatten().cpu() for y in tree_leaves(result) if isinstance(y, Tensor) and y.is_floating_point()]
        if not outputs:
            raise ValueError("example_inputs cannot check a model that returns no float tensor")
        y, leaves = torch.cat(outputs).float(), [x for x in leaves if x.requires_grad]
        if not y.requires_grad:
            return y, y.new_zeros(1)
        upstream = torch.randn(y.shape, generator=torch.Generator().manual_seed(0), device="cpu")
        gradients = torch.autograd.grad(y, leaves, upstream, materialize_grads=True)
        return y.detach(), torch.cat([gradient.flatten().float().cpu() for gradient in gradients])


@contextmanager
def _undone(model: nn.Module) -> Iterator[None]:
    """Puts back the random states, each module's attributes, and the values of its parameters and buffers."""
    tables: list[Any] = [table for part in model.modules() for table in (vars(part), part._parameters, part._buffers)]
    entries = [dict(table) for table in tables]
    values = [(x, x.data, x.data.clone()) for x in chain(model.parameters(), model.buffers())]
    states = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng({x.device for x, *_ in values if x.is_cuda}, device_type="cuda"):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        for table, before in zip(tables, entries, strict=True):
            if isinstance(table, dict):  # a scripted module's are not
                table.clear()
                table.update(before)
        for x, memory, value in values:
            x.data = memory.copy_(value)
