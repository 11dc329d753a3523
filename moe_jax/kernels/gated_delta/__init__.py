"""The gated delta rule: linear attention that keeps a memory of a fixed size for each sequence and head."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from moe_jax.kernels.backend import Kernels
from moe_jax.kernels.gated_delta.rule import CHUNK, Tokens, chunk_terms, one_chunk, one_token
from moe_jax.kernels.paged_attention.batch import PagedBatch, query_blocks, zero_padding
from moe_jax.kernels.pairing import take
from moe_jax.kernels.table import Kernel
from moe_jax.kernels.trust import Trial


class Problem(NamedTuple):
    key_dim: int
    value_dim: int


class GatedDeltaRule(Kernel):
    def update(
        self,
        tokens: Tokens,
        pool: Float[Array, "rows heads key_dim value_dim"],
        slots: Int[Array, " sequences"],
        batch: PagedBatch,
    ) -> tuple[Float[Array, "tokens heads value_dim"], Array]:
        """The packed tokens' results, and the pool with each sequence's memory brought up to date in its slot.

        A sequence that starts in this step has a memory of zeros, whatever its slot holds. Padding may get anything.
        """
        raise NotImplementedError


class Xla(GatedDeltaRule):
    """All the sequences that have one new token at once, and then a loop over the others' chunks."""

    def update(self, tokens: Tokens, pool: Array, slots: Array, batch: PagedBatch) -> tuple[Array, Array]:
        lens = batch.query_lens
        firsts, single = jnp.cumsum(lens) - lens, lens == 1
        memories = take(pool, jnp.where(single & (batch.kv_lens > 1), slots, -1))
        memories, out = jax.vmap(jax.vmap(one_token))(memories, jax.tree.map(lambda x: take(x, firsts), tokens))
        pool = _put(pool, jnp.where(single, slots, -1), memories)
        if batch.decode_only:
            return out, pool
        out = _put(jnp.zeros_like(tokens.v), jnp.where(single, firsts, -1), out)

        longer = dataclasses.replace(batch, query_lens=jnp.where(single, 0, lens))
        blocks = query_blocks(longer, len(out), CHUNK)

        def add_chunk(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            (out, pool), sequence, position = carry, blocks.sequence[i], blocks.first_position[i]
            first = firsts[sequence] + position - (batch.kv_lens - lens)[sequence]
            rows = jnp.where(jnp.arange(CHUNK) < blocks.length[i], first + jnp.arange(CHUNK), -1)
            chunk = jax.tree.map(lambda x: take(x, rows).swapaxes(0, 1), tokens)
            memory = jnp.where(position > 0, pool[slots[sequence]], 0)
            memory, results = jax.vmap(one_chunk)(memory, chunk, jax.vmap(chunk_terms)(chunk))
            return _put(out, rows, results.swapaxes(0, 1)), pool.at[slots[sequence]].set(memory)

        return lax.fori_loop(0, (blocks.length > 0).sum(), add_chunk, (out, pool))


def _put(x: Array, rows: Array, values: Array) -> Array:
    return x.at[rows].set(values, mode="drop", wrap_negative_indices=False)


def update_memories(
    tokens: Tokens,
    pool: Float[Array, "rows heads key_dim value_dim"],
    slots: Int[Array, " sequences"],
    batch: PagedBatch,
    kernels: Kernels,
) -> tuple[Float[Array, "tokens heads value_dim"], Array]:
    """As `GatedDeltaRule.update`, with zeros for padding."""
    problem = Problem(*pool.shape[2:])
    out, pool = kernels.pick(trial_for(problem), tokens.q.dtype, problem).update(tokens, pool, slots, batch)
    return zero_padding(out, batch), pool


@functools.cache
def trial_for(problem: Problem) -> Trial:
    return Trial("gated_delta", "{}x{}".format(*problem), functools.partial(_trial, problem), problem)


def _trial(problem: Problem, kernel: GatedDeltaRule, dtype: np.dtype) -> list[Array]:
    """A decode step and a mixed one. Each has a sequence that starts, and padding."""
    rng, heads = np.random.default_rng(0), 2
    slots, cached = np.array([[3, 0, 1, -1], [0, 5, 9, 0]], np.int32)

    @functools.partial(jax.jit, static_argnums=3)
    def step(tokens: Tokens, pool: Array, lens: Array, decode_only: bool) -> tuple[Array, Array]:
        batch = PagedBatch(lens[:, None], lens, lens + cached, page_size=1, decode_only=decode_only)
        out, pool = kernel.update(tokens, pool, slots, batch)
        return zero_padding(out, batch), pool

    results = []
    for lens, count in (([1, 1, 1, 0], 4), ([37, 1, 70, 0], 112)):
        q, k = (rng.normal(size=(2, count, heads, problem.key_dim)) * problem.key_dim**-0.5).astype(dtype)
        v = rng.normal(size=(count, heads, problem.value_dim)).astype(dtype)
        decay, beta = rng.uniform(0.8, 1, (2, count, heads)).astype(np.float32)
        pool = rng.normal(size=(4, heads, *problem)).astype(np.float32)
        results += step(Tokens._make([q, k, v, np.log(decay), beta]), pool, np.array(lens, np.int32), count == 4)
    return results


TRIALS = {"128x128": trial_for(Problem(128, 128))}
