"""Compiling for H100s that are not there. It needs JAX's CUDA plugin and ptxas, but no GPU or driver."""

import functools
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import jax
from jax.experimental import topologies

from moe_jax.sharding.layout import as_layout, on_devices

H100 = """
gpu_device_info {
  cuda_compute_capability { major: 9 minor: 0 feature_extension: ACCELERATED_FEATURES }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  device_memory_size: 84942979072  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
}
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
"""


@functools.cache
def on_h100s(layout):
    layout = as_layout(layout)
    topology = f"1x{-(-layout.num_devices // 8)}x{min(8, layout.num_devices)}"
    return on_devices(
        layout, topologies.get_topology_desc("h100", "cuda", target_config=H100, topology=topology).devices
    )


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
