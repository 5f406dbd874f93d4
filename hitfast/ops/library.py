"""Making a kernel an operator that autograd, torch.compile and torch.export understand."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Function = Callable[..., Any]

_library = torch.library.Library("hitfast", "FRAGMENT")


def define_operator(
    schema: str,
    run: Function,
    fake: Function,
    *,
    save: Callable[..., None] | None = None,
    backward: Function | None = None,
    scratch: bool = False,
) -> Function:
    """Register `torch.ops.hitfast.<name>`, and return the function to call it by, with positional arguments.

    Only tracers need the dispatcher. Eager calls skip it, since it costs more host time than a small kernel runs.

    Args:
        run: allocates the outputs and launches the kernel.
        fake: only allocates them, with the same strides.
        save, backward: `setup_context(ctx, inputs, output)` and `backward` of an `autograd.Function`. The arguments
            after the last tensor need no gradient, not even None.
        scratch: the outputs after the first are only for `save`. The caller and `backward` see the first alone.
    """
    name = _library.define(schema)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"hitfast::{name}", fake, lib=_library)
    operator = getattr(torch.ops.hitfast, name).default
    differentiable = None
    if save and backward:
        arguments = operator._schema.arguments
        tensors = max(i + 1 for i, argument in enumerate(arguments) if "Tensor" in str(argument.type))
        _register_autograd(operator, save, backward, scratch, len(arguments))
        differentiable = _eager_autograd(name, run, save, backward, scratch)

    def call(*inputs: Any) -> Any:
        if needs_dispatcher():
            output = operator(*inputs)
        elif differentiable and records_gradients():
            # Autograd takes long over each argument that is no tensor, so those travel as one.
            return differentiable(*inputs[:tensors], inputs)
        else:
            output = run(*inputs)
        return output[0] if scratch else output

    return call


def _register_autograd(operator: Any, save: Function, backward: Function, scratch: bool, arguments: int) -> None:
    def setup(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        save(ctx, inputs, output)
        if scratch:
            ctx.mark_non_differentiable(*output[1:])
            ctx.set_materialize_grads(False)  # or autograd would launch a kernel to fill their gradients with zeros

    def differentiate(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        found = backward(ctx, *grads) if not scratch else () if grads[0] is None else backward(ctx, grads[0])
        return *found, *[None] * (arguments - len(found))

    torch.library.register_autograd(operator, differentiate, setup_context=setup, lib=_library)


def _eager_autograd(name: str, run: Function, save: Function, backward: Function, scratch: bool) -> Function:
    """Takes the tensors, and then all the inputs in a tuple."""

    def forward(ctx: Any, *arguments: Any) -> Any:
        output = run(*arguments[-1])
        save(ctx, arguments[-1], output)
        return output[0] if scratch else output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(lambda *given: (*backward(*given), None))}
    return unwrapped_apply(type(name.title().replace("_", ""), (torch.autograd.Function,), methods))


def unwrapped_apply(function: Any) -> Function:
    """An `autograd.Function`'s `apply`, less a Python wrapper for torch.func."""
    return super(torch.autograd.Function, function).apply


def records_gradients() -> bool:
    return torch.is_grad_enabled() and not torch.is_inference_mode_enabled()


def needs_dispatcher() -> bool:
    """Whether a tracer or a dispatch mode is waiting to see each operator."""
    return torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0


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
