"""Adding LoRA adapters to a model's attention and experts."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from moe_jax.errors import MoEJaxError, check_choice, check_count
from moe_jax.models.decoder import Model
from moe_jax.moe.experts import Gated
from moe_jax.moe.finding import slots_of
from moe_jax.moe.weights import Adapter, for_each_expert
from moe_jax.sharding import Dims, Partition

TARGETS = ("attention", "experts")


def add_lora(
    model: Model, rank: int = 8, *, alpha: float | None = None, targets: Sequence[str] = TARGETS, seed: int = 0
) -> None:
    """Add float32 `nnx.LoRAParam`s in place, over plain or packed weights. At first they change nothing.

    Args:
        alpha: Each adapter is scaled by `alpha / rank`. By default, twice the rank.
        targets: `attention` is the attention's projections, but for an indexer's and the absorbed `kv_up`.
            `experts` is the routed experts.
    """
    check_count("LoRA's rank", rank)
    targets = [targets] if isinstance(targets, str) else list(targets)
    for target in targets or [""]:
        check_choice("LoRA target", target, TARGETS)
    if not isinstance(alpha := 2 * rank if alpha is None else alpha, Real) or not 0 < alpha < math.inf:
        raise MoEJaxError(f"LoRA's alpha must be a positive number, not {alpha!r}.")
    if model.lora is not None:
        raise MoEJaxError("The model already has LoRA adapters. Load it again for new ones.")
    rngs, partition = nnx.Rngs(seed), model.runtime.partition

    def adapter(weight: nnx.Variable, experts: Any = None) -> Adapter:
        (*_, outputs, inputs), (*lead, out_dim, in_dim) = weight.get_value().shape, weight.dims
        a = _factor(partition, rngs.params(), (rank, inputs), inputs**-0.5, (*lead, None, in_dim), experts)
        b = _factor(partition, rngs.params(), (outputs, rank), 0, (*lead, out_dim, None), experts)
        return Adapter(a, b, float(alpha) / rank)

    for block in model.layers:
        for linear in vars(block.attention).values() if "attention" in targets else ():
            if hasattr(linear, "lora"):
                linear.lora = nnx.data(adapter(linear.weight))
        if block.moe is not None and "experts" in targets:
            experts = block.moe.experts
            experts.lora = nnx.data(
                nnx.Dict({name: adapter(getattr(experts, name), slots_of(block.moe)) for name in Gated._fields})
            )
    model.lora = (rank, float(alpha), tuple(sorted(set(targets))))


def _factor(
    partition: Partition, key: jax.Array, shape: tuple[int, int], bound: float, dims: Dims, experts: Any
) -> nnx.LoRAParam:
    draw = jax.jit(_uniform, static_argnums=1, out_shardings=partition.sharding(*dims))
    return nnx.LoRAParam(draw(key, shape, float(bound), experts), dims=dims)


def _uniform(key: jax.Array, shape: tuple[int, int], bound: float, experts: Any) -> jax.Array:
    return for_each_expert(lambda key: jax.random.uniform(key, shape, jnp.float32, -bound, bound), key, experts)
