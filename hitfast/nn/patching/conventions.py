"""Telling which norm a hand-written module computes, by running its code on small float64 tensors."""

from collections.abc import Callable, Hashable, Iterator
from itertools import permutations, product
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hitfast.nn.patching.sandbox import Place, Refusal, Sandbox, is_setting, own_class, refuse
from hitfast.nn.patching.sizes import BatchSize, blind, is_blind
from hitfast.nn.patching.watch import Watch
from hitfast.ops.norm_reference import NormOptions, norm_reference
from hitfast.ops.selfcheck import relative_error

TORCH_NORM_RANKS = {nn.InstanceNorm1d: 3, nn.InstanceNorm2d: 4, nn.InstanceNorm3d: 5}

# Smooth, deterministic and blind to values. So code made of these that agrees on random inputs agrees on all,
# and so do its gradients: there is no clamp, branch on a value or detach for a probe to miss.
_SMOOTH = {
    *("add", "sub", "rsub", "mul", "div", "truediv", "rdiv", "rtruediv", "radd", "rmul", "neg", "reciprocal"),
    *("pow", "square", "sqrt", "rsqrt", "addcmul", "sum", "mean", "var", "std", "var_mean", "std_mean"),
    *("batch_norm", "instance_norm", "group_norm", "layer_norm"),
    *("view", "view_as", "reshape", "flatten", "squeeze", "unsqueeze", "expand", "expand_as", "repeat", "getitem"),
    *("chunk", "split", "contiguous", "clone", "float", "to", "type_as"),
    *("size", "shape", "dim", "ndim", "numel", "dtype"),
}
_BOOKKEEPING = {*vars(nn.Module()), "_is_replica"} - {"training"}
_USUAL_EPS = (1e-5, 1e-6, 1e-8)
_TOLERANCE = 2e-6  # the code may compute in float32
_PROBES = ((2, 1.0), (1, 1.0), (3, 1e-4))  # batch and deviation: the last shows where eps goes, and its size
_SIDES = {4: (2, 3), 3: (5,), 5: (2, 1, 3)}


class Convention(NamedTuple):
    options: NormOptions
    rank: int
    source: str  # of the scale and shift: "none", "attributes", "assigned", "arguments" or "projection"
    where: tuple[Any, ...]  # their two names, or positions among the arguments; a projection's halves, then its name
    watch: Watch  # the settings and globals that the code read


_known: dict[Hashable, Convention | None] = {}


def recognise(module: nn.Module, arguments: int) -> Convention | None:
    """The norm that the module computes from this many tensors, if it is one. It is not called, and not changed."""
    if not 1 <= arguments <= 3 or len(module._modules) > 2 or own_class(module).__module__.startswith("torch."):
        return None
    key = arguments, _fingerprint(module), *((name, _fingerprint(child)) for name, child in module.named_children())
    if key not in _known or ((found := _known[key]) and found.watch.tensors(module) is None):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            _known[key] = next(_matches(module, arguments), None)
    return _known[key]


def settings(module: nn.Module) -> list[str]:
    """The attributes on which a verdict may depend."""
    return [name for name, value in vars(module).items() if is_setting(value) and name not in _BOOKKEEPING]


def _fingerprint(module: nn.Module) -> Hashable:
    values = repr([(name, getattr(module, name)) for name in settings(module)])
    return own_class(module), values, tuple((name, x.shape) for name, x in _held(module).items())


def parameters(module: nn.Module) -> dict[str, Tensor]:
    """Its own. In a replica of `DataParallel` they are plain attributes, and listed apart."""
    return vars(module).get("_former_parameters") or dict(module.named_parameters(recurse=False))


def _held(module: nn.Module) -> dict[str, Tensor]:
    return parameters(module) | dict(module.named_buffers(recurse=False))


def _assigned(module: nn.Module) -> tuple[str, ...]:
    """MUNIT's host assigns a flat scale and shift as plain attributes before each call."""
    return ("weight", "bias") if {"weight", "bias"} <= vars(module).keys() - parameters(module) else ()


def _sources(module: nn.Module, arguments: int) -> Iterator[tuple[str, list[tuple[Any, ...]]]]:
    others = [name for name, child in module.named_children() if own_class(child) not in TORCH_NORM_RANKS]
    if arguments == 2 and len(others) == 1:
        yield "projection", [(0, 1, *others), (1, 0, *others)]
    elif arguments == 3 and not others:
        yield "arguments", [(1, 2), (2, 1)]
    elif arguments == 1 and not others:
        names = list(parameters(module))
        if len(names) == 2:
            yield "attributes", list(permutations(names))
        elif not names:
            yield "none", [()]
        if _assigned(module):
            yield "assigned", [_assigned(module)]


def _channels(module: nn.Module) -> int | None:
    """The number that the module is built for, if any."""
    for part in module.modules():
        if isinstance(count := vars(part).get("num_features"), int):
            return count
    for part in module.modules():
        if isinstance(part, nn.Linear):
            return part.out_features // 2
    return next((x.numel() for x in parameters(module).values()), None)


def _matches(module: nn.Module, arguments: int) -> Iterator[Convention]:
    for (source, places), rank in product(_sources(module, arguments), _SIDES):
        try:
            probes = [_Probe(module, source, rank, *probe) for probe in _PROBES]
        except Refusal:
            continue
        watch = Watch(module)
        for probe in probes:
            watch.adopt(0, probe.watch)
        values = [*watch.values(), *(getattr(child, name) for child in module.children() for name in settings(child))]
        eps_values = dict.fromkeys([*(x for x in values if type(x) is float and 0 <= x <= 0.1), *_USUAL_EPS])
        flags = (False, True)
        for per_sample, eps, outside, correction, offset in product(flags, eps_values, flags, (0, 1), (0.0, 1.0)):
            options = NormOptions(per_sample, eps, outside, correction, offset)
            for where in places:
                if all(probe.agrees(options, where) for probe in probes):
                    yield Convention(options, rank, source, where, watch)


class _OnlySmooth(TorchFunctionMode):
    def __init__(self, channels: int | None) -> None:
        super().__init__()
        self._fixed = (channels, 2 * channels) if channels else ()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if (name[2:-2] if name.startswith("__") else name) not in _SMOOTH or "rounding_mode" in (kwargs or {}):
            refuse(f"uses {name}")
        result = func(*args, **(kwargs or {}))
        if name not in ("size", "shape"):
            return blind(result) if name == "numel" else result
        sizes = tuple(self._size(axis, size) for axis, size in enumerate(args[0].shape))
        axes = (*args[1:], *(kwargs or {}).values())
        return sizes[axes[0]] if axes else sizes

    def _size(self, axis: int, size: int) -> int:
        return BatchSize(size) if axis == 0 else size if axis == 1 and size in self._fixed else blind(size)


class _Probe(Sandbox):
    """One run of the module's code, with random values for its input and for every tensor that it holds."""

    def __init__(self, module: nn.Module, source: str, rank: int, batch: int, deviation: float) -> None:
        super().__init__(module)
        generator, channels = torch.Generator().manual_seed(batch), _channels(module) or 6

        def draw(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")

        self._source, self._style = source, object()
        self._x = (draw(batch, channels, *_SIDES[rank]) + draw(batch, channels, *[1] * (rank - 2))) * deviation
        self._projected = draw(batch, 2 * channels)
        self._arguments: list[Any] = [self._x]
        if source == "arguments":
            self._arguments += [draw(batch, channels), draw(batch, channels)]
        elif source == "projection":
            self._arguments.append(self._style)
        self._tensors = {name: draw(*x.shape).abs() for name, x in _held(module).items()}
        if source == "assigned":
            self._tensors |= {name: draw(batch * channels) for name in _assigned(module)}
        before = {name: x.clone() for name, x in self._tensors.items()}
        with _OnlySmooth(_channels(module)):
            self._y = self.call(self.root, *self._arguments)
        if not all(torch.equal(x, self._tensors[name]) for name, x in before.items()):
            refuse("updates a buffer")
        if not isinstance(self._y, Tensor) or self._y.shape != self._x.shape:
            refuse("changes the shape")

    def agrees(self, options: NormOptions, where: tuple[Any, ...]) -> bool:
        if self._source == "none":
            return relative_error(self._y, norm_reference(self._x, None, None, None, options)) < _TOLERANCE
        table: Any = {"projection": self._projected.chunk(2, 1), "arguments": self._arguments}
        pair = [table.get(self._source, self._tensors)[key] for key in where[:2]]
        if any(x.numel() % self._x.shape[1] for x in pair):
            return False
        gamma, beta = (x.reshape(-1, self._x.shape[1]) for x in pair)
        return relative_error(self._y, norm_reference(self._x, gamma, beta, None, options)) < _TOLERANCE

    def attribute(self, place: Place, name: str) -> Any:
        return self._tensors[name] if place is self.root and name in self._tensors else super().attribute(place, name)

    def builtin(self, name: str) -> Any:
        """None of them may turn a size into a plain number."""
        plain = super().builtin(name)
        if name == "len":
            return lambda x: x.size(0) if isinstance(x, Tensor) else len(x)
        if name == "float":
            return lambda x: x * 1.0 if is_blind(x) else float(x)
        if name in ("int", "range"):
            return lambda *args: refuse("branches on a size") if any(map(is_blind, args)) else plain(*args)
        return plain

    def tensor(self, place: Place, name: str) -> Tensor:
        refuse(f"reads {name}")

    def function(self, function: Any) -> Callable[..., Any] | None:
        is_torchs = any(getattr(space, function.__name__, None) is function for space in (torch, F))
        return function if is_torchs and function.__name__ in _SMOOTH else None

    def call(self, place: Place, *args: Any, **kwargs: Any) -> Any:
        module = place.module
        if place is self.root:
            return super().call(place, *args, **kwargs)
        if own_class(module) in TORCH_NORM_RANKS:
            if module.affine or module.track_running_stats or args[0].ndim != TORCH_NORM_RANKS[own_class(module)]:
                refuse("holds a norm with a state")
            return F.instance_norm(args[0], eps=module.eps)
        return self._projected if len(args) == 1 and args[0] is self._style and not kwargs else refuse("is no AdaIN")
