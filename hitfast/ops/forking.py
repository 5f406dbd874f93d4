"""Running a convolution's two gradients side by side in a CUDA graph."""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from hitfast.ops.launch import is_capturing

Gradients = Sequence[Tensor | None]


def side_by_side(
    gradients: Callable[[Sequence[bool]], Gradients], needed: Sequence[bool], device: torch.device
) -> Gradients:
    """`gradients(needed)`, of an input and then of parameters. A capture gets a branch for each kind."""
    # Outside a capture, a second call and stream cost more host time than they save.
    if not (needed[0] and any(needed[1:]) and is_capturing(device)):
        return gradients(needed)
    input_only, parameters_only = (True, *[False] * (len(needed) - 1)), (False, *needed[1:])
    if torch._C._len_torch_dispatch_stack():  # a dispatch mode may have streams of its own
        return gradients(input_only)[0], *gradients(parameters_only)[1:]
    main, side = torch.cuda.current_stream(device), _side_stream(device)
    side.wait_stream(main)
    of_input = gradients(input_only)[0]
    with torch.cuda.stream(side):
        of_parameters = gradients(parameters_only)[1:]
    main.wait_stream(side)
    for gradient in of_parameters:
        if gradient is not None:
            gradient.record_stream(main)  # the side stream may next serve another branch of the caller's graph
    return of_input, *of_parameters


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
