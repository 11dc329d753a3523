"""Compiling for H100s that are not there. It needs JAX's CUDA plugin and ptxas, but no GPU or driver."""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import jax

from moe_jax.sharding.layout import as_layout
from moe_jax.sizing.gpus import GPUS, on_absent_gpus


def on_h100s(layout):
    return on_absent_gpus(as_layout(layout), GPUS["h100"])


class Kernel(NamedTuple):
    name: str
    spilled_bytes: int
    ptx: str


class Program(NamedTuple):
    text: str
    memory: object
    kernels: list[Kernel]

    def count(self, op):
        """How many instructions of a kind the program has, counting an asynchronous pair once."""
        return len(re.findall(rf" {op}(?:-start)?\(", self.text))


def compile_for(layout, lower):
    """Compile what `lower()` returns, and assemble each of our kernels again to learn of its registers."""
    with tempfile.TemporaryDirectory() as dump, jax.sharding.use_abstract_mesh(layout.mesh.abstract_mesh):
        compiled = lower().compile(compiler_options={"xla_dump_to": dump, "xla_dump_emitter_re": "ptx"})
        found = [
            (path, re.search(r"\.entry (moe_[a-z_]*[a-z])", path.read_text())) for path in Path(dump).glob("*.ptx")
        ]
        kernels = [Kernel(entry[1], _spilled_bytes(path), path.read_text()) for path, entry in found if entry]
    return Program(compiled.as_text(), compiled.memory_analysis(), kernels)


def _spilled_bytes(path):
    import nvidia

    ptxas = next(tool for folder in nvidia.__path__ for tool in Path(folder).glob("*/bin/ptxas"))
    command = [ptxas, "-v", "-arch=sm_90a", path, "-o", path.with_suffix(".cubin")]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return sum(map(int, re.findall(r"(\d+) bytes spill stores", log)))
