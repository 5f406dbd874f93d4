"""`patch` and `unpatch`."""

import warnings
from collections.abc import Callable, Sequence
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from hitfast.nn.patching.plans import Plans, tolerance
from hitfast.nn.patching.report import Entry, Report, describe, rehearse
from hitfast.nn.patching.sandbox import own_class
from hitfast.nn.patching.trial import trial
from hitfast.ops import FallbackWarning
from hitfast.ops.selfcheck import relative_error

_PLANS = "_hitfast_plans"


def patch(
    model: nn.Module, example_inputs: Tensor | Sequence[Any] | None = None, *, cuda_graphs: bool = True
) -> Report:
    """Make this model run on the fused ops, in place. Its parameters, state dict, hooks and results stay as they are.

    Args:
        example_inputs: the arguments of one call. The whole model's outputs and gradients on them are compared before
            and after, and if they differ, nothing is replaced.
        cuda_graphs: whether calls that are too small to keep a GPU busy may be replayed as CUDA graphs.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"patch takes a torch.nn.Module, not {type(model).__name__}: call it on each network")
    inputs = (example_inputs,) if isinstance(example_inputs, Tensor) else example_inputs
    images = [x for x in tree_leaves(inputs) if isinstance(x, Tensor)]
    if inputs is not None and not (images and isinstance(inputs, tuple | list)):
        raise TypeError("example_inputs is a tensor, or a tuple of the model's arguments with a tensor among them")
    unpatch(model)
    expected = trial(model, inputs) if inputs else None
    plans = {module: rehearse(module) for module in model.modules()}
    report = describe(model, plans)
    for module, rehearsed in plans.items():
        if any(plan.graph for plan in rehearsed):
            module.__class__ = _patched_class(own_class(module))
            vars(module)[_PLANS] = Plans(cuda_graphs)
    if not inputs or expected is None:
        return report
    try:
        outputs, gradients = map(relative_error, trial(model, inputs), expected)
    except BaseException:
        unpatch(model)
        raise
    report.differences = outputs, gradients
    # Rounding flips the activation of a like share of values, and each flip changes a gradient by its whole size.
    if outputs <= (most := tolerance(images[0])) and gradients <= 2 * most**0.5:
        return report
    unpatch(model)
    reason = "gives other results when patched"
    warnings.warn(f"hitfast.patch leaves the whole {type(model).__name__}: it {reason}", FallbackWarning, stacklevel=2)
    return Report([], [Entry("", type(model).__name__, reason)], report.differences)


def unpatch(model: nn.Module) -> None:
    """Undo `patch`. A model that is not patched stays as it is."""
    for module in model.modules():
        if own_class(module) is not type(module):
            module.__class__ = own_class(module)
        vars(module).pop(_PLANS, None)


@cache
def _patched_class(kind: Any) -> type[nn.Module]:
    """A subclass of the same name. A forward set on the instance would not follow `DataParallel`'s replicas."""
    own = kind.forward

    @wraps(own)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or _PLANS not in self.__dict__:  # a slice of a Sequential has none
            return own(self, *args, **kwargs)
        return self.__dict__[_PLANS].forward(self, own, args, kwargs)

    def reduce(self: nn.Module, _protocol: int) -> tuple[Any, ...]:
        return _blank, (kind,), self.__getstate__()

    def apply(self: nn.Module, function: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> nn.Module:
        if _PLANS in self.__dict__:  # `.to` and `.cpu` must free the memory that graphs hold
            self.__dict__[_PLANS].made.clear()
        return kind._apply(self, function, *args, **kwargs)

    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "__doc__": kind.__doc__}
    methods = {"forward": forward, "__reduce_ex__": reduce, "_apply": apply, "_unpatched_class": kind}
    return type(kind)(kind.__name__, (kind,), names | methods)


def _blank(kind: Any) -> nn.Module:
    """Pickles refer to this function by name."""
    patched = _patched_class(kind)
    return patched.__new__(patched)
