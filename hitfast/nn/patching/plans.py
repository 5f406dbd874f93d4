"""Choosing, for each call of a patched module, between a fused program and the module's own forward."""

import threading
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.immutable_collections import immutable_list
from torch.nn.modules import module as torch_module

from hitfast.nn.patching import steps
from hitfast.nn.patching.fusion import CONVOLUTIONS, fuse
from hitfast.nn.patching.replay import Program, Replayer, without_autocast_cache
from hitfast.nn.patching.sandbox import Refusal, is_setting, own_class, refuse
from hitfast.nn.patching.tracing import Tracer, Value
from hitfast.nn.patching.watch import PLAIN_TENSORS, Watch
from hitfast.ops import FallbackError, FallbackWarning
from hitfast.ops.autocast import convolution_dtype
from hitfast.ops.dispatch import unsupported_context
from hitfast.ops.launch import is_capturing, on_gpu
from hitfast.ops.selfcheck import relative_error

# For each module, or each run of a Sequential. Past it something may change with every call, so that tracing cannot
# pay. Then only one miss in so many replaces a plan, which is enough to catch up once a setting settles.
_MOST_PLANS, _MISSES_PER_TRACE = 16, 64


@dataclass
class Plan:
    """What to do for one kind of call, for as long as `watch` holds."""

    watch: Watch
    stop: int = 0  # in a Sequential, the layer after the last that it covers
    graph: fx.Graph | None = None  # None if it was refused, or if there is nothing to gain
    done: Counter[str] = field(default_factory=Counter)
    refusal: Refusal | None = None
    run: Program | None = None  # once the graph has passed its check. Without it, the module's own code runs


def is_sequential(module: nn.Module) -> bool:
    kind = own_class(module)
    is_stock = issubclass(kind, nn.Sequential) and kind.forward is nn.Sequential.forward
    return is_stock and kind.__iter__ is nn.Sequential.__iter__


def make_plan(module: nn.Module, start: int, args: tuple[Any, ...], kwargs: dict[str, Any], gpu: bool) -> Plan:
    """Trace a call; of a Sequential, as many layers from `start` on as can be followed."""
    tracer = Tracer(module)
    args, kwargs = _replace_tensors(args, kwargs, lambda _: tracer.input())
    plan, result = Plan(tracer.watch, start), None
    try:
        if is_sequential(module):
            (y,) = args
            for place in tracer.children(tracer.root)[start:]:
                y = tracer.call(place, y)
                result, plan.stop = _node(y), plan.stop + 1
        else:
            result = _node(tracer.call(tracer.root, *args, **kwargs))
    except Refusal as refusal:
        if result is None:
            plan.refusal, plan.stop = Refusal(str(refusal), refusal.culprit), start + 1  # without its frames
            return plan
    tracer.graph.output(result)
    plan.done = fuse(tracer.graph, gpu)
    plan.graph = tracer.graph if plan.done else None
    return plan


def _node(result: Any) -> fx.Node:
    return result.node if type(result) is Value and not result.is_size else refuse("does not return one tensor")


def _replace_tensors(args: Any, kwargs: dict[str, Any], change: Callable[[Tensor], Any]) -> tuple[Any, dict[str, Any]]:
    def replaced(x: Any) -> Any:
        if type(x) in (tuple, list):
            return (tuple if type(x) is tuple else immutable_list)(map(replaced, x))
        return change(x) if isinstance(x, Tensor) else x

    return replaced(args), {name: replaced(x) for name, x in kwargs.items()}


def _signature(x: Any, tensors: list[Tensor]) -> Any:
    """All that a plan may assume about an argument, which is not its size. Collects the tensors."""
    if type(x) in PLAIN_TENSORS and x.layout == torch.strided and x.numel() and (x.is_cuda or x.is_cpu):
        tensors.append(x)
        return x.dtype, x.device, x.ndim, steps.layout_of(x)
    if type(x) in (tuple, list):
        return type(x), *(_signature(part, tensors) for part in x)
    return (type(x), x) if is_setting(x) else refuse("takes something other than tensors and plain values")


class _Checking(threading.local):
    active = False  # this thread is running an original, in which nothing may be patched


_checking = _Checking()


@contextmanager
def _as_unpatched() -> Iterator[None]:
    _checking.active = True
    try:
        yield
    finally:
        _checking.active = False


def tolerance(x: Tensor) -> float:
    """How far rounding may take two runs of a deep network on x apart. cuDNN rounds float32 to TF32."""
    return {torch.bfloat16: 0.3, torch.float16: 0.05}.get(convolution_dtype(x), 0.02 if x.is_cuda else 1e-3)


def _checked(graph: fx.Graph, own: Callable[..., Any], args: Any, kwargs: Any, held: list[Tensor]) -> Program:
    """The graph as a function, if it agrees with the original, which the trace showed to have no side effect.

    Both get random values, since on a blank image a norm only magnifies rounding errors. The original's result also
    shows the dtype and layout that the host is used to.
    """
    given: list[Tensor] = []

    def scramble(x: Tensor) -> Tensor:
        generator = torch.Generator(x.device).manual_seed(len(given))
        if x.is_floating_point():
            # Each sample and channel gets statistics of its own, or one kind of norm would pass for another.
            scale, shift = x.new_empty(2, *x.shape[:2], *[1] * (x.ndim - 2)).uniform_(generator=generator)
            x = torch.empty_like(x).uniform_(generator=generator).mul_(scale + 0.5).add_(shift)
        given.append(x)
        return x

    program = fx.GraphModule({}, graph).forward
    with torch.no_grad(), without_autocast_cache(), _as_unpatched():
        args, kwargs = _replace_tensors(args, kwargs, scramble)
        expected = own(*args, **kwargs)
        try:
            found = program(*given, *held)
            difference = relative_error(found, expected.float()) if found.shape == expected.shape else float("inf")
        except (FallbackError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # such as an image without a batch axis
            refuse(f"got inputs that the ops do not take ({error})")
    if difference > tolerance(given[0]):
        refuse(f"differs from its fused form by {difference:.1e}")
    dtype, layout = expected.dtype, steps.layout_of(expected)
    return lambda *tensors: steps.convert(program(*tensors), dtype, layout)


class Plans:
    """The plans of one module. A copy or a pickle starts again with none, and refers to this class by name."""

    def __init__(self, cuda_graphs: bool) -> None:
        self.cuda_graphs = cuda_graphs
        self.made: dict[int, list[tuple[Hashable, Plan]]] = {}  # by the layer at which they start
        self._misses: Counter[int] = Counter()

    def __reduce__(self) -> tuple[Any, ...]:
        return Plans, (self.cuda_graphs,)

    def forward(self, module: nn.Module, own: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if _checking.active or torch_module._has_any_global_hook():
            return own(module, *args, **kwargs)
        if not is_sequential(module):
            run, _ = self._choose(module, 0, args, kwargs)
            return run() if run else own(module, *args, **kwargs)
        if len(args) != 1 or kwargs:
            return own(module, *args, **kwargs)
        x, start = args[0], 0
        while start < len(module._modules):
            run, stop = self._choose(module, start, (x,), kwargs)
            x, start = run() if run else _run_layers(module, start, stop, x), stop
        return x

    def _choose(self, module: nn.Module, start: int, args: Any, kwargs: Any) -> tuple[Callable[[], Tensor] | None, int]:
        """The fused form of this call if there is one, and the layer at which a Sequential goes on."""
        given: list[Tensor] = []
        try:
            signature = _signature((args, *kwargs.items()), given)
        except Refusal:
            return None, start + 1
        if not given or unsupported_context(x := given[0]):
            return None, start + 1
        autocast = torch.is_autocast_enabled(x.device.type) and torch.get_autocast_dtype(x.device.type)
        key, made = (signature, on_gpu(x), autocast), self.made.get(start, [])
        # The lists are replaced, never changed: DataParallel's threads share them.
        for index, (known, plan) in enumerate(made):
            if known == key and (held := plan.watch.tensors(module)) is not None:
                if index and len(made) >= _MOST_PLANS:
                    self.made[start] = [made[index], *made[:index], *made[index + 1 :]]
                return plan.run and partial(plan.run, *given, *held), plan.stop
        self._misses[start] += 1
        if (len(made) >= _MOST_PLANS and self._misses[start] % _MISSES_PER_TRACE) or is_capturing(x.device):
            return None, start + 1
        for known, plan in made:
            if known == key and isinstance(plan.run, Replayer):  # the module has changed, perhaps for good
                plan.run.forget()
        plan = make_plan(module, start, args, kwargs, on_gpu(x))
        held = plan.watch.tensors(module)  # None if the host has yet to assign one
        if plan.graph and held is not None:
            own = partial(own_class(module).forward, module)
            if is_sequential(module):
                own = partial(_run_layers, module, start, plan.stop)
            try:
                plan.run = _checked(plan.graph, own, args, kwargs, held)
            except Refusal as refusal:
                warnings.warn(f"hitfast.patch leaves a {type(module).__name__}: it {refusal}", FallbackWarning, 2)
            # One convolution is too little work to repay the copies around a replay.
            is_long = sum(node.target in CONVOLUTIONS for node in plan.graph.nodes) > 1
            if plan.run and is_long and self.cuda_graphs and Replayer.serves(x):
                plan.run = Replayer(plan.run, len(given))
        self.made[start] = [(None if held is None else key, plan), *self.made.get(start, [])][:_MOST_PLANS]
        return plan.run and partial(plan.run, *given, *held or ()), plan.stop


def _run_layers(module: Any, start: int, stop: int, x: Any) -> Any:
    for layer in islice(module._modules.values(), start, stop):
        x = layer(x)
    return x
