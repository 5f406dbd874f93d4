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

from hitfast.ops import (
    augment,
    augment_kernel,
    entropy,
    entropy_kernels,
    linear_kernels,
    linear_tapes,
    outline_loss_kernels,
    outline_losses,
    transformer,
    transformer_kernels,
)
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
    assert compiled.metadata.shared <= 99 * 1024, "more shared memory than sm_86 has"
    cubin = Path(sys.argv[1], f"{name}-{case}.cubin")
    cubin.write_bytes(compiled.asm["cubin"])
    cubin.with_suffix(".ptx").write_text(compiled.asm["ptx"])
    cubin.with_suffix(".usage").write_bytes(subprocess.check_output([CUOBJDUMP, "-res-usage", cubin]))


for kernel in (
    entropy_kernels.forward,
    entropy_kernels.backward,
    augment_kernel.apply,
    transformer_kernels.forward,
    transformer_kernels.backward,
    linear_kernels.weight_gradients,
    outline_loss_kernels.critic,
    outline_loss_kernels.distance,
):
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

layers = partial(linear_tapes.sample_weights, torch.Generator(), gated=[])
block = layers([(192, 64), (64, 64), (128, 64), (64, 128)])
halves = {
    "encoder": (torch.zeros(2, 32, 2), torch.zeros(2, 32, 1).bool(), layers([(64, 2)]) + layers([(32, 64)])[::-1]),
    "decoder": (torch.zeros(2, 32, 64), None, layers([(2, 64)])),
}
for case in halves:
    source, blanked, end = halves[case]
    out, inputs, saved = transformer._run(source, blanked, end, block, torch.bfloat16)
    _, gradients = transformer._run_backward(out, blanked, end, block, inputs, saved)
linear_tapes._run(inputs, gradients)

for case in ("class", "realness"):
    width, real = (24, None) if case == "class" else (128, 8)
    x, weights = torch.zeros(16, width), layers([(128, width), (128, 128), (2, 128)])
    outline_losses._run_critic(x, torch.zeros(16, 2), weights, 1.0, real, torch.bfloat16)
    outline_losses._run_distance(x, x, 1.0, real is None)
