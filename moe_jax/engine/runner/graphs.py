"""Jitting an engine's programs so that the host can launch them and go on.

On a GPU, XLA puts runs of kernels into CUDA graphs. A conditional that stays outside one makes the host wait for its
predicate, and so does each turn of a loop whose length is data. The next step could then not be launched early.
"""

import os
from collections.abc import Callable
from typing import Any

import jax
import jaxlib.version

from moe_jax.kernels.dense import compiler_options

# What XLA puts in graphs by default. A compiler option can only replace this list, and not add to it.
_IN_GRAPHS = ["CONDITIONAL", "CUBLAS", "CUBLASLT", "CUDNN", "CUSTOM_CALL", "DYNAMIC_SLICE_FUSION", "FUSION"]
_IN_GRAPHS += ["COLLECTIVES_KERNEL"] if jaxlib.version.__version_info__ >= (0, 12, 1) else []
_GPU_OPTIONS = {
    # Loops too, which the `xla` kernels have.
    "xla_gpu_enable_command_buffer": ",".join([*_IN_GRAPHS, "WHILE"]),
    # Use XLA's own sort, which a graph can hold, and not a call to a library.
    "xla_gpu_enable_cub_radix_sort": False,
}


def step_options(device: jax.Device) -> dict[str, Any] | None:
    """The compiler's options for a program that runs in a step. Any that the user's `XLA_FLAGS` sets is left alone."""
    if device.platform != "gpu":
        return compiler_options(device)
    given = {flag.lstrip("-").partition("=")[0] for flag in os.environ.get("XLA_FLAGS", "").split()}
    return (compiler_options(device) or {}) | {name: on for name, on in _GPU_OPTIONS.items() if name not in given}


def step_jit(fn: Callable[..., Any], name: str, device: jax.Device, **options: Any) -> Any:
    """`jax.jit` with `step_options`. Profiles and the compilation cache know the program by `name`."""

    def named(*args: Any) -> Any:
        return fn(*args)

    named.__name__ = name
    return jax.jit(named, compiler_options=step_options(device), **options)
