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


def step_options(device: jax.Device) -> dict[str, Any]:
    """The compiler's options for a program that runs the model. Graphs take loops too, which `xla` kernels have."""
    loops = _on_a_gpu(device, "xla_gpu_enable_command_buffer", ",".join([*_IN_GRAPHS, "WHILE"]))
    return (compiler_options(device) or {}) | loops


def sampler_options(device: jax.Device) -> dict[str, Any]:
    """The sampler sorts inside a conditional. A graph can hold XLA's own sort, which then stands in for a library's."""
    return _on_a_gpu(device, "xla_gpu_enable_cub_radix_sort", False)


def _on_a_gpu(device: jax.Device, option: str, value: object) -> dict[str, Any]:
    """An option for GPUs, unless the user's `XLA_FLAGS` sets it."""
    given = {flag.lstrip("-").partition("=")[0] for flag in os.environ.get("XLA_FLAGS", "").split()}
    return {option: value} if device.platform == "gpu" and option not in given else {}


def named_jit(fn: Callable[..., Any], name: str, compiling: dict[str, Any], **options: Any) -> Any:
    """`jax.jit`, for a program that profiles and the compilation cache know by `name`."""

    def named(*args: Any) -> Any:
        return fn(*args)

    named.__name__ = name
    return jax.jit(named, compiler_options=compiling, **options)
