"""Rewriting a traced graph into fewer steps that compute the same."""

import operator
from collections import Counter
from collections.abc import Callable
from typing import Any

from torch import fx

from hitfast.nn.patching import steps

CONVOLUTIONS = (steps.conv, steps.conv_transpose, steps.conv_act, steps.thin_conv, steps.upsample_conv, steps.conv_pool)


def fuse(graph: fx.Graph, on_gpu: bool) -> Counter[str]:
    """Rewrite the graph in place, and count what was done. If nothing is counted, it is not worth running."""
    graph.eliminate_dead_code()
    done = Counter(norms=len(_steps(graph, steps.norm)))
    for label, rule in _GPU_RULES if on_gpu else _CPU_RULES:
        # From the end, so that a residual's reader is settled before its writer.
        done[label] += sum(not node._erased and bool(rule(node)) for node in reversed(list(graph.nodes)))
    if on_gpu:
        _convert_weights_at_once(graph)
    done["cancelled biases"] = _drop_cancelled_biases(graph)
    if convolutions := len(_steps(graph, *CONVOLUTIONS)):
        _arrange_arguments(graph)
    # Alone, one convolution does not repay the change of layout.
    if convolutions > 1 and on_gpu:
        done["channels-last convolutions"] = convolutions
    graph.eliminate_dead_code()
    return +done if done["norms"] or done["channels-last convolutions"] or done[_RESAMPLING] else Counter()


def _steps(graph: fx.Graph, *targets: Any) -> list[Any]:
    return [node for node in graph.nodes if node.target in targets]


def _sole_reader(node: fx.Node, *targets: Any) -> Any:
    """The step of one of these kinds that takes the node as its image, if no other step reads it."""
    if len(node.users) != 1:
        return None
    (reader,) = node.users
    return reader if reader.target in targets and reader.args[0] is node and node not in reader.args[1:] else None


def _absorb(node: fx.Node, reader: fx.Node, **options: Any) -> bool:
    """The node takes over the work of its reader."""
    node.kwargs = {**node.kwargs, **options}
    reader.replace_all_uses_with(node)
    node.graph.erase_node(reader)
    return True


def _skip(node: Any) -> None:
    node.replace_all_uses_with(node.args[0])
    node.graph.erase_node(node)


def _kernel_side(node: Any) -> int:
    """Of an ungrouped, undilated, square convolution of stride 1. Otherwise 0."""
    if node.target is not steps.conv or not (shape := node.args[1].meta.get("shape")):
        return 0
    is_plain = (node.kwargs["stride"], node.kwargs["dilation"], node.kwargs["groups"]) == ((1, 1), (1, 1), 1)
    return shape[2] if is_plain and shape[2] == shape[3] else 0


def _same_size(node: Any) -> tuple[Any, str]:
    """For a convolution that keeps the size: the first step of it, which may be its padding, and the mode."""
    if (side := _kernel_side(node)) % 2 == 0:
        return None, ""
    if node.kwargs["padding"] == (side // 2,) * 2:
        return node, "zeros"
    before = node.args[0]
    is_padded = node.kwargs["padding"] == (0, 0) and before.target is steps.pad and before.kwargs["pad"] == side // 2
    if is_padded and _sole_reader(before, steps.conv):
        return before, before.kwargs["padding_mode"]
    return None, ""


def _become(node: Any, target: Any, first: Any, **options: Any) -> bool:
    """A same-size convolution that starts at `first` becomes one step."""
    if first is not node:
        _skip(first)
    node.target, node.kwargs = target, options
    return True


def _zeros_into_conv(node: Any) -> bool:
    reader = node.target is steps.pad and _sole_reader(node, steps.conv)
    if not reader or (node.kwargs["pad"] and node.kwargs["padding_mode"] != "zeros"):
        return False
    reader.update_kwarg("padding", tuple(side + node.kwargs["pad"] for side in reader.kwargs["padding"]))
    _skip(node)
    return True


def _upsample_into_conv(node: Any) -> bool:
    first, mode = _same_size(node)
    if not first or first.args[0].target is not steps.upsample or not _sole_reader(first.args[0], first.target):
        return False
    if _kernel_side(node) > 5:
        return False
    _skip(first.args[0])
    return _become(node, steps.upsample_conv, first, padding_mode=mode)


def _pool_into_conv(node: Any) -> bool:
    side, pool = _kernel_side(node), _sole_reader(node, steps.pool)
    if side not in (1, 3) or not pool or _same_size(node)[0] is not node:
        return False
    _skip(pool)
    return _become(node, steps.conv_pool, node)


def _thin_conv(node: Any) -> bool:
    first, mode = _same_size(node)
    if not first or _kernel_side(node) != 7 or min(node.args[1].meta["shape"][:2]) > 4:
        return False
    return _become(node, steps.thin_conv, first, padding_mode=mode)


def _activation_into_norm(node: Any) -> bool:
    reader = node.target is steps.norm and _sole_reader(node, steps.activate)
    return reader and _absorb(node, reader, **reader.kwargs)


def _activation_into_conv(node: Any) -> bool:
    reader = node.target in (steps.conv, steps.thin_conv) and _sole_reader(node, steps.activate)
    if not reader:
        return False
    if node.target is steps.conv:
        if (node.kwargs["dilation"], node.kwargs["groups"]) != ((1, 1), 1):
            return False
        _become(node, steps.conv_act, node, stride=node.kwargs["stride"], padding=node.kwargs["padding"])
    return _absorb(node, reader, **reader.kwargs)


def _residual_into_norm(node: Any) -> bool:
    if node.target is not operator.add or node.args[0] is node.args[1]:
        return False
    for norm, other in (node.args[::-1], node.args):
        is_image = isinstance(other, fx.Node) and not other.meta.get("is_size")
        if is_image and getattr(norm, "target", None) is steps.norm and len(norm.users) == 1 and norm.args[3] is None:
            node.prepend(norm)  # the other term may be computed after the norm
            norm.update_arg(3, other)
            return _absorb(norm, node)
    return False


def _padding_into_writer(node: Any) -> bool:
    """A norm or activation writes the next padding. The norms that add it as their residual read it padded."""
    if node.target not in (steps.norm, steps.conv_act, steps.thin_conv) or node.kwargs.get("rank", 4) != 4:
        return False
    pads = [reader for reader in node.users if reader.target is steps.pad]
    others = [reader for reader in node.users if reader.target is not steps.pad]
    if len(pads) != 1 or any(other.target is not steps.norm or node in other.args[:3] for other in others):
        return False
    padding = dict(pads[0].kwargs)
    if node.kwargs.get("padding_mode", padding["padding_mode"]) != padding["padding_mode"]:
        return False
    for other in others:
        if padding.items() <= other.kwargs.items():
            other.update_kwarg("residual_pad", padding["pad"])
        else:
            with node.graph.inserting_before(other):
                other.update_arg(3, node.graph.call_function(steps.crop, (node,), {"pad": padding["pad"]}))
    return _absorb(node, pads[0], **padding)


def _drop_cancelled_biases(graph: fx.Graph) -> int:
    """A norm over each channel's pixels removes the bias of the convolution in front of it."""
    cancelled = []
    for node in _steps(graph, *CONVOLUTIONS):
        norm = node.args[2] is not None and "slope" not in node.kwargs and _sole_reader(node, steps.norm)
        if norm and not norm.kwargs["per_sample"] and "pad" not in node.kwargs:
            cancelled.append(node)
    if cancelled:
        biases, last = [node.args[2] for node in cancelled], cancelled[-1]
        for node in cancelled:
            node.update_arg(2, None)
        with graph.inserting_before(last):
            last.update_arg(1, graph.call_function(steps.with_zero_gradients, (last.args[1], biases)))
    return len(cancelled)


def _first_step(graph: fx.Graph) -> fx.Node:
    return next(node for node in graph.nodes if node.op != "placeholder")


def _convert_weights_at_once(graph: fx.Graph) -> None:
    convolutions = [node for node in _steps(graph, *CONVOLUTIONS) if node.args[1].meta.get("shape")]
    if weights := tuple(dict.fromkeys(node.args[1] for node in convolutions)):
        with graph.inserting_before(_first_step(graph)):
            converted = graph.call_function(steps.convert_weights, weights)
        for node in convolutions:
            with graph.inserting_before(node):
                node.update_arg(1, graph.call_function(operator.getitem, (converted, weights.index(node.args[1]))))


def _arrange_arguments(graph: fx.Graph) -> None:
    """Convert each image argument once, not in every step that reads it."""
    for node in graph.find_nodes(op="placeholder"):
        if "shape" not in node.meta:
            readers = set(node.users)
            with graph.inserting_before(_first_step(graph)):
                node.replace_all_uses_with(graph.call_function(steps.arrange, (node,)), readers.__contains__)


_RESAMPLING = "resamplings"
_Rules = list[tuple[str, Callable[[Any], bool]]]
_FIRST: _Rules = [("paddings", _zeros_into_conv), (_RESAMPLING, _upsample_into_conv), (_RESAMPLING, _pool_into_conv)]
_LAST: _Rules = [
    ("activations", _activation_into_norm),
    ("residuals", _residual_into_norm),
    ("paddings", _padding_into_writer),
]
_CPU_RULES = _FIRST + _LAST
_GPU_RULES = [*_FIRST, ("thin convolutions", _thin_conv), ("activations", _activation_into_conv), *_LAST]
