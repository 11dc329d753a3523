"""Refusing made-up weights that could never fit. Unlike a checkpoint's, their size is bounded by no file."""

import os

import jax

from moe_jax.errors import MoEJaxError
from moe_jax.models.decoder import Model


def device_memory() -> int:
    """All the bytes of one GPU that JAX may use, or all the host's, which CPU devices share."""
    if stats := jax.local_devices()[0].memory_stats():
        return stats["bytes_limit"]
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def check_room(model: Model) -> None:
    """It refuses only weights that would not fit if they were spread evenly and had all the memory."""
    needed = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(model))
    memory = device_memory() * (jax.process_count() if jax.default_backend() == "cpu" else model.layout.num_devices)
    if needed > memory:
        raise MoEJaxError(
            f"The weights take {needed / 1e9:,.1f} GB, but layout {model.layout} has {memory / 1e9:,.1f} GB of memory. "
            "Use more devices, or keep fewer layers with num_layers (--num-layers)."
        )
