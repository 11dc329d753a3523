"""Compiling for GPUs that are not there. It needs JAX's CUDA plugin and ptxas, but no GPU or driver."""

import functools
import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp

from moe_jax.kernels.backend import Kernels
from moe_jax.quant.packed import random_packed
from moe_jax.sharding.layout import as_layout
from moe_jax.sizing.gpus import GPUS, on_absent_gpus


def on_h100s(layout):
    return on_absent_gpus(as_layout(layout), GPUS["h100"])


def array(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def stack(format, *shape):
    return jax.eval_shape(lambda: random_packed(jax.random.key(0), shape, format)) if format else array(*shape)


class Kernel(NamedTuple):
    name: str
    spilled_bytes: int
    ptx: str
    cubin: bytes

    def inner_loop(self):
        """The machine instructions of the shortest loop that holds a wgmma."""
        with tempfile.NamedTemporaryFile() as file:
            Path(file.name).write_bytes(self.cubin)
            code = subprocess.run(
                [tool("nvdisasm"), "-c", file.name], capture_output=True, text=True, check=True
            ).stdout
        branches = re.finditer(r"BRA.*?(\.L_\w+)", code)
        bodies = (code[code.index(f"{branch[1]}:") : branch.end()] for branch in branches)
        loops = (re.findall(r"/\*[0-9a-f]+\*/\s+(?:@\S+ )?(\S+)", body) for body in bodies if "GMMA" in body)
        return min(loops, key=len)


class Program(NamedTuple):
    text: str
    memory: object
    kernels: list[Kernel]

    def count(self, op):
        """How many instructions of a kind the program has, counting an asynchronous pair once."""
        return len(re.findall(rf" {op}(?:-start)?\(", self.text))


def compile_for(layout, lower):
    """Compile what `lower()` returns, and assemble each of our kernels again to learn of its registers."""
    with (
        tempfile.TemporaryDirectory() as dump,
        mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_TO=dump, MOSAIC_GPU_DUMP_PTX="1"),
        jax.sharding.use_abstract_mesh(layout.mesh.abstract_mesh),
    ):
        compiled = lower().compile(compiler_options={"xla_dump_to": dump, "xla_dump_emitter_re": "ptx"})
        found = [(path, kernel_entry(path.read_text())) for path in Path(dump).glob("*.ptx")]
        kernels = [assemble(entry[1], path) for path, entry in found if entry]
    return Program(compiled.as_text(), compiled.memory_analysis(), kernels)


def kernel_entry(ptx):
    """A match for the name of one of our kernels, or of tokamax's."""
    ours = re.search(r"\.entry \w*?(moe_[a-z_]*?)(_mosaic_gpu_kernel|_kernel|_*\d|\()", ptx)
    return ours or re.search(r"\.entry (\w+)_mosaic_gpu_kernel", ptx)


def compile_function(fn, *args, layout="single", backend="pallas", gpu="h100"):
    """`fn(kernels, *args)`."""
    layout = on_absent_gpus(as_layout(layout), GPUS[gpu])
    sharding = jax.NamedSharding(layout.mesh, jax.P())
    args = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), args)
    kernels = Kernels(backend, layout.mesh.devices.flat[0])
    return compile_for(layout, lambda: jax.jit(functools.partial(fn, kernels)).lower(*args))


def assert_no_spills(program, *names):
    """Of any of our kernels, which include these."""
    assert {kernel.name for kernel in program.kernels} >= {f"moe_{name}" for name in names}
    assert not (spills := [kernel[:2] for kernel in program.kernels if kernel.spilled_bytes]), spills


def tool(name):
    import nvidia

    return next(path for folder in nvidia.__path__ for path in Path(folder).glob(f"*/bin/{name}"))


def assemble(name, path):
    target, cubin = re.search(r"\.target (\w+)", path.read_text())[1], path.with_suffix(".assembled")
    command = [tool("ptxas"), "-v", f"-arch={target}", path, "-o", cubin]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if older := re.search(r"current version is '([\d.]+)'", result.stderr):  # Mosaic may use the machine's own toolkit.
        path.write_text(re.sub(r"\.version .*", f".version {older[1]}", path.read_text()))
        result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert "wgmma.mma_async instructions are serialized" not in result.stderr, (name, result.stderr)
    spilled = sum(map(int, re.findall(r"(\d+) bytes spill stores", result.stderr)))
    return Kernel(name, spilled, path.read_text(), cubin.read_bytes())
