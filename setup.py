"""Compiles kernels/*.cu and csrc/*.cpp into `hitfast._C`, which links neither torch nor a shared CUDA runtime."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
CPU_ONLY = os.environ.get("HITFAST_CPU_ONLY", "0") not in ("", "0")
TOOLKIT_WHEELS = "cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]==13.0.*"
ARCHITECTURES = ("80", "90", "100", "120")  # machine code also runs on later minor versions: 80 covers 86 and 89


def find_nvcc() -> str | None:
    """The machine's own nvcc, or else the one from the toolkit wheels."""
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    wheels = [Path(entry, "nvidia/cu13/bin/nvcc") for entry in sys.path]
    found = (shutil.which(str(candidate)) for candidate in ("nvcc", toolkit / "bin/nvcc", *wheels))
    return next(filter(None, found), None)


def ask(*command: str) -> str:
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT).stdout


def runtime_link_flags(nvcc: str) -> list[str]:
    """nvcc on the PATH can be a wrapper script, so the toolkit's place comes from nvcc itself."""
    top = re.search(r"^#\$ TOP=(.*)$", ask(nvcc, "--dryrun", "-c", "any.cu"), re.MULTILINE)
    patterns = ("lib64", "lib", "targets/*/lib") if top else ()  # a distribution's toolkit is on the linker's path
    folders = [f"-L{folder.resolve()}" for pattern in patterns for folder in Path(top[1]).glob(pattern)]
    return [*folders, "-lcudart_static", "-ldl", "-lrt", "-lpthread"]


def architecture_flags(nvcc: str) -> list[str]:
    """Nothing here is newer than sm_90, so two front-end passes serve every architecture."""
    known = ask(nvcc, "--list-gpu-code").split()
    chosen = re.findall(r"\d+", os.environ.get("HITFAST_CUDA_ARCHS", "").replace(".", ""))
    numbers = sorted(map(int, chosen or [arch for arch in ARCHITECTURES if f"sm_{arch}" in known]))
    virtual = ["compute_80" if number < 90 else "compute_90" for number in numbers]
    machine_code = [f"-gencode=arch={ptx},code=sm_{number}" for ptx, number in zip(virtual, numbers, strict=True)]
    label = " ".join(f"sm_{number}" for number in numbers)
    return [*machine_code, f"-gencode=arch={virtual[-1]},code={virtual[-1]}", f'-DHITFAST_ARCHITECTURES="{label}"']


class NinjaBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        import ninja
        import pybind11

        folder = Path(self.build_temp).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        cxx = shlex.split(os.environ.get("CXX", "c++"))
        shared = ["-std=c++17", "-O3", f"-I{ROOT / 'kernels'}"]
        python = [f"-isystem{path}" for path in (pybind11.get_include(), sysconfig.get_path("include"))]
        compilers = {".cpp": [*cxx, *shared, *python, "-fPIC", "-fvisibility=hidden", "-fopenmp", "-Wall"]}
        compilers[".cpp"] += ["-fno-math-errno", "-fno-trapping-math"]  # or branches stop loops from vectorising
        libraries = ["-fopenmp", "-Wl,--exclude-libs,ALL"]
        sources = [ROOT / source for source in ext.sources]
        if CPU_ONLY:
            sources = [source for source in sources if source.suffix == ".cpp" and not source.stem.endswith("_cuda")]
        elif nvcc := find_nvcc():
            compilers[".cu"] = [nvcc, *shared, *architecture_flags(nvcc), "-Xcompiler=-fPIC,-fvisibility=hidden"]
            compilers[".cu"] += ["-Xptxas=--warn-on-spills", "-Xfatbin=-compress-all"]
            libraries += runtime_link_flags(nvcc)
        else:
            sys.exit(f"nvcc was not found: put it on the PATH, install '{TOOLKIT_WHEELS}', or set HITFAST_CPU_ONLY=1")

        def command(words: list[str]) -> str:
            return ninja.escape(shlex.join(words))

        with (folder / "build.ninja").open("w") as file:
            writer = ninja.Writer(file, width=10_000)
            for suffix, words in compilers.items():
                writer.rule(suffix[1:], f"{command(words)} -MMD -MF $out.d -c $in -o $out", depfile="$out.d")
            writer.rule("link", f"{command(cxx)} -shared $in {command(libraries)} -o $out")
            objects = [writer.build(f"{source.name}.o", source.suffix[1:], str(source))[0] for source in sources]
            writer.build("extension.so", "link", objects)
        program = shutil.which("ninja", path=ninja.BIN_DIR) or "ninja"
        subprocess.run([program, "-C", folder, "-j", os.environ.get("MAX_JOBS", str(os.cpu_count()))], check=True)
        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(folder / "extension.so", target)


if sys.platform == "linux":
    found = [*ROOT.glob("kernels/*.cu"), *ROOT.glob("csrc/*.cpp")]
    setup(
        ext_modules=[Extension("hitfast._C", sorted(str(path.relative_to(ROOT)) for path in found))],
        cmdclass={"build_ext": NinjaBuild},
        setup_requires=[] if CPU_ONLY or find_nvcc() else [TOOLKIT_WHEELS],
    )
else:
    setup()  # every op runs its PyTorch reference
