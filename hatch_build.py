"""Compile the native CPU kernels when the package is built.

    python hatch_build.py [--output FILE] [--machine aarch64] [FLAG ...]

Run by hand, it builds them in place, or elsewhere with further compiler flags. `CXX` names the compiler.
"""

import argparse
import os
import platform
import shlex
import subprocess
import sysconfig
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jaxlib
from hatchling.builders.hooks.plugin.interface import BuildHookInterface

ROOT = Path(__file__).parent
LIBRARY = Path("moe_jax/kernels/native/libkernels.so")
SOURCES = ROOT / LIBRARY.with_name("src")

FLAGS = ["-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden", "-ffp-contract=fast", "-DNDEBUG", "-Wall", "-Wextra"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
VNNI = [*AVX512, "-mavx512vnni"]
ARM = {"neon": [], "neon_dot": ["-march=armv8.2-a+dotprod"]}
# Each machine's vector paths and their flags. `cpu.cc` chooses among them at run time.
PATHS: dict[str, dict[str, list[str]]] = {
    "x86_64": {
        "portable": [],
        "avx2": AVX2,
        "avx2_vnni": [*AVX2, "-mavxvnni"],
        "avx512": AVX512,
        "avx512_vnni": VNNI,
        "avx512_bf16": [*VNNI, "-mavx512bf16"],
    },
    "aarch64": ARM,
    "arm64": ARM,
}


def compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def has_compiler() -> bool:
    """Whether there is one that takes the flags: GCC 11, Clang 17, or later."""
    program = b'#include <version>\n#if (__clang__ ? __clang_major__ < 17 : __GNUC__ < 11)\n#error "too old"\n#endif'
    try:
        return not subprocess.run([*compiler(), "-xc++", "-fsyntax-only", "-"], input=program).returncode
    except OSError:
        return False


def build(output: Path, machine: str = platform.machine(), flags: Sequence[str] = ()) -> None:
    headers = Path(jaxlib.__file__).with_name("include")
    units = [[str(file), "-isystem", str(headers)] for file in sorted(SOURCES.rglob("*.cc")) if file.name != "path.cc"]
    for name, own in PATHS.get(machine, {"portable": []}).items():
        units.append(["path.cc", f"-DMOE_JAX_PATH={name}", *own])

    def run(*arguments: str) -> None:
        subprocess.run([*compiler(), *FLAGS, *arguments, *flags], cwd=SOURCES, check=True)

    # It is linked beside the output and then renamed, so that a process that has loaded the old one is unharmed.
    with tempfile.TemporaryDirectory(dir=output.parent.resolve()) as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = [f"{folder}/{number}.o" for number in range(len(units))]
        list(pool.map(lambda unit, target: run("-c", *unit, "-o", target), units, objects))
        run("-shared", "-pthread", *objects, "-o", linked := f"{folder}/{output.name}")
        os.replace(linked, output)


def is_current(library: Path) -> bool:
    inputs = [Path(__file__), *SOURCES.rglob("*")]
    return library.exists() and library.stat().st_mtime > max(path.stat().st_mtime for path in inputs)


class NativeKernels(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if not has_compiler():
            self.app.display_warning("There is no C++ compiler, so the native CPU kernels are left out.")
        elif version == "editable":
            if not is_current(ROOT / LIBRARY):  # Several environments share one checkout's.
                build(ROOT / LIBRARY)
        else:
            self.folder = tempfile.TemporaryDirectory()
            build(built := Path(self.folder.name, LIBRARY.name))
            build_data["force_include"][str(built)] = LIBRARY.as_posix()
            # The library does not use Python's C API, so one wheel serves every Python version.
            system = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data.update(pure_python=False, tag=f"py3-none-{system}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=ROOT / LIBRARY)
    parser.add_argument("--machine", default=platform.machine(), help="for a cross-compiler")
    args, further = parser.parse_known_args()
    build(args.output, args.machine, further)
