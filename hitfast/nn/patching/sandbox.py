"""Running a module's own code where it can reach nothing but known functions and a read-only view of the module.

So a run has no side effect, and cannot depend on anything that is not watched: no random draw, clock or global flag.
"""

import builtins
import dis
import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cache, partial
from types import CodeType, FunctionType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn
from torch.fx.immutable_collections import immutable_list
from torch.nn.modules.utils import _pair, _single

from hitfast.nn.patching.watch import PLAIN_TENSORS, Watch, is_intercepted

_BUILTINS = {
    *("abs", "all", "any", "float", "int", "max", "min", "sum"),
    *("enumerate", "len", "list", "range", "reversed", "tuple", "zip"),
}
_NAMESPACES = (torch, nn, nn.functional)
_HARMLESS = (math, math.sqrt, _pair, _single)
_SEQUENCES = (nn.Sequential, nn.ModuleList)
_REFUSED_CODE = {
    "PUSH_EXC_INFO": "has a try or with block",
    "STORE_GLOBAL": "sets a global",
    "IMPORT_NAME": "has an import",
}


class Refusal(Exception):
    """The code does something that cannot be taken over. The message completes "it ..."."""

    def __init__(self, reason: str, culprit: str | None = None) -> None:
        super().__init__(reason)
        self.culprit = culprit  # the path to the innermost module that was running


def refuse(reason: str) -> NoReturn:
    raise Refusal(reason)


def own_class(module: nn.Module) -> Any:
    """The class that the module had before it was patched."""
    return vars(type(module)).get("_unpatched_class", type(module))


def is_setting(value: Any) -> bool:
    """Whether it is a plain value, or a flat list of them."""
    if type(value) in (tuple, list, immutable_list, torch.Size):
        return all(is_setting(part) and not isinstance(part, list) for part in value)
    return value is None or type(value) in (bool, int, str, torch.dtype) or isinstance(value, float)


class Place(NamedTuple):
    """A module, its number in the watch and its path from the root."""

    module: Any
    number: int = 0
    path: str = ""


class Sandbox(ABC):
    """Subclasses say what stands for a tensor, and for each function of torch."""

    def __init__(self, root: nn.Module) -> None:
        self.watch, self.root = Watch(root), Place(root)
        self._places: dict[tuple[int, str], Place] = {}

    @abstractmethod
    def tensor(self, place: Place, name: str) -> Any: ...

    @abstractmethod
    def function(self, function: Any) -> Callable[..., Any] | None: ...

    def builtin(self, name: str) -> Any:
        return getattr(builtins, name) if name in _BUILTINS else refuse(f"uses {name}")

    def forward(self, place: Place, *args: Any, **kwargs: Any) -> Any:
        return self.attribute(place, "forward")(*args, **kwargs)

    def call(self, place: Place, *args: Any, **kwargs: Any) -> Any:
        """What calling the module gives. The root's hooks are not our concern: they run around the whole."""
        try:
            if place.number and is_intercepted(place.module):
                refuse("has a hook, or a forward of its own instance")
            if type(place.module).__call__ is not nn.Module.__call__:
                refuse("overrides __call__")
            return self.forward(place, *args, **kwargs)
        except Exception as error:
            refusal = error if isinstance(error, Refusal) else Refusal(f"cannot be followed ({error!r})")
            if refusal.culprit is None:
                refusal.culprit = place.path
            raise refusal from None

    def child(self, place: Place, name: str) -> Place:
        if (place.number, name) not in self._places:
            module = place.module._modules[name]
            if module is None:
                refuse(f"has None for its layer {name}")
            number = self.watch.child(place.number, name, module)
            self._places[place.number, name] = Place(module, number, f"{place.path}.{name}".lstrip("."))
        return self._places[place.number, name]

    def children(self, place: Place) -> list[Place]:
        self.watch.children(place.number, place.module)
        return [self.child(place, name) for name in place.module._modules]

    def attribute(self, place: Place, name: str) -> Any:
        module = place.module
        if module._modules.get(name) is not None:
            return _StandIn(self, self.child(place, name))
        if name == "forward" or name not in vars(module):
            inherited = inspect.getattr_static(own_class(module), name, None)
            if isinstance(inherited, FunctionType):
                if inherited is vars(nn.Module).get(name):
                    refuse(f"uses self.{name}")
                return partial(self._confine(inherited), _StandIn(self, place))
            if isinstance(inherited, staticmethod):
                return self._admit(inherited.__func__, name)
            if not is_setting(inherited):
                refuse(f"computes its {name} on demand")
        value = getattr(module, name)
        if type(value) in PLAIN_TENSORS:
            return self.tensor(place, name)
        admitted = self._admit(value, f"self.{name}")
        self.watch.setting(place.number, module, name)
        return admitted

    def _admit(self, value: Any, name: str) -> Any:
        """What the code gets in place of a value from outside."""
        if is_setting(value):
            return immutable_list(value) if type(value) is list else value
        if any(value is known for known in _HARMLESS):
            return value
        if any(value is known for known in _NAMESPACES):
            return _Namespace(lambda attribute: self._admit(getattr(value, attribute), f"{name}.{attribute}"))
        if inspect.isroutine(value) and (known := self.function(value)):
            return known
        if isinstance(value, FunctionType) and not value.__module__.startswith("torch."):
            return self._confine(value)
        refuse(f"uses {name}")

    def _confine(self, function: FunctionType) -> FunctionType:
        if function.__closure__:
            refuse("uses super(), a decorator or a closure")
        _check_code(function.__code__)

        def look_up(name: str) -> Any:
            if name not in function.__globals__:
                return self.builtin(name)
            if is_setting(function.__globals__[name]):
                self.watch.constant(function.__globals__, name)
            return self._admit(function.__globals__[name], name)

        defaults = tuple(self._admit(value, "a default argument") for value in function.__defaults__ or ())
        confined = FunctionType(function.__code__, _Globals(look_up), function.__name__, defaults)
        confined.__kwdefaults__ = {name: self._admit(x, name) for name, x in (function.__kwdefaults__ or {}).items()}
        return confined


@cache
def _check_code(code: CodeType) -> None:
    for instruction in dis.get_instructions(code):
        if instruction.opname in _REFUSED_CODE:
            refuse(_REFUSED_CODE[instruction.opname])
        if isinstance(instruction.argval, CodeType):
            _check_code(instruction.argval)


class _Globals(dict[str, Any]):
    def __init__(self, look_up: Callable[[str], Any]) -> None:
        super().__init__(__builtins__={})
        self._look_up = look_up

    def __missing__(self, name: str) -> Any:
        return self._look_up(name)


class _Namespace:
    """Hands every read of an attribute to a function, and refuses every write."""

    def __init__(self, read: Callable[[str], Any]) -> None:
        object.__setattr__(self, "read", read)

    def __getattribute__(self, name: str) -> Any:
        return object.__getattribute__(self, "read")(name)

    def __setattr__(self, name: str, value: Any) -> None:
        refuse(f"sets the attribute {name}")


class _StandIn(_Namespace):
    """What the code sees as a module."""

    def __init__(self, sandbox: Sandbox, place: Place) -> None:
        super().__init__(partial(sandbox.attribute, place))
        object.__setattr__(self, "home", (sandbox, place))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        sandbox, place = object.__getattribute__(self, "home")
        return sandbox.call(place, *args, **kwargs)

    def __iter__(self) -> Iterator["_StandIn"]:
        return iter(_layers(self))

    def __len__(self) -> int:
        return len(_layers(self))

    def __getitem__(self, index: int | slice) -> Any:
        return _layers(self)[index]

    def __bool__(self) -> bool:
        module = object.__getattribute__(self, "home")[1].module
        return bool(_layers(self)) if hasattr(module, "__len__") or hasattr(module, "__bool__") else True


def _layers(stand_in: _StandIn) -> tuple[_StandIn, ...]:
    sandbox, place = object.__getattribute__(stand_in, "home")
    if not any(getattr(type(place.module), "__iter__", None) is kind.__iter__ for kind in _SEQUENCES):
        refuse(f"uses a {type(place.module).__name__} as a container")
    return tuple(_StandIn(sandbox, child) for child in sandbox.children(place))
