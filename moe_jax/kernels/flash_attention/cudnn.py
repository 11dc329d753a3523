"""cuDNN's attention for training, through `jax.nn.dot_product_attention`.

That function rounds the log-sum-exp to 16 bits, gives it no gradient, and cannot be handed another kernel's. So cuDNN
runs both passes or neither, and has no sinks. Nor does it take documents' offsets: they, padding and windows are all in
one mask of every query and key. cuDNN reads that mask, and skips only the blocks that are above the diagonal.
"""

import functools
from collections.abc import Callable
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array

from moe_jax.kernels.devices import Target
from moe_jax.kernels.flash_attention import (
    Attended,
    FlashAttention,
    FlashInputs,
    FlashOptions,
    FlashProblem,
    Gradients,
    visible_keys,
)
from moe_jax.kernels.flash_attention.blockwise import fill_block


class Cudnn(FlashAttention):
    """It suits only gradients. Attention that is not differentiated is left to its base."""

    backend = "cudnn"
    runs_both_passes = True
    implementation: ClassVar[Literal["cudnn", "xla"]] = "cudnn"

    @classmethod
    def suits(cls, problem: FlashProblem, target: Target) -> bool:
        return (
            problem.backward
            and problem.dtype in (jnp.bfloat16, jnp.float16)
            and not (problem.sinks or problem.long)
            and problem.dim == problem.value_dim
            and problem.dim % 8 == 0
            and problem.dim <= (256 if target.is_hopper else 128)
        )

    def both_passes(self, inputs: FlashInputs, settings: FlashOptions) -> tuple[Array, Callable[[Array], Gradients]]:
        # With a mask, cuDNN has no gradient for odd lengths.
        segments, real = fill_block(inputs.segments), fill_block(inputs.real)

        def mask_of_row(segments: Array, real: Array) -> Array:
            return jax.vmap(functools.partial(visible_keys, segments, real, settings.window))(jnp.arange(len(real)))

        def attend(q: Array, k: Array, v: Array) -> Array:
            out = jax.nn.dot_product_attention(
                fill_block(q),
                fill_block(k),
                fill_block(v),
                mask=jax.vmap(mask_of_row)(segments, real)[:, None],
                scale=settings.scale,
                is_causal=True,
                implementation=self.implementation,
            )
            return out[:, : q.shape[1]]

        return jax.vjp(attend, inputs.q, inputs.k, inputs.v)

    def backward(self, inputs: FlashInputs, settings: FlashOptions, attended: Attended, grad_out: Array) -> Gradients:
        return self.both_passes(inputs, settings)[1](grad_out)
