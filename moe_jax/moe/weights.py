"""Making weights where they will live. Each variable's `dims` name its dimensions, and so give its sharding."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike

from moe_jax.moe.runtime import Runtime
from moe_jax.sharding import Dims, Partition

DEFAULT_KERNEL_INIT = jax.nn.initializers.lecun_normal()


@dataclasses.dataclass(frozen=True)
class WeightMaker:
    """No device ever holds more of a weight than its own shard, and the values do not depend on the layout."""

    runtime: Runtime
    rngs: nnx.Rngs
    kernel_init: Initializer = DEFAULT_KERNEL_INIT

    def matrix(self, shape: tuple[int, ...], dims: Dims) -> nnx.Param:
        """`[out, in]` or `[experts, out, in]`. `kernel_init` sees one matrix at a time, as Flax's `[in, out]`."""
        draw = jax.jit(_draw, static_argnums=(1, 2, 3), out_shardings=self.runtime.partition.sharding(*dims))
        return nnx.Param(draw(self.rngs.params(), self.kernel_init, shape, self.runtime.param_dtype), dims=dims)

    def vector(self, shape: tuple[int, ...], dims: Dims, fill: float = 0) -> nnx.Param:
        return nnx.Param(self.full(shape, dims, fill, self.runtime.param_dtype), dims=dims)

    def full(self, shape: tuple[int, ...], dims: Dims, fill: float, dtype: DTypeLike) -> jax.Array:
        make = jax.jit(jnp.full, static_argnums=(0, 1, 2), out_shardings=self.runtime.partition.sharding(*dims))
        return make(shape, fill, dtype)


def _draw(key: jax.Array, init: Initializer, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
    def one(key: jax.Array) -> jax.Array:
        return init(key, (shape[-1], shape[-2]), dtype).T

    return one(key) if len(shape) == 2 else jax.vmap(one)(jax.random.split(key, shape[0]))


def _is_variable(node: Any) -> bool:
    return isinstance(node, nnx.Variable)


def values_of(variables: Any) -> Any:
    return jax.tree.map(lambda variable: variable.get_value(), variables, is_leaf=_is_variable)


def specs_in_use(variables: Any, partition: Partition) -> Any:
    return jax.tree.map(lambda variable: partition.spec_in_use(variable.dims), variables, is_leaf=_is_variable)
