"""Arrays that concatenate one shard for each data-parallel (DP) rank, and programs that run on each shard."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from moe_jax.sharding import Partition


def on_ranks(partition: Partition, fn: Callable[..., Any], in_specs: Any, out_spec: Any, *, donate: int = 0) -> Any:
    """Wrap `fn` in `jit` and `shard_map`, donating its first `donate` arguments."""
    mesh = partition.layout.mesh
    run = partition.automatic(lambda *args: partition.per_rank(fn, in_specs, out_spec)(*args), out_spec)
    return jax.jit(run, donate_argnums=range(donate), out_shardings=mesh and jax.NamedSharding(mesh, out_spec))


def shares(partition: Partition, *shape: int, dtype: Any = np.int32) -> Any:
    """Return the `ShapeDtypeStruct` of an array in which each DP rank has a shard of this `shape`."""
    whole = (partition.size("tokens") * shape[0], *shape[1:])
    return jax.ShapeDtypeStruct(whole, dtype, sharding=partition.sharding("tokens"))


def places(counts: np.ndarray, width: int) -> np.ndarray:
    """Return the items' indices in a padded array, where rank `r` has `counts[r]` items in a shard of `width`."""
    gaps = np.arange(len(counts)) * width - (counts.cumsum() - counts)
    return np.arange(counts.sum()) + gaps.repeat(counts)


def padded(values: np.ndarray, where: np.ndarray, size: int, fill: int = 0) -> np.ndarray:
    if len(where) == size:
        return values.astype(np.int32)
    whole = np.full(size, fill, np.int32)
    whole[where] = values
    return whole
