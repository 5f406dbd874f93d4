"""Compiles the CUDA sources and their real binding with g++, against the stand-in headers in include/."""

import functools
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from types import ModuleType

import ninja
import pybind11
from filelock import FileLock

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
# Device indices in machine.cpp. "one_sm" is a Hopper that small inputs already fill, so they get a large input's tiles.
DEVICES = {"h100": 0, "a100": 1, "rtx3060": 2, "one_sm": 3, "t4": 4}


@functools.cache
def host_kernels() -> ModuleType:
    """The twin of `hitfast._C` whose CUDA kernels run on CPU tensors. Only what changed is compiled again."""
    folder = ROOT / "build" / f"host-shim-{sys.implementation.cache_tag}"
    folder.mkdir(parents=True, exist_ok=True)
    bindings = [path for path in ROOT.glob("csrc/*.cpp") if not path.stem.endswith("_cpu")]
    sources = sorted([*ROOT.glob("kernels/*.cu"), *bindings, *HERE.glob("*.cpp"), *HERE.glob("*.cu")])
    includes = [
        HERE / "include",
        ROOT / "kernels",
        ROOT / "csrc",
        pybind11.get_include(),
        sysconfig.get_path("include"),
    ]
    flags = ["-std=c++17", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-march=native"]
    flags += ["-U_FORTIFY_SOURCE", "-fcf-protection=none"]  # both take a jump between fibers for an attack
    flags += ["-DHITFAST_MODULE=_host", '-DHITFAST_ARCHITECTURES="the host"', *(f"-I{path}" for path in includes)]
    sanitize = "-fsanitize=alignment -fno-sanitize-recover=all"  # a GPU faults on a misaligned access
    cxx = os.environ.get("CXX", "c++")
    with FileLock(folder / "lock"):
        with (folder / "build.ninja").open("w") as file:
            writer = ninja.Writer(file, width=10_000)
            compile_one = f"{cxx} {ninja.escape(shlex.join(flags))} $extra -MMD -MF $out.d -x c++ -c $in -o $out"
            writer.rule("compile", compile_one, depfile="$out.d")
            writer.rule("link", f"{cxx} -shared {sanitize} $in -o $out")
            for source in sources:
                extra = f"-O1 {sanitize}" if source.suffix == ".cu" else "-O1" if source.parent == HERE else "-O0"
                writer.build(f"{source.name}.o", "compile", str(source), variables={"extra": extra})
            writer.build("_host.so", "link", [f"{source.name}.o" for source in sources])
        program = shutil.which("ninja", path=ninja.BIN_DIR) or "ninja"
        built = subprocess.run([program, "-C", folder, "-j", str(os.cpu_count())], capture_output=True, text=True)
        if built.returncode:
            raise RuntimeError(f"the host build of the kernels failed:\n{built.stdout}{built.stderr}")
        spec = importlib.util.spec_from_file_location("_host", folder / "_host.so")
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    return module
