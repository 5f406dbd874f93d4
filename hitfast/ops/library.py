"""Making a kernel an operator that autograd, torch.compile and torch.export understand."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_library = torch.library.Library("hitfast", "FRAGMENT")


def define_operator(
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    *,
    save: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """Register `torch.ops.hitfast.<name>`, and return the function to call it by, with positional arguments.

    Only tracers need the dispatcher. Eager calls skip it, since it costs more host time than a small kernel runs.

    Args:
        run: allocates the outputs and launches the kernel.
        fake: only allocates them, with the same strides.
        save, backward: `setup_context(ctx, inputs, output)` and `backward` of an `autograd.Function`.
    """
    name = _library.define(schema)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"hitfast::{name}", fake, lib=_library)
    operator = getattr(torch.ops.hitfast, name).default
    differentiable = run
    if save and backward:
        torch.library.register_autograd(operator, backward, setup_context=save, lib=_library)

        def forward(ctx: Any, *inputs: Any) -> Any:
            output = run(*inputs)
            save(ctx, inputs, output)
            return output

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        function: Any = type(name.title().replace("_", ""), (torch.autograd.Function,), methods)
        differentiable = super(torch.autograd.Function, function).apply  # skips a Python wrapper for torch.func

    def call(*inputs: Any) -> Any:
        if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
            return operator(*inputs)
        return differentiable(*inputs) if torch.is_grad_enabled() else run(*inputs)

    return call


def reference_gradients(
    reference: Callable[..., Tensor], inputs: Sequence[Tensor | None], needed: Sequence[bool], grad: Tensor
) -> list[Tensor | None]:
    """The gradients of `reference(*inputs)`, for a backward that its kernel cannot serve. Differentiable in turn."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Fresh views keep the gradients partial where one input was computed from another, or is the same tensor.
        views = [None if x is None else x.view_as(x) for x in inputs]
        wanted = [x for x, need in zip(views, needed, strict=True) if need and x is not None]
        found = iter(torch.autograd.grad(reference(*views), wanted, grad, create_graph=create_graph))
    return [next(found) if need and x is not None else None for x, need in zip(views, needed, strict=True)]
