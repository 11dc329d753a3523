"""Getting an entry point its devices: simulated ones, this host's, or several hosts'."""

import argparse

import jax

from moe_jax.errors import MoEJaxError
from moe_jax.moe.runtime import Runtime
from moe_jax.sharding.compiling import compile_alike
from moe_jax.sharding.devices import MAX_SIMULATED_DEVICES, reserve_cpu_devices
from moe_jax.sharding.joining import join


def add_host_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("several hosts (run the same command on each)")
    group.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    group.add_argument("--num-processes", type=int, metavar="N")
    group.add_argument("--process-id", type=int, metavar="I")
    group.add_argument("--slurm", action="store_true", help="take those three from Slurm's srun")
    group.add_argument(
        "--bind", default="127.0.0.1", metavar="HOST", help="listen here; nothing is authenticated (127.0.0.1)"
    )


def provide_devices(count: int, args: argparse.Namespace | None = None) -> None:
    """Join the other hosts, if the flags name any. With no GPU, simulate this host's share of `count` devices."""
    processes = 1
    if args and (args.slurm or (args.coordinator, args.num_processes, args.process_id) != (None, None, None)):
        processes = join(args.coordinator, args.num_processes, args.process_id, args.bind, slurm=args.slurm)
    if 1 < (own := -(-count // processes)) <= MAX_SIMULATED_DEVICES:
        reserve_cpu_devices(own)
    compile_alike()
    if jax.default_backend() == "cpu" and own > MAX_SIMULATED_DEVICES:
        raise MoEJaxError(
            f"This needs {count} devices. There is no GPU, and at most {MAX_SIMULATED_DEVICES} can be simulated."
        )


def describe_devices(runtime: Runtime) -> str:
    layout, kernels = runtime.layout, f"Kernels: {runtime.kernels}."
    count, hosts = layout.num_devices, f" in {jax.process_count()} processes" * (jax.process_count() > 1)
    if jax.default_backend() != "cpu":
        return f"Running layout {layout} on {count} x {jax.devices()[0].device_kind}{hosts}. {kernels}"
    using = f"simulating {count} CPU devices{hosts} for layout {layout}" if count > 1 else "using the CPU"
    return f"No GPU found: {using}. {kernels}"
