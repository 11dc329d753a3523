"""The dense matmul, and the options that programs are compiled with."""

import functools
import os
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import DTypeLike
from jaxtyping import Array, Float


def precision(dtype: DTypeLike) -> lax.Precision:
    """A GPU would multiply float32 as tf32 unless told otherwise."""
    return lax.Precision.HIGHEST if jnp.dtype(dtype) == jnp.float32 else lax.Precision.DEFAULT


def einsum(formula: str, a: Array, b: Array) -> Array:
    """A product of two arrays of one type, accumulated and returned in float32."""
    return jnp.einsum(formula, a, b, precision=precision(a.dtype), preferred_element_type=jnp.float32)


def project(
    x: Float[Array, "rows in"], weight: Float[Array, "out in"], *, matvec: bool = False
) -> Float[Array, "rows out"]:
    """`x @ weight.T` in the type of `x`, accumulated and returned in float32.

    `matvec` spells it as a multiply and a sum, which a CPU runs twice as fast for a single row.
    """
    weight = weight.astype(x.dtype)
    if matvec:
        return (x.astype(jnp.float32)[:, None] * weight.astype(jnp.float32)).sum(-1)
    return _project_bfloat16(x, weight) if x.dtype == jnp.bfloat16 else einsum("ri,oi->ro", x, weight)


@jax.custom_jvp
def _project_bfloat16(x: Array, weight: Array) -> Array:
    """Its derivatives are bfloat16 products too. JAX's own would widen both matrices, since the result is float32.

    In float16 they must be widened, or small gradients would be lost.
    """
    return einsum("ri,oi->ro", x, weight)


@functools.partial(_project_bfloat16.defjvp, symbolic_zeros=True)
def _project_bfloat16_jvp(primals: tuple[Array, Array], tangents: tuple[Any, Any]) -> tuple[Array, Array]:
    pairs = (tangents[0], primals[1]), (primals[0], tangents[1])
    terms = [jnp.einsum("ri,oi->ro", *pair) for pair in pairs if not any(isinstance(x, SymbolicZero) for x in pair)]
    return _project_bfloat16(*primals), functools.reduce(jnp.add, terms).astype(jnp.float32)


def compiler_options(device: jax.Device) -> dict[str, Any] | None:
    """For an outermost `jit`."""
    if device.platform != "cpu":
        # XLA's default is off for a program that has a ragged all-to-all. The user's own setting stands.
        option = "xla_gpu_enable_latency_hiding_scheduler"
        return None if device.platform != "gpu" or option in os.environ.get("XLA_FLAGS", "") else {option: True}
    return {
        # Let a one-row matmul stay one fused loop, which reads its weights once, and let that loop use every core.
        "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
        "xla_disable_hlo_passes": "tree_reduction_rewriter,small-while-loop-hoisting",
        "xla_cpu_prefer_vector_width": 512,
        # The default schedule makes every layer's buffers at the start.
        "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    }
