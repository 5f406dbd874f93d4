from collections.abc import Callable

# By exported name: (device index, stream handle, arguments) -> whatever the kernel reports.
kernels: dict[str, Callable[[int, int, tuple[object, ...]], dict[str, int]]]

def describe(name: str, device: int, /) -> str | None: ...
