"""Counts, on a CPU, the kernels that one update of the shape transformer would launch on a GPU.

`python -m tests.objects.launch_counts` prints them for hitfast and for the compiled baseline. An op of torch's counts
as one launch, although a matrix product, attention or Adam may take more.
"""

from collections import Counter
from contextlib import ExitStack, suppress
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hitfast.bench.outline_updates import plain_outline_updates
from hitfast.objects.shape.outline_settings import OutlineSettings
from hitfast.objects.shape.outline_step import OutlineStep
from hitfast.ops import dispatch, linear_tapes


class Launches(TorchDispatchMode):
    """`chain` is the longest run of launches in which each must wait for the one before."""

    def __init__(self):
        super().__init__()
        self.counts, self.chain, self._written, self._read, self._kept = Counter(), 0, Counter(), Counter(), []

    def __torch_dispatch__(self, func, _types, args=(), kwargs=None):
        given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | (kwargs or {})
        sums = []
        with mock.patch.object(torch.Tensor, "sum", lambda *given: sums.append(1) or torch.sum(*given)):
            result = func(*args, **kwargs or {})
        if func.is_view or func.namespace == "profiler" or "empty" in func.__name__ or "_view" in func.__name__:
            return result
        count = 1 + len(sums)  # an operator of ours may add up its programs' shares
        read = set() if "_like" in func.__name__ else _memory(given)
        written = _memory([result, [given.get(one.name) for one in func._schema.arguments if one.is_write]])
        depth = count + max([self._written[at] for at in read] + [self._read[at] for at in written], default=0)
        for at in read:
            self._read[at] = max(self._read[at], depth)
        for at in written:
            self._written[at] = depth
        self._kept += [given, result]  # so that no address is used twice
        self.counts[func.__name__] += count
        self.chain = max(self.chain, depth)
        return result


def _memory(tree):
    return {x.untyped_storage().data_ptr() for x in tree_leaves(tree) if isinstance(x, torch.Tensor)}


def _outlines(settings):
    return list(torch.rand(2, 8, settings.points, 2))


def of_hitfast(settings):
    """The kernels are only counted, so the results mean nothing."""
    from triton.runtime.jit import KernelInterface

    step = OutlineStep(settings, settings.transformer(2), _outlines(settings), torch.Generator(), torch.bfloat16)
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(KernelInterface, "__getitem__"))
        stack.enter_context(mock.patch.object(linear_tapes, "on_gpu"))
        stack.enter_context(mock.patch.object(dispatch.Op, "use_kernel"))
        launches = stack.enter_context(Launches())
        step()
    return launches


def of_compiled(settings, bf16):
    """Inductor's kernels after fusion, as it schedules them for Triton."""
    from functorch.compile import make_boxed_func
    from torch._inductor import config
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner
    from torch._inductor.scheduler import NopKernelSchedulerNode

    counts = [3 * settings.outline_updates]  # Adam's counter, Adam, and keeping the translations

    def scheduled(graph, inputs, **options):
        kernels = []

        def note(nodes):
            kernels.extend(node for node in nodes if not isinstance(node, NopKernelSchedulerNode))
            raise InterruptedError

        with config.patch(_post_fusion_custom_pass=note), suppress(torch._inductor.exc.InductorError):
            compile_fx_inner(graph, inputs, **options)
        count = sum(type(getattr(node, "node", None)).__name__ != "MultiOutput" for node in kernels)
        assert count

        def run(*arguments):
            counts.append(count)
            return graph(*arguments)

        return make_boxed_func(run)

    def backend(graph, inputs):
        return compile_fx(graph, inputs, inner_compile=scheduled)

    compile_ = torch.compile
    with mock.patch("torch.compile", lambda f: compile_(f, backend=backend, fullgraph=True)):
        updates = plain_outline_updates(settings, settings.transformer(2), _outlines(settings), bf16, compiled=True)
    with config.patch(cpu_backend="triton", force_disable_caches=True):
        updates()
    return sum(counts)


if __name__ == "__main__":
    default = OutlineSettings()
    ours, updates = of_hitfast(default), default.outline_updates
    print(f"hitfast: {ours.counts.total() / updates:.0f}, in chains of at most {ours.chain / updates:.0f}")
    for name, bf16 in {"TF32": False, "bfloat16": True}.items():
        print(f"compiled, {name}: {of_compiled(default, bf16) / updates:.0f}, in one chain")
