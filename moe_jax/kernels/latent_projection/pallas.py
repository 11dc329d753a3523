"""The two matmuls for Pallas's Triton lowering, which read each head's part of `kv_up` where it lies.

A program makes one tile of one head's result. It skips the matmul if none of its tokens needs it.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jaxtyping import Array

from moe_jax.kernels.dense import einsum
from moe_jax.kernels.latent_projection.interface import FEW_TOKENS, Blend, LatentProjection, Problem
from moe_jax.kernels.paged_attention.pallas_tiles import Lanes, lanes, load_tile


@dataclasses.dataclass(frozen=True)
class Pallas(LatentProjection):
    """A program's tile is `tokens` by `outputs`, and it takes `inputs` at a time."""

    backend = "pallas"
    interpret: ClassVar[bool] = False
    tokens: int = FEW_TOKENS
    outputs: int = 64
    inputs: int = 64

    @classmethod
    def default(cls, problem: Problem, device: jax.Device) -> Self:
        if problem.dtype == "float32":  # No tensor cores, so the operands take registers too.
            return cls(inputs=16)
        return cls() if problem.few_tokens else cls(tokens=64, outputs=128)

    def absorb(self, q: Array, kv_up: Array, nope_dim: int, needed: Array | None = None) -> Array:
        rank, rope_dim = kv_up.shape[2], q.shape[2] - nope_dim
        kernel = functools.partial(self._absorb, nope_dim)
        needed = None if needed is None else needed.astype(jnp.int32)
        return self._launch(kernel, "moe_absorb", rank, rank + rope_dim, q, kv_up, needed)

    def emit(self, mixed: Array, kv_up: Array, nope_dim: int, blend: Blend | None = None) -> Array:
        value_dim = kv_up.shape[1] - nope_dim
        kernel = functools.partial(self._emit, nope_dim)
        return self._launch(kernel, "moe_emit", value_dim, value_dim, mixed, kv_up, blend)

    def _launch(self, kernel: Callable[..., None], name: str, outputs: int, width: int, x: Array, *more: Any) -> Array:
        tokens, heads, _ = x.shape
        return pl.pallas_call(
            kernel,
            out_shape=jax.ShapeDtypeStruct((tokens, heads, width), x.dtype),
            grid=(pl.cdiv(tokens, self.tokens), pl.cdiv(outputs, self.outputs), heads),
            compiler_params=plt.CompilerParams(num_warps=4, num_stages=3),
            interpret=self.interpret,
            name=name,
        )(x, *more)

    def _absorb(self, nope_dim: int, q_ref: Any, kv_up_ref: Any, needed_ref: Any, out_ref: Any) -> None:
        rank, head = kv_up_ref.shape[2], pl.program_id(2)
        token, real = _span(pl.program_id(0), self.tokens, q_ref.shape[0])
        output, is_output = _span(pl.program_id(1), self.outputs, rank)
        is_first_tile = pl.program_id(1) == 0  # It also copies the rotary lanes.
        if needed_ref is not None:
            real &= plt.load(needed_ref.at[token], mask=real, other=0) != 0

        def add(step: Array, total: Array) -> Array:
            lane, inside = _span(step, self.inputs, nope_dim)
            q = load_tile(q_ref, token, head, real, Lanes(lane[None, :], inside[None, :]), q_ref.dtype)
            mask = inside[:, None] & is_output[None, :]
            weights = plt.load(kv_up_ref.at[head, lane[:, None], output[None, :]], mask=mask, other=0.0)
            return total + einsum("ti,io->to", q, weights.astype(q.dtype))

        @pl.when(_any(real))
        def _() -> None:
            total = lax.fori_loop(0, pl.cdiv(nope_dim, self.inputs), add, self._zeros()).astype(out_ref.dtype)
            plt.store(out_ref.at[token[:, None], head, output[None, :]], total, mask=real[:, None] & is_output[None, :])

            @pl.when(is_first_tile)
            def _() -> None:
                rotary = lanes(nope_dim, q_ref.shape[2])
                place = out_ref.at[token[:, None], head, rotary.lane + (rank - nope_dim)]
                plt.store(
                    place, load_tile(q_ref, token, head, real, rotary, q_ref.dtype), mask=real[:, None] & rotary.inside
                )

    def _emit(self, nope_dim: int, mixed_ref: Any, kv_up_ref: Any, blend: Any, out_ref: Any) -> None:
        rank, head = kv_up_ref.shape[2], pl.program_id(2)
        token, real = _span(pl.program_id(0), self.tokens, mixed_ref.shape[0])
        output, is_output = _span(pl.program_id(1), self.outputs, out_ref.shape[2])
        place, mask = (token[:, None], head, output[None, :]), real[:, None] & is_output[None, :]
        needed = real
        if blend is not None:
            share = plt.load(blend.latent_share.at[token, head], mask=real, other=0.0)
            needed = share != 0

        def add(step: Array, total: Array) -> Array:
            lane, inside = _span(step, self.inputs, rank)
            mixed = load_tile(mixed_ref, token, head, needed, Lanes(lane[None, :], inside[None, :]), mixed_ref.dtype)
            is_weight = is_output[:, None] & inside[None, :]
            weights = plt.load(kv_up_ref.at[head, nope_dim + output[:, None], lane[None, :]], mask=is_weight, other=0.0)
            return total + einsum("ti,oi->to", mixed, weights.astype(mixed.dtype))

        steps = _any(needed).astype(jnp.int32) * pl.cdiv(rank, self.inputs)
        total = lax.fori_loop(0, steps, add, self._zeros())
        if blend is not None:
            others = plt.load(blend.values.at[place], mask=mask, other=0.0).astype(jnp.float32)
            total = share[:, None] * total + (1 - share[:, None]) * others
        plt.store(out_ref.at[place], total.astype(out_ref.dtype), mask=mask)

    def _zeros(self) -> Array:
        return jnp.zeros((self.tokens, self.outputs), jnp.float32)


@dataclasses.dataclass(frozen=True)
class Interpreted(Pallas):
    backend = "interpret"
    interpret = True


def _span(block: Array, size: int, end: int) -> tuple[Array, Array]:
    """A block's indices, and which of them are before `end`."""
    index = block * size + jnp.arange(size, dtype=jnp.int32)
    return index, index < end


def _any(flags: Array) -> Array:
    return flags.astype(jnp.int32).max() > 0
