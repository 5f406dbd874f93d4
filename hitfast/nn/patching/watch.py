"""What a trace assumed about a tree of modules, and testing quickly that it still holds."""

from copy import copy
from dataclasses import dataclass, field
from typing import Any

from torch import Size, Tensor, nn

PLAIN_TENSORS = (Tensor, nn.Parameter)


def is_intercepted(module: nn.Module) -> bool:
    """Whether calling the module does more than run its class's `forward`."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or module._compiled_call_impl
        or "forward" in module.__dict__
    )


@dataclass
class _Assumptions:
    parent: int
    name: str
    kind: Any
    intercepted: bool
    own: dict[str, Any] = field(default_factory=dict)  # values in the module's __dict__
    inherited: dict[str, Any] = field(default_factory=dict)  # class attributes, and parameters that are None
    children: tuple[str, ...] | None = None  # of a container


class Watch:
    """Modules are known by number and found by name, so one watch also serves the replicas of `DataParallel`."""

    def __init__(self, root: nn.Module) -> None:
        self._modules = [_Assumptions(0, "", type(root), False)]
        self._tensors: list[tuple[int, str, Size | None]] = []
        self._globals: list[tuple[dict[str, Any], str, Any]] = []

    def child(self, parent: int, name: str, module: nn.Module) -> int:
        self._modules.append(_Assumptions(parent, name, type(module), is_intercepted(module)))
        return len(self._modules) - 1

    def children(self, index: int, module: nn.Module) -> None:
        self._modules[index].children = tuple(module._modules)

    def setting(self, index: int, module: nn.Module, name: str) -> None:
        assumed = self._modules[index]
        (assumed.own if name in vars(module) else assumed.inherited)[name] = copy(getattr(module, name))

    def tensor(self, index: int, name: str, shape: Size | None) -> None:
        self._tensors.append((index, name, shape))

    def constant(self, namespace: dict[str, Any], name: str) -> None:
        self._globals.append((namespace, name, copy(namespace[name])))

    def adopt(self, index: int, other: "Watch") -> None:
        """Also assume what another run did of its root's settings and of globals. That root is this module."""
        self._modules[index].own.update(other._modules[0].own)
        self._modules[index].inherited.update(other._modules[0].inherited)
        known = {(id(namespace), name) for namespace, name, _ in self._globals}
        self._globals += [entry for entry in other._globals if (id(entry[0]), entry[1]) not in known]

    def values(self) -> list[Any]:
        """Of the root's settings and the globals that were read."""
        root = self._modules[0]
        return [*root.own.values(), *root.inherited.values(), *(value for *_, value in self._globals)]

    def tensors(self, root: nn.Module) -> list[Tensor] | None:
        """The tensors that the trace read, as they are now, or None if an assumption no longer holds."""
        modules: list[nn.Module] = []
        for assumed in self._modules:
            module: Any = modules[assumed.parent]._modules.get(assumed.name) if modules else root
            kind = type(module)
            if (
                kind is not assumed.kind
                or (modules and is_intercepted(module) != assumed.intercepted)
                or not assumed.own.items() <= module.__dict__.items()
                or (assumed.children is not None and assumed.children != tuple(module._modules))
            ):
                return None
            for name, value in assumed.inherited.items():
                if getattr(module, name, self) != value:
                    return None
            modules.append(module)
        tensors = []
        for index, name, shape in self._tensors:
            tensor: Any = modules[index]._parameters.get(name)
            if tensor is None:
                tensor = getattr(modules[index], name, None)
            if type(tensor) not in PLAIN_TENSORS or (shape is not None and tensor.shape != shape):
                return None
            tensors.append(tensor)
        return None if any(space.get(name) != value for space, name, value in self._globals) else tensors
