"""Compiles the entropy kernels for a 32 x 64 tree, with no GPU. Writes their PTX and resource use to a folder."""

import subprocess
import sys
from itertools import product
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from hitfast.ops.entropy import BACKWARD_TILE, FORWARD_TILE, kernel_constants
from hitfast.ops.entropy_kernels import backward, forward

POINTERS = {"logits": "*bf16", "grad_logits": "*bf16", "below": "*i1"}
POINTERS |= dict.fromkeys(["losses", "saved", "grad_loss"], "*fp32")
CUOBJDUMP = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"

for (kernel, tile), capability in product([(forward, FORWARD_TILE), (backward, BACKWARD_TILE)], [80, 90]):
    # As a launch would specialise them: the unit strides are constants, and all else is a multiple of 16.
    constants = kernel_constants((32, 2048), 16, tile) | {"stride_c": 1, "below_stride_c": 1}
    signature = {name: "constexpr" if name in constants else POINTERS.get(name, "i32") for name in kernel.arg_names}
    aligned = {(i,): [["tt.divisibility", 16]] for i, name in enumerate(kernel.arg_names) if name not in constants}
    source = ASTSource(kernel, signature, constants, aligned)
    compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32))
    cubin = Path(sys.argv[1], f"{kernel.__name__}-{capability}.cubin")
    cubin.write_bytes(compiled.asm["cubin"])
    cubin.with_suffix(".ptx").write_text(compiled.asm["ptx"])
    cubin.with_suffix(".usage").write_bytes(subprocess.check_output([CUOBJDUMP, "-res-usage", cubin]))
