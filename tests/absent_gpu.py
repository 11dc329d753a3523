"""Compiling for GPUs that are not there. It needs JAX's CUDA plugin and ptxas, but no GPU or driver."""

import collections
import contextlib
import functools
import hashlib
import multiprocessing
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
from jax.experimental.mosaic.gpu import core as mosaic_core

import moe_jax
from moe_jax.kernels.backend import Kernels
from moe_jax.sharding.layout import as_layout
from moe_jax.sizing import gpus
from moe_jax.sizing.gpus import on_absent_gpus
from tests.helpers import storage_of

# With one of each generation that the planner lacks. They have the least shared memory.
GPUS = gpus.GPUS | {
    "l40s": gpus.Gpu("NVIDIA L40S", 48 * 10**9, 0.864e12, 362e12, 8.9, 142, 99 * 2**10, 96 * 2**20),
    "rtx6000": gpus.Gpu("NVIDIA RTX PRO 6000", 96 * 10**9, 1.79e12, 500e12, 12, 188, 99 * 2**10, 128 * 2**20),
}


def on_h100s(layout):
    return on_absent_gpus(as_layout(layout), GPUS["h100"])


def array(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def stack(format, *shape):
    return storage_of(format).shapes(shape) if format else array(*shape)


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
    control_outside_graphs: list[str]

    def count(self, op):
        """How many instructions of a kind the program has, counting an asynchronous pair once."""
        return len(re.findall(rf" {op}(?:-start)?\(", self.text))


_TRITON_CACHES, _TRITON_RESULTS = collections.defaultdict(dict), {}


@contextlib.contextmanager
def triton_kernels():
    """The results of compiling each Triton kernel that is lowered in the block, which may have been done before."""
    from moe_jax.kernels.triton_compiler import jax_triton

    function, used = jax_triton.triton_lib.TritonFunction, {}

    def compiled(*args, original=function._compile_kernel):
        found = original(*args)
        _TRITON_RESULTS[id(found[0])] = found[-1]
        return found

    def fetched(*args, original=function.get_or_create_kernel, **options):
        found = original(*args, **options)
        used[id(found[0])] = _TRITON_RESULTS[id(found[0])]
        return found

    cache = property(lambda self: _TRITON_CACHES[self.fn.fn])
    with mock.patch.multiple(function, _compile_kernel=compiled, get_or_create_kernel=fetched, _kernel_cache=cache):
        yield used


def compile_for(layout, lower):
    """Compile what `lower()` returns, and assemble each of our kernels again to learn of its registers."""
    with (
        tempfile.TemporaryDirectory() as dump,
        mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_TO=dump, MOSAIC_GPU_DUMP_PTX="1"),
        # Mosaic compiles and dumps a kernel only if its hash is new to the process.
        mock.patch.object(mosaic_core, "hashlib", mock.Mock(sha256=lambda code: hashlib.sha256(code + dump.encode()))),
        triton_kernels() as from_triton,
        jax.sharding.use_abstract_mesh(layout.mesh.abstract_mesh),
    ):
        compiled = lower().compile(compiler_options={"xla_dump_to": dump, "xla_dump_emitter_re": "ptx"})
        gpu = next(gpu for gpu in GPUS.values() if gpu.name == layout.mesh.devices.flat[0].device_kind)
        for index, result in enumerate(from_triton.values()):
            assert result.shared_mem_bytes <= gpu.shared_memory, result.name  # XLA checks only its own kernels.
            Path(dump, f"triton{index}.ptx").write_text(result.binary)
        found = [(path, kernel_entry(path.read_text())) for path in Path(dump).glob("*.ptx")]
        kernels = [assemble(entry[1], path) for path, entry in found if entry]
        return Program(compiled.as_text(), compiled.memory_analysis(), kernels, control_outside_graphs(dump))


def control_outside_graphs(dump):
    """The conditionals and loops that no CUDA graph holds, from the thunks that XLA has dumped in a folder."""
    path = max(Path(dump).glob("*.thunk_sequence*.txt"))  # The one after XLA's passes, if they changed anything.
    thunks = re.findall(r"^( *)(?:\d+: )?(k[A-Z]\w+)", path.read_text(), re.MULTILINE)
    assert thunks
    found, graph_indent = [], None
    for indent, kind in thunks:
        if graph_indent is None or len(indent) <= graph_indent:
            graph_indent = len(indent) if kind == "kCommandBuffer" else None
            found += [kind] if kind in ("kConditional", "kWhile") else []
    return found


def in_its_own_process(compile_program, *args):
    """For a B200. Mosaic assembles every kernel for the first kind of GPU that its process met."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), moe_jax.simulate_devices, (1,)) as worker:
        return worker.submit(_without_memory, compile_program, *args).result()


def _without_memory(compile_program, *args):
    return compile_program(*args)._replace(memory=None)  # It cannot be pickled.


def kernel_entry(ptx):
    """A match for the name of one of our kernels, or of tokamax's."""
    ours = re.search(r"\.entry \w*?(moe_[a-z_]*?)(_mosaic_gpu_kernel|_kernel|_*\d|\()", ptx)
    return ours or re.search(r"\.entry (\w+)_mosaic_gpu_kernel", ptx)


def compile_function(fn, *args, layout="single", backend="triton", gpu="h100"):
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
    folders = Path(sysconfig.get_path("purelib")), Path(sys.prefix, "disassembler")
    return next(path for folder in folders for path in folder.glob(f"nvidia/*/bin/{name}"))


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
