"""The generator as an ONNX file or a `torch.export` program, in standard ops, for any batch and image size."""

import io
import json
import logging
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from hitfast import ops
from hitfast.errors import InputError
from hitfast.hit.model import HIT
from hitfast.training import storage
from hitfast.training.outputs import check_free

TOLERANCE = 2e-3  # a quarter of a grey level
_OPSET = 18
_METADATA_KEY = "hitfast"

Runner = Callable[[Tensor, Tensor], Tensor]


class _AnySize(nn.Module):
    """`HIT.forward` with no branch on a size."""

    def __init__(self, model: HIT) -> None:
        super().__init__()
        self.content, self.decoder = model.generator.content, model.generator.decoder
        self.stride = model.generator.stride

    def forward(self, images: Tensor, styles: Tensor) -> Tensor:
        # Indices, where the model pads and slices, leave the tracer no inequality about sizes to prove.
        torch._check(styles.shape[0] == images.shape[0])
        sides = images.shape[2:]
        padded = images
        for axis, side in enumerate(sides, 2):
            whole = torch.sym_max((side + self.stride - 1) // self.stride, 2) * self.stride
            padded = padded.index_select(axis, torch.arange(whole).clamp_max(side - 1))
        results = self.decoder(self.content(padded), styles)
        for axis, side in enumerate(sides, 2):
            results = results.index_select(axis, torch.arange(side))
        return results


def write_export(model: HIT, path: str | os.PathLike[str], *, overwrite: bool = False) -> float:
    """Write `.onnx` or `.pt2`. Returns the largest difference from PyTorch, which is checked before writing."""
    file = Path(path).expanduser()
    convert = {".onnx": _as_onnx, ".pt2": _as_program}.get(file.suffix.lower())
    if convert is None:
        raise InputError(f"{path} must end in .onnx, or in .pt2 for torch.export")
    if convert is _as_onnx and not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise InputError("ONNX export needs hitfast's onnx extra; run pip install onnx onnxscript onnxruntime")
    check_free(file, overwrite)

    with torch.random.fork_rng(devices=[]):
        plain = HIT(model.config.updated({"precision": "fp32"}), model.tree).eval().requires_grad_(False)
    plain.load_state_dict(model.state_dict())
    with ops.reference_only(), torch.no_grad(), _quiet():
        content, run = convert(_trace(plain), json.dumps(_description(plain)))
    size, stride = model.config.size, model.generator.stride
    shapes = (1, size, size), (3, size + stride, size + 3), (2, 2 * stride + 1, 3 * stride + 1)
    gap = float(torch.stack([(run(*x) - plain(*x)).abs().max() for x in (_inputs(plain, *s) for s in shapes)]).max())
    if not gap <= TOLERANCE:
        raise InputError(f"the exported model differs from PyTorch by {gap:.2g}, over {TOLERANCE}; nothing was written")
    file.parent.mkdir(parents=True, exist_ok=True)
    storage.write_atomically(file, content)
    return gap


def _inputs(model: HIT, batch: int, height: int, width: int) -> tuple[Tensor, Tensor]:
    noise = torch.rand(batch, 3, height, width, generator=torch.Generator().manual_seed(0))
    return noise * 2 - 1, model.sample_style("/", batch, seed=0)


def _trace(model: HIT) -> ExportedProgram:
    stride, free = model.generator.stride, Dim.DYNAMIC
    example = _inputs(model, 2, 5 * stride + 1, 7 * stride + 1)
    program = torch.export.export(_AnySize(model), example, dynamic_shapes=({0: free, 2: free, 3: free}, {0: free}))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it would publish this machine's paths
    return program


def _description(model: HIT) -> storage.Header:
    """What a program needs to draw styles without hitfast."""
    tree, (means, logvars) = model.tree, model.gaussians.moments()
    nodes = tree.leaves if model.config.targets == "leaves" else range(len(tree))
    targets = {
        tree.path(i) if i else "/": {"mean": means[i].tolist(), "std": (logvars[i] / 2).exp().tolist()} for i in nodes
    }
    return storage.stamped("export", {"size": model.config.size, "targets": targets})


def _as_program(program: ExportedProgram, description: str) -> tuple[bytes, Runner]:
    buffer = io.BytesIO()
    torch.export.save(program, buffer, extra_files={_METADATA_KEY: description})
    return buffer.getvalue(), torch.export.load(io.BytesIO(buffer.getvalue())).module()


def _as_onnx(program: ExportedProgram, description: str) -> tuple[bytes, Runner]:
    import onnxruntime

    names = {0: "batch", 2: "height", 3: "width"}, {0: "batch"}
    converted = torch.onnx.export(
        program, output_names=["results"], dynamic_shapes=names, opset_version=_OPSET, dynamo=True, verbose=False
    )
    assert converted is not None
    for node in converted.model.graph:
        node.metadata_props.clear()
    converted.model.metadata_props[_METADATA_KEY] = description
    content = converted.model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])

    def run(images: Tensor, styles: Tensor) -> Tensor:
        return torch.from_numpy(session.run(None, {"images": images.numpy(), "styles": styles.numpy()})[0])

    return content, run


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter's notes are about its own internals, and the check speaks for the result."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
