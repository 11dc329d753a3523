"""Dense matrices that may have a LoRA adapter, and their products. An adapter is never merged with its matrix."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from moe_jax.kernels.backend import Kernels
from moe_jax.kernels.dense import project
from moe_jax.kernels.grouped_matmul import LowRank
from moe_jax.kernels.linear import linears
from moe_jax.moe.weights import adapter_of


class Adapted(NamedTuple):
    """A matrix and its adapter, as variables, arrays or specs."""

    weight: Any
    lora: LowRank


def with_adapter(module: nnx.Module, name: str) -> Any:
    """A module's variable of this name, as an `Adapted` if it has an adapter."""
    weight, adapter = getattr(module, name), adapter_of(module, name)
    return weight if adapter is None else Adapted(weight, LowRank(adapter.a, adapter.b, adapter.scale))


def base_of(matrix: Any) -> Any:
    return matrix.weight if isinstance(matrix, Adapted) else matrix


def change_by(lora: LowRank, x: Float[Array, "tokens in"]) -> Float[Array, "tokens out"]:
    """What an adapter adds to its matrix's product, in float32."""
    return lora.scale * project(project(x, lora.a).astype(x.dtype), lora.b)


def add_change(y: Float[Array, "tokens out"], x: Float[Array, "tokens in"], matrix: Any) -> Array:
    """The product `y` of `x` and the matrix's `base_of`, with the part of any adapter."""
    return (y + change_by(matrix.lora, x)).astype(y.dtype) if isinstance(matrix, Adapted) else y


def products(
    x: Float[Array, "tokens in"],
    matrices: Sequence[Any],
    kernels: Kernels,
    dtype: DTypeLike = jnp.float32,
    activations: str | None = None,
) -> list[Float[Array, "tokens out"]]:
    """`linears`, for matrices that may be `Adapted`."""
    ys = linears(x, list(map(base_of, matrices)), kernels, dtype, activations)
    return [add_change(y, x, matrix) for y, matrix in zip(ys, matrices, strict=True)]


def product(
    x: Array, matrix: Any, kernels: Kernels, dtype: DTypeLike = jnp.float32, activations: str | None = None
) -> Float[Array, "tokens out"]:
    return products(x, [matrix], kernels, dtype, activations)[0]
