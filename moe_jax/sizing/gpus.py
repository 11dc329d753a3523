"""The GPUs that can be planned for, and their stand-ins for the compiler."""

import dataclasses
import functools
import re

import jax
from jax.experimental import topologies

from moe_jax.errors import MoEJaxError, check_choice, check_count
from moe_jax.sharding import Layout
from moe_jax.sharding.layout import on_devices

MEMORY_FRACTION = 0.92  # What the entry points ask JAX for. The rest is left to CUDA and NCCL.
MAX_GPUS = 1024
_MAX_GIGABYTES = 10_000
_SAME_CARD = 0.075  # Two figures of memory that differ by less are GB and GiB, or what the driver keeps.


@dataclasses.dataclass(frozen=True)
class Gpu:
    """A model of GPU, by NVIDIA's figures. `flops` is dense bfloat16, and `bandwidth` is memory bytes a second.

    `per_machine` of them are joined by their `link`. A GPU that is known only by its memory has neither speed.
    """

    name: str
    memory: int
    bandwidth: float | None
    flops: float | None
    capability: float
    cores: int
    shared_memory: int
    l2_cache: int
    per_machine: int = 8
    link: str = "NVLink"

    @property
    def budget(self) -> int:
        return int(self.memory * MEMORY_FRACTION)


def _card(name: str, gigabytes: float, speeds: tuple[float, float], capability: float, cores: int, l2_mib: int) -> Gpu:
    """An Ada or Blackwell card with no NVLink."""
    return Gpu(name, int(gigabytes * 1e9), *speeds, capability, cores, 99 * 2**10, l2_mib * 2**20, link="PCIe")


GPUS = {
    "h100": Gpu("NVIDIA H100 80GB HBM3", 84_942_979_072, 3.35e12, 989e12, 9, 132, 227 * 2**10, 50 * 2**20),
    "h200": Gpu("NVIDIA H200", 150_000_000_000, 4.8e12, 989e12, 9, 132, 227 * 2**10, 50 * 2**20),
    "b200": Gpu("NVIDIA B200", 191_500_000_000, 7.7e12, 2250e12, 10, 148, 227 * 2**10, 126 * 2**20),
    "gb200": Gpu("NVIDIA GB200", 197_500_000_000, 8e12, 2500e12, 10, 152, 227 * 2**10, 126 * 2**20, per_machine=72),
    "a100": Gpu("NVIDIA A100-SXM4-80GB", 84_942_979_072, 2.039e12, 312e12, 8, 108, 163 * 2**10, 40 * 2**20),
    "l4": _card("NVIDIA L4", 23.58, (300e9, 121e12), 8.9, 58, 48),
    "l40s": _card("NVIDIA L40S", 47.66, (864e9, 362e12), 8.9, 142, 96),
    "rtx4090": _card("NVIDIA GeForce RTX 4090", 25.39, (1008e9, 165e12), 8.9, 128, 72),
    "rtx5090": _card("NVIDIA GeForce RTX 5090", 33.66, (1792e9, 210e12), 12, 170, 96),
    "rtxpro6000": _card("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", 101.97, (1792e9, 504e12), 12, 188, 128),
}


def find_gpu(name: str | None, gigabytes: float | None = None, per_machine: int | None = None) -> Gpu:
    """A known GPU, by default an H100, perhaps in machines of another size.

    With a memory that is not the named GPU's, it is another card of that architecture, whose speeds are not known.
    """
    key = re.sub(r"[ _-]", "", (name or "h100").lower())
    key = "rtx" + key if "rtx" + key in GPUS else key
    check_choice("GPU", key if key in GPUS else name, GPUS)
    gpu = GPUS[key]
    if gigabytes is not None:
        if not 1 <= gigabytes <= _MAX_GIGABYTES:
            raise MoEJaxError(f"A GPU's memory must be from 1 to {_MAX_GIGABYTES:,} GB, not {gigabytes:g}.")
        if name is None or abs(gigabytes * 1e9 / gpu.memory - 1) > _SAME_CARD:
            link = gpu.link if name else "the machine's links"
            gpu = dataclasses.replace(gpu, name=f"GPU of {gigabytes:g} GB", bandwidth=None, flops=None, link=link)
        gpu = dataclasses.replace(gpu, memory=int(gigabytes * 1e9))
    if per_machine is not None:
        check_count("The GPUs in a machine", per_machine)
        gpu = dataclasses.replace(gpu, per_machine=per_machine)
    return gpu


def check_gpu_count(count: int) -> None:
    if count > MAX_GPUS:
        raise MoEJaxError(f"At most {MAX_GPUS} GPUs can be planned for, not {count}.")


def on_machines(layout: Layout, gpu: Gpu) -> Layout:
    """The layout over machines of this GPU, unless it gives their size itself."""
    return dataclasses.replace(layout, ranks_per_machine=layout.ranks_per_machine or gpu.per_machine)


@functools.cache
def on_absent_gpus(layout: Layout, gpu: Gpu) -> Layout:
    """The layout over devices that can be compiled for but not run. It needs JAX's CUDA plugin, and no driver."""
    features = "feature_extension: ACCELERATED_FEATURES" if gpu.capability >= 9 else ""
    major, minor = divmod(round(10 * gpu.capability), 10)
    # Told of no CUDA version, the XLA of JAX 0.11.2 keeps conditionals and library calls out of its graphs.
    description = f"""
        platform_name: "CUDA"  device_description_str: "{gpu.name}"
        gpu_device_info {{
          cuda_compute_capability {{ major: {major} minor: {minor} {features} }}
          core_count: {gpu.cores}  fpus_per_core: 128  clock_rate_ghz: 1.98
          threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
          registers_per_block_limit: 65536  registers_per_core_limit: 65536
          shared_memory_per_block: 49152  shared_memory_per_block_optin: {gpu.shared_memory}
          shared_memory_per_core: {gpu.shared_memory + 1024}  l2_cache_size: {gpu.l2_cache}
          block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
          device_memory_size: {gpu.memory}  memory_bandwidth: {int(gpu.bandwidth or 1e12)}
          driver_version: "12.9.0"  runtime_version: "12.9.0"
        }}"""
    count, layout = layout.num_devices, on_machines(layout, gpu)
    assert layout.ranks_per_machine is not None
    # XLA reads this as NVLink domains x hosts in each x GPUs in each host.
    topology = f"{-(-count // layout.ranks_per_machine)}x1x{min(layout.ranks_per_machine, count)}"
    try:
        devices = topologies.get_topology_desc("absent", "cuda", target_config=description, topology=topology).devices
    except (NotImplementedError, jax.errors.JaxRuntimeError) as error:
        raise MoEJaxError(
            f"Compiling for absent GPUs needs JAX's CUDA plugin ({error}). Install this package's cuda12 or cuda13 "
            "extra; no GPU or driver is needed."
        ) from None
    return on_devices(layout, devices[:count])
