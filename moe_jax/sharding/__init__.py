"""Layouts, meshes and partition specs. No other folder spells a mesh axis."""

from moe_jax.sharding.layout import Layout, simulate_devices
from moe_jax.sharding.partition import Dim, Dims, Partition

__all__ = ["Dim", "Dims", "Layout", "Partition", "simulate_devices"]
