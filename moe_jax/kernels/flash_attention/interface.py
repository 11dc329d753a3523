"""What a backend implements to attend within whole documents."""

from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Shaped

from moe_jax.kernels.table import Kernel


class Inputs(NamedTuple):
    q: Float[Array, "batch length heads dim"]
    k: Float[Array, "batch length kv_heads dim"]
    v: Float[Array, "batch length kv_heads value_dim"]
    segments: Shaped[Array, "batch length"]
    real: Bool[Array, "batch length"]
    sinks: Float[Array, " heads"] | None


class Settings(NamedTuple):
    """The arguments of `flash_attention` that are not arrays."""

    scale: float
    window: int | None
    contiguous: bool


class Attended(NamedTuple):
    """`lse` is the log of a query's softmax denominator: the log-sum-exp of its scaled scores and its sink."""

    out: Float[Array, "batch length heads value_dim"]
    lse: Float[Array, "batch length heads"]

    def along(self, grad_out: Array) -> Float[Array, "batch length heads"]:
        """Each query's `out . grad_out`, which the softmax's gradient takes from that of every weight."""
        return (self.out.astype(jnp.float32) * grad_out).sum(-1)


class Problem(NamedTuple):
    """All that a kernel's tiles depend on. The forward and the backward pass are picked separately."""

    heads: int
    kv_heads: int
    dim: int
    value_dim: int
    dtype: np.dtype
    backward: bool = False


type Gradients = tuple[Array, Array, Array]  # Of q, k and v.


class FlashAttention(Kernel):
    differentiable: ClassVar[bool] = False  # Whether JAX can differentiate `forward` itself.

    def forward(self, inputs: Inputs, settings: Settings) -> Attended:
        raise NotImplementedError

    def backward(self, inputs: Inputs, settings: Settings, attended: Attended, grad_out: Array) -> Gradients:
        """`attended` may have come from another backend."""
        raise NotImplementedError
