"""Saying what `patch` does with a model."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import nn

from hitfast.nn.patching.plans import Plan, is_sequential, make_plan
from hitfast.nn.patching.sandbox import Refusal
from hitfast.nn.patching.watch import Watch

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_NOTHING_TO_GAIN = "has no known norm, and nothing else to fuse"


class Entry(NamedTuple):
    path: str  # as in `named_modules`, with a slice for a run of a Sequential's layers
    kind: str  # the name of the class
    detail: str  # what was fused, or why nothing was


@dataclass
class Report:
    replaced: list[Entry] = field(default_factory=list)
    left: list[Entry] = field(default_factory=list)
    differences: tuple[float, float] | None = None  # relative, of outputs and of gradients, on the example inputs

    def __str__(self) -> str:
        entries = [entry._replace(path=entry.path or "(model)") for entry in (*self.replaced, *self.left)]
        widths = [max((len(entry[column]) for entry in entries), default=0) for column in range(2)]
        rows = [f"  {path:{widths[0]}}  {kind:{widths[1]}}  {detail}" for path, kind, detail in entries]
        lines = ["Replaced:" if self.replaced else "Replaced nothing.", *rows[: len(self.replaced)]]
        if self.left:
            lines += ["Left as written:", *rows[len(self.replaced) :]]
        if self.differences:
            lines.append(
                "On the example inputs, outputs differ by {:.1e} and gradients by {:.1e}.".format(*self.differences)
            )
        return "\n".join(lines)


def rehearse(module: nn.Module) -> list[Plan]:
    """The plans for a call on a GPU, with a tensor for each argument that has no default."""
    if reason := _unpatchable(module):
        return [Plan(Watch(module), refusal=Refusal(reason))]
    x = torch.empty(0)
    if not is_sequential(module):
        parameters = inspect.signature(module.forward).parameters.values()
        required = tuple(x for p in parameters if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD)
        return [make_plan(module, 0, required, {}, gpu=True)]
    plans: list[Plan] = []
    while (start := plans[-1].stop if plans else 0) < len(module._modules):
        plans.append(make_plan(module, start, (x,), {}, gpu=True))
    return plans


def _unpatchable(module: nn.Module) -> str:
    if "forward" in vars(module) or isinstance(module, torch.jit.ScriptModule):
        return "has a forward of its own instance"
    kind = type(module)
    if (kind.__reduce_ex__, kind.__reduce__) != (object.__reduce_ex__, object.__reduce__) or hasattr(
        kind, "__deepcopy__"
    ):
        return "has its own way of being copied"
    return ""


def describe(model: nn.Module, plans: dict[nn.Module, list[Plan]]) -> Report:
    replaced: dict[str, Entry] = {}
    left: dict[str, Entry] = {}
    for is_replaced, entry in _entries(model, "", plans):
        (replaced if is_replaced else left).setdefault(entry.path, entry)
    return Report(list(replaced.values()), list(left.values()))


def _entries(module: nn.Module, path: str, plans: dict[nn.Module, list[Plan]]) -> Iterator[tuple[bool, Entry]]:
    """Only the outermost replacement is listed. Its parts serve when the host calls them itself."""
    kind, start = type(module).__name__, 0
    is_run = is_sequential(module) and not _unpatchable(module)
    for plan in plans[module]:
        children = list(module._modules.items())[start : plan.stop] if is_run else list(module.named_children())
        where = f"{path}[{start}:{plan.stop}]" if is_run and len(plans[module]) > 1 else path
        start = plan.stop
        if plan.graph:
            yield True, Entry(where, kind, ", ".join(f"{label}: {count}" for label, count in plan.done.items()))
        elif not plan.refusal:
            if children or not type(module).__module__.startswith("torch."):
                yield False, Entry(where, kind, _NOTHING_TO_GAIN)
        else:
            if culprit := plan.refusal.culprit:
                if not is_run:
                    yield False, Entry(path, kind, f"calls {culprit}")
                inner = type(module.get_submodule(culprit)).__name__
                yield False, Entry(f"{path}.{culprit}".lstrip("."), inner, str(plan.refusal))
            elif not isinstance(module, _CONTAINERS):
                yield False, Entry(path, kind, str(plan.refusal))
            for name, child in children:
                if child is not None:
                    yield from _entries(child, f"{path}.{name}".lstrip("."), plans)
