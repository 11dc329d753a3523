"""Counts of tokens: their running total, and how they fall on slots and ranks."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int
from numpy.typing import ArrayLike

from moe_jax.balance.placement import Placement, as_loads, as_placement
from moe_jax.errors import MoEJaxError
from moe_jax.kernels.backend import Kernels
from moe_jax.kernels.pairing import take
from moe_jax.moe.checks import as_array
from moe_jax.moe.replicas import SplitRule, Tables, levelled, make_tables, sole_slots
from moe_jax.sharding import Layout, Partition

DECAY = 0.95


def accumulate(loads: Any, counts: Any, decay: float = DECAY) -> Any:
    """`loads * decay + counts`, for a step's `aux.counts`, which leave padding out. Start from None."""
    if not 0 <= decay <= 1:
        raise MoEJaxError(f"decay must be from 0 to 1, not {decay!r}.")
    if loads is not None and np.ndim(loads) and np.shape(loads) != np.shape(counts):
        raise MoEJaxError(f"loads have shape {np.shape(loads)}, but counts have shape {np.shape(counts)}.")
    return (0.0 if loads is None else loads) * decay + counts


def split(
    counts: ArrayLike, placement: Placement, *, even: bool = False, whole: bool = False, kernels: str = "auto"
) -> Int[Array, "layers slots"]:
    """The tokens that each slot gets in a step with these `[layers, experts]` counts, as the layer splits them.

    By default that is as under `replica_split="level"`.

    Args:
        even: Share each expert evenly among its slots, whatever their ranks' loads.
        whole: Give each expert's tokens to one of its slots, evening out the experts that ranks read.
    """
    if even and whole:
        raise MoEJaxError("even and whole are different splits. Set at most one of them.")
    rule: SplitRule = "even" if even else "whole" if whole else "level"
    return _split(_as_counts(counts, placement), _tables_of(placement), rule, _on_one_device(kernels))


def replay(counts: np.ndarray, placement: Placement, rules: Sequence[SplitRule]) -> np.ndarray:
    """`split` for `[steps, layers, experts]` counts, each step by its own rule: `[steps, layers, ranks, slots]`."""
    tables, kernels = jax.device_put(_tables_of(placement)), _on_one_device("auto")
    slots = [
        _split(_as_counts(step, placement), tables, rule, kernels) for step, rule in zip(counts, rules, strict=True)
    ]
    return np.array(slots).reshape(*counts.shape[:2], placement.ep, -1)


def _on_one_device(kernels: str) -> Kernels:
    return Kernels(kernels, Partition(Layout()).device)


def _as_counts(counts: ArrayLike, placement: Placement) -> Int[Array, "layers experts"]:
    if not isinstance(counts, jax.core.Tracer):
        values = as_loads("counts", counts)
        if (values % 1).any() or values.sum(1).max() >= 2**31:
            raise MoEJaxError("counts must be whole numbers of tokens, fewer than 2**31 in a layer.")
    array = jnp.atleast_2d(as_array("counts", counts)).astype(jnp.int32)
    as_placement(placement).require("the counts have", num_layers=len(array), num_experts=array.shape[-1])
    return array


def _tables_of(placement: Placement) -> Tables:
    tables = [make_tables(row, placement.num_experts, placement.ep) for row in placement.slot_to_expert]
    return jax.tree.map(lambda *layers: np.stack(layers), *tables)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _split(counts: Array, tables: Tables, rule: SplitRule, kernels: Kernels) -> Array:
    def one_layer(counts: Array, tables: Tables) -> Array:
        if rule == "whole":
            return jnp.zeros_like(tables.slot_to_expert).at[sole_slots(counts, tables, kernels)].set(counts)
        if rule == "even":
            copies = jnp.cumsum(tables.copies_on_rank, 1)
            each, extra = jnp.divmod(take(counts, tables.replicated)[:, None], jnp.maximum(copies[:, -1:], 1))
            ends = each * copies + jnp.minimum(copies, extra)
        else:
            ends = levelled(counts, tables, kernels)
        alone = take(jnp.where(tables.row < 0, counts, 0), tables.slot_to_expert)
        return alone.at[tables.slot_on_rank].set(jnp.diff(ends, prepend=0), mode="drop", wrap_negative_indices=False)

    return jax.lax.map(lambda layer: one_layer(*layer), (counts, tables))


def imbalance(counts: ArrayLike, placement: Placement, *, even: bool = False, whole: bool = False) -> np.ndarray:
    """Each layer's busiest rank over its mean rank, in tokens, for one step's counts. 1 is level."""
    slots = np.asarray(split(counts, placement, even=even, whole=whole))
    return busiest_over_mean(slots.reshape(len(slots), placement.ep, -1).sum(2))


def busiest_over_mean(loads: np.ndarray) -> np.ndarray:
    """The maximum over the mean, along the last axis. With no load at all, it is 1."""
    mean = loads.mean(-1)
    return np.divide(loads.max(-1), mean, out=np.ones(mean.shape), where=mean > 0)
