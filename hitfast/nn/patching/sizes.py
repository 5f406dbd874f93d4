"""Sizes that a probed norm may compute with, but not decide by: a probe sees only a few small shapes."""

import operator
from typing import Any, NoReturn

from hitfast.nn.patching.sandbox import refuse


def _decide(*_: Any) -> NoReturn:
    refuse("branches on a size")


class _Int(int):
    pass


class _Float(float):
    pass


class BatchSize(_Int):
    """May be compared with 1, as in MUNIT's layer norm, since the probes take both branches."""

    def __eq__(self, other: object) -> bool:
        return _plain(self) == 1 if type(other) is int and other == 1 else _decide()

    def __ne__(self, other: object) -> bool:
        return not self == other


def blind(size: float) -> Any:
    return _Int(size) if isinstance(size, int) else _Float(size)


def is_blind(x: object) -> bool:
    return isinstance(x, _Int | _Float)


def _plain(x: Any) -> Any:
    return int.__int__(x) if isinstance(x, _Int) else float.__float__(x) if isinstance(x, _Float) else x


def _define_arithmetic(kind: type, name: str) -> None:
    def compute(*operands: Any) -> Any:
        if not all(isinstance(x, int | float) for x in operands):
            return NotImplemented
        return blind(getattr(operator, name)(*map(_plain, operands)))

    setattr(kind, f"__{name}__", compute)
    setattr(kind, f"__r{name}__", lambda x, other: compute(other, x))


for _kind in (_Int, _Float):
    for _name in ("add", "sub", "mul", "truediv", "pow", "neg", "abs"):
        _define_arithmetic(_kind, _name)
    for _name in ("eq", "ne", "lt", "le", "gt", "ge", "bool", "hash", "floor", "ceil", "trunc"):
        setattr(_kind, f"__{_name}__", _decide)
    for _name in ("floordiv", "mod", "and", "rshift", "lshift"):
        setattr(_kind, f"__{_name}__", _decide)
        setattr(_kind, f"__r{_name}__", _decide)
