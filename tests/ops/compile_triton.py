"""Takes the kernels through Triton's own argument specialisation and compiler, with no GPU, and launches nothing.

Writes each kernel's PTX and resource use to the folder given.
"""

import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from hitfast.ops import augment, augment_kernel, entropy, entropy_kernels
from hitfast.ops.launch import emulation

CUOBJDUMP = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
# Compute capability, targets, samples, level sizes. Triton makes every argument that equals 1 a constant.
CASES = {
    "wide-80": (80, 2, 16, (32, 2048)),
    "wide-90": (90, 2, 16, (32, 2048)),
    "ragged-90": (90, 8, 5, (1, 3, 37)),
    "ones-90": (90, 1, 1, (1,)),
}


def compile_only(run, name, *arguments, **options):
    compiled = run(*arguments, **options | {"warmup": True})
    cubin = Path(sys.argv[1], f"{name}-{case}.cubin")
    cubin.write_bytes(compiled.asm["cubin"])
    cubin.with_suffix(".ptx").write_text(compiled.asm["ptx"])
    cubin.with_suffix(".usage").write_bytes(subprocess.check_output([CUOBJDUMP, "-res-usage", cubin]))


for kernel in entropy_kernels.forward, entropy_kernels.backward, augment_kernel.apply:
    kernel.run = partial(compile_only, kernel.run, kernel.__name__)
driver = SimpleNamespace(
    get_current_device=lambda: capability,
    get_current_stream=lambda device: 0,
    get_current_target=lambda: GPUTarget("cuda", capability, 32),
)
triton.runtime.driver.set_active(driver)
emulation.module = triton  # any module makes CPU tensors take the path of a GPU

for case in CASES:
    capability, targets, samples, sizes = CASES[case]
    logits = torch.zeros(targets, samples, sum(sizes), dtype=torch.bfloat16)
    below = torch.ones(targets, sum(sizes), dtype=torch.bool)
    loss, saved = entropy._run(logits, below, sizes)
    entropy._run_backward(logits, below, sizes, saved, loss)

for case in ("plain", "transposed"):
    images = torch.zeros(2, 32, 32, 3, dtype=torch.bfloat16).permute(0, 3, 1, 2)
    augment._run(images, torch.zeros(augment.DRAWS, 2), case == "transposed")
