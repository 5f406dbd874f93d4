"""Turning a module's forward into a graph of pure steps that holds for inputs of every size."""

import inspect
import operator
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.nn.modules.utils import _pair

from hitfast.nn.patching import steps
from hitfast.nn.patching.conventions import TORCH_NORM_RANKS, Convention, parameters, recognise, settings
from hitfast.nn.patching.sandbox import Place, Sandbox, is_setting, own_class, refuse
from hitfast.nn.patching.watch import is_intercepted
from hitfast.ops.norm_reference import NormOptions

# What is recorded as it is. None of it draws random numbers, changes an argument or depends on a layout.
_FUNCTIONS = {
    *(F.linear, F.conv1d, F.conv3d, F.conv_transpose1d, F.conv_transpose2d, F.pixel_shuffle),
    *(F.group_norm, F.layer_norm, F.normalize),
    *(F.adaptive_avg_pool2d, F.max_pool2d, F.tanh, F.sigmoid, F.gelu, F.softplus, F.prelu, F.silu, F.elu, F.selu),
    *(torch.cat, torch.tanh, torch.sigmoid, torch.sin, torch.exp, torch.sqrt, torch.rsqrt, torch.mean, torch.var),
    *(torch.sum, torch.pow, torch.clamp),
}
_METHODS = {"mean", "sum", "var", "std", "pow", "square", "sqrt", "rsqrt", "exp", "tanh", "sigmoid", "clamp", "repeat"}
_VIEWS = {"reshape", "flatten", "squeeze", "unsqueeze", "expand", "expand_as", "contiguous", "float", "type_as"}
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "pow")


class Value:
    """Stands for a tensor or a size. A change in place points it at a new node, which all who hold it then see."""

    __slots__ = ("is_size", "node", "tracer", "writable")

    def __init__(self, tracer: "Tracer", node: fx.Node, *, writable: bool, is_size: bool = False) -> None:
        self.tracer, self.node, self.is_size = tracer, node, is_size
        self.writable = writable  # it was made in the trace, and shares its memory with no other value

    def overwrite(self, result: "Value") -> "Value":
        if not self.writable:
            refuse("changes its input, a parameter or a view in place")
        self.node = result.node
        return self

    def size(self, *axis: int) -> "Value":
        return self.tracer.record("size", self, *axis, is_size=True)

    @property
    def shape(self) -> "Value":
        return self.size()

    def view(self, *shape: Any) -> "Value":
        return self.tracer.view("reshape", self, *shape)  # it may be channels-last by now

    def chunk(self, chunks: int, dim: int = 0) -> tuple["Value", ...]:
        parts = self.tracer.view("chunk", self, chunks, dim)
        return tuple(parts[index] for index in range(chunks))

    def __getitem__(self, index: Any) -> "Value":
        return self.tracer.view(operator.getitem, self, index)

    def __neg__(self) -> "Value":
        return self.tracer.record(operator.neg, self)

    def __getattr__(self, name: str) -> Callable[..., "Value"]:
        if name not in _METHODS | _VIEWS:
            refuse(f"uses Tensor.{name}")
        return partial(self.tracer.view if name in _VIEWS else self.tracer.record, name, self)

    def _decide(self, *_: Any) -> NoReturn:
        refuse("branches or loops on a tensor's values or sizes")

    __bool__ = __len__ = __iter__ = __index__ = __float__ = __hash__ = _decide
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _decide


def _define_arithmetic(name: str) -> None:
    op = getattr(operator, name)
    setattr(Value, f"__{name}__", lambda x, other: x.tracer.record(op, x, other))
    setattr(Value, f"__r{name}__", lambda x, other: x.tracer.record(op, other, x))
    setattr(Value, f"__i{name}__", lambda x, other: op(x, other) if x.is_size else x.overwrite(op(x, other)))


for _name in _ARITHMETIC:
    _define_arithmetic(_name)


class Tracer(Sandbox):
    """The graph's inputs are the call's tensors, then those of `watch`."""

    def __init__(self, root: nn.Module) -> None:
        super().__init__(root)
        self.graph = fx.Graph()
        self._held: dict[tuple[int, str], Value] = {}
        self._last_input: fx.Node | None = None
        self._functions: dict[Any, Callable[..., Any]] = {
            F.conv2d: self._conv,
            F.pad: self._pad,
            F.relu: lambda x, inplace=False: self._activate(x, 0.0, inplace),
            torch.relu: lambda x: self._activate(x, 0.0),
            F.leaky_relu: self._activate,
            F.interpolate: self._interpolate,
            F.avg_pool2d: self._pool,
            F.dropout: self._dropout,
            F.dropout2d: self._dropout,
            torch.chunk: Value.chunk,
        }

    def input(self) -> Value:
        with self.graph.inserting_after(self._last_input) if self._last_input else self.graph.inserting_before():
            self._last_input = self.graph.placeholder(f"x{len(self.graph.nodes)}")
        return Value(self, self._last_input, writable=False)

    def record(self, target: Any, *args: Any, is_size: bool = False, **kwargs: Any) -> Value:
        operands: list[Value] = []

        def argument(x: Any) -> Any:
            if type(x) is Value:
                operands.append(x)
                return x.node
            if isinstance(x, float):
                return float(x)  # NumPy's does not print as a literal
            return x if is_setting(x) or x is ... else refuse("hands a function something other than tensors")

        if "out" in kwargs:
            refuse("writes into an out= argument")
        create = self.graph.call_method if isinstance(target, str) else self.graph.call_function
        node = create(target, fx.node.map_aggregate(args, argument), fx.node.map_aggregate(kwargs, argument))  # type: ignore[arg-type]
        is_size = is_size or all(x.is_size for x in operands)
        node.meta["is_size"] = is_size
        return Value(self, node, writable=not is_size, is_size=is_size)

    def view(self, target: Any, x: Value, *args: Any, **kwargs: Any) -> Value:
        result = self.record(target, x, *args, **kwargs)
        x.writable = result.writable = False
        return result

    def tensor(self, place: Place, name: str) -> Value:
        if (place.number, name) not in self._held:
            is_assigned = name in vars(place.module) and name not in parameters(place.module)
            shape = None if is_assigned else getattr(place.module, name).shape  # that one may follow the batch
            self.watch.tensor(place.number, name, shape)
            value = self._held[place.number, name] = self.input()
            value.node.meta["shape"] = shape
        return self._held[place.number, name]

    def function(self, function: Any) -> Callable[..., Any] | None:
        return partial(self._as_written, function) if function in _FUNCTIONS else self._functions.get(function)

    def forward(self, place: Place, *args: Any, **kwargs: Any) -> Any:
        kind = own_class(place.module)
        if len(args) == 1 and not kwargs:
            if kind in TORCH_NORM_RANKS:
                return self._instance_norm(place, *args)
            if kind is nn.ConvTranspose2d:
                return self._conv_transpose(place, *args)
        if kind in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm):
            refuse("is a batch norm")
        if kind.__module__.startswith("hitfast."):
            refuse("runs on the ops already")
        if not kwargs and all(type(x) is Value for x in args) and (found := recognise(place.module, len(args))):
            return self._recognised_norm(place, found, args)
        return super().forward(place, *args, **kwargs)

    def _read(self, place: Place, names: Iterable[str]) -> dict[str, Any]:
        return {name: self.attribute(place, name) for name in names}

    def _instance_norm(self, place: Place, x: Value) -> Value:
        if self.attribute(place, "track_running_stats"):
            refuse("tracks running statistics")
        weight, bias, eps = self._read(place, ("weight", "bias", "eps")).values()
        return self._norm(x, weight, bias, TORCH_NORM_RANKS[own_class(place.module)], NormOptions(eps=eps))

    def _recognised_norm(self, place: Place, convention: Convention, args: tuple[Value, ...]) -> Value:
        options, rank, source, where, watch = convention
        self.watch.adopt(place.number, watch)
        for part in (place, *self.children(place)):
            self._read(part, settings(part.module))
            if part is not place and is_intercepted(part.module):
                return super().forward(place, *args)  # which is refused when it comes to that layer
        pair: list[Any] = [None, None]
        if source == "projection":
            projected = self.call(self.child(place, where[2]), args[1])
            halves = projected.flatten(1).chunk(2, 1)
            pair = [halves[index] for index in where[:2]]
        elif source != "none":
            pair = [args[key] if source == "arguments" else self.tensor(place, key) for key in where]
        return self._norm(args[0], pair[0], pair[1], rank, options)

    def _norm(self, x: Value, gamma: Any, beta: Any, rank: int, options: NormOptions) -> Value:
        formula = {name: getattr(options, name) for name in ("eps", "eps_outside", "correction", "scale_offset")}
        return self.record(steps.norm, x, gamma, beta, None, rank=rank, per_sample=options.per_sample, **formula)

    def _conv(
        self,
        input: Value,
        weight: Value,
        bias: Value | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Value:
        if isinstance(padding, str) or not is_setting(groups):
            return self.record(F.conv2d, input, weight, bias, stride, padding, dilation, groups)
        options = {"stride": _pair(stride), "padding": _pair(padding), "dilation": _pair(dilation), "groups": groups}
        return self.record(steps.conv, input, weight, bias, **options)

    def _conv_transpose(self, place: Place, x: Value) -> Value:
        options = self._read(place, ("stride", "padding", "output_padding", "groups", "dilation"))
        return self.record(steps.conv_transpose, x, *self._read(place, ("weight", "bias")).values(), **options)

    def _pad(self, input: Value, pad: Any, mode: str = "constant", value: float | None = None) -> Value:
        if not (is_setting(pad) and len(pad) == 4 and len(set(pad)) == 1 and pad[0] >= 0 and not value):
            return self.record(F.pad, input, pad, mode, value)
        return self.record(steps.pad, input, pad=pad[0], padding_mode="zeros" if mode == "constant" else mode)

    def _activate(self, input: Value, negative_slope: float = 0.01, inplace: bool = False) -> Value:
        y = self.record(steps.activate, input, slope=float(negative_slope))
        return input.overwrite(y) if inplace else y

    def _interpolate(self, *args: Any, **kwargs: Any) -> Value:
        given = inspect.signature(F.interpolate).bind(*args, **kwargs).arguments
        factor = given.get("scale_factor")
        if given.get("mode", "nearest") == "nearest" and is_setting(factor) and factor in (2, (2, 2)):
            return self.record(steps.upsample, given["input"])
        return self.record(F.interpolate, *args, **kwargs)

    def _pool(self, x: Value, *args: Any, **kwargs: Any) -> Value:
        names = ("kernel_size", "stride", "padding", "ceil_mode", "count_include_pad", "divisor_override")
        given = dict(zip(names, args, strict=False)) | kwargs
        if is_setting(tuple(given.values())):
            window = _pair(given["kernel_size"]), _pair(given.get("stride") or 2), _pair(given.get("padding", 0))
            if window == ((2, 2), (2, 2), (0, 0)) and not (given.get("ceil_mode") or given.get("divisor_override")):
                return self.record(steps.pool, x)
        return self.record(F.avg_pool2d, x, *args, **kwargs)

    def _dropout(self, input: Value, p: float = 0.5, training: bool = True, inplace: bool = False) -> Value:
        # In another layout the same random numbers would fall on other values.
        return refuse("draws random numbers") if training and p else input

    def _as_written(self, function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Value:
        if function not in (F.silu, F.elu, F.selu):
            return self.record(function, *args, **kwargs)
        given = inspect.signature(function).bind(*args, **kwargs).arguments
        x, inplace = given.pop("input"), given.pop("inplace", False)
        return x.overwrite(self.record(function, x, **given)) if inplace else self.record(function, x, **given)
