"""The gated delta rule: linear attention that keeps a memory of a fixed size for each sequence and head.

A head's memory `S` maps keys to values. Each token decays it, corrects what it gives for the token's key, and reads it:

    S = exp(log_decay) * S
    S = S + outer(k, beta * (v - k @ S))
    out = q @ S

Gated DeltaNet has one decay for a head, and KDA one for each row of `S`. Mamba-2 has no `beta`, and adds
`outer(k, v)` with no correction.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from moe_jax.kernels.backend import Kernels
from moe_jax.kernels.dense import einsum, precision
from moe_jax.kernels.paged_attention.batch import PagedBatch, query_blocks, zero_padding
from moe_jax.kernels.pairing import take
from moe_jax.kernels.table import Kernel
from moe_jax.kernels.timing import Workload, normal, size_class
from moe_jax.kernels.trust import Trial

_CHUNK = 64
_MOST_TIMED_SEQUENCES = 64  # Their memories already fill a GPU with work, and take hundreds of megabytes.
_FORGET = -1e30  # A log of a decay that leaves nothing. Minus infinity would make the gradient NaN.


type Memory = Float[Array, "key_dim value_dim"]  # In float32.


class DeltaInputs(NamedTuple):
    """The rule's inputs. The last two are float32. A token of zeros leaves the memory as it is."""

    q: Float[Array, "... key_dim"]
    k: Float[Array, "... key_dim"]
    v: Float[Array, "... value_dim"]
    log_decay: Float[Array, "... 1_or_key_dim"]
    beta: Float[Array, "..."] | None


def one_token(memory: Memory, token: DeltaInputs) -> tuple[Memory, Float[Array, " value_dim"]]:
    q, k, v = (x.astype(jnp.float32) for x in (token.q, token.k, token.v))
    memory *= jnp.exp(token.log_decay)[:, None]
    added = v if token.beta is None else token.beta * (v - (k[:, None] * memory).sum(0))
    memory += k[:, None] * added[None, :]
    return memory, (q[:, None] * memory).sum(0).astype(token.v.dtype)


class ChunkTerms(NamedTuple):
    """What a chunk's tokens do to each other. It does not depend on the memory, so all chunks can find it at once."""

    corrections: Float[Array, "size size"] | None  # From the first memory's errors, to what each token adds.
    scores: Float[Array, "size size"]  # From what each token adds, to each one's result.
    decay_in: Float[Array, "size 1_or_key_dim"]  # What is left of the first memory at each token.
    decay_out: Float[Array, "size 1_or_key_dim"]  # What is left of each token's addition at the end.


def chunk_terms(chunk: DeltaInputs) -> ChunkTerms:
    """Its size is a power of two."""
    dtype, corrections = chunk.q.dtype, None
    if chunk.beta is not None:
        overlaps = chunk.beta[:, None] * _decayed_products(chunk.k, chunk)
        corrections = (_unit_lower_inverse(overlaps, precision(dtype)) * chunk.beta[None, :]).astype(dtype)
    scores = _decayed_products(chunk.q, chunk).astype(dtype)
    return ChunkTerms(corrections, scores, *_decays_in_blocks(chunk.log_decay, len(chunk.q)))


def _decays_in_blocks(log_decay: Float[Array, "size lanes"], block: int) -> tuple[Array, Array]:
    """For each token: the decay from the start of its block through itself, and from after it through the block's end.

    Each stretch is summed for itself. A difference of running sums would lose its digits after a strong decay.
    """
    blocks = log_decay.reshape(-1, block, log_decay.shape[1])
    after = lax.cumsum(jnp.pad(blocks[:, 1:], [(0, 0), (0, 1), (0, 0)]), 1, reverse=True)
    return jnp.exp(jnp.cumsum(blocks, 1)).reshape(log_decay.shape), jnp.exp(after).reshape(log_decay.shape)


def _decayed_products(x: Float[Array, "size key_dim"], chunk: DeltaInputs) -> Float[Array, "size size"]:
    """The product of each row of `x` with what is left of its own token's key and of each earlier one's."""
    place = jnp.arange(len(x), dtype=jnp.int32)
    later, earlier = place[:, None], place[None, :]
    if chunk.log_decay.shape[1] == 1:
        steps = jnp.where(later > earlier, chunk.log_decay, 0.0)
        return jnp.where(later >= earlier, einsum("id,jd->ij", x, chunk.k) * jnp.exp(jnp.cumsum(steps, 0)), 0.0)
    # A decay for each lane has to go into the factors. Any two tokens lie in neighbouring blocks of some power of two.
    # Their decay is split at the border between those, so that neither factor is above 1.
    products = jnp.where(later == earlier, einsum("id,id->i", x, chunk.k)[:, None], 0.0)
    for level in range(len(x).bit_length() - 1):
        since, until = _decays_in_blocks(chunk.log_decay, 2**level)
        across = einsum("id,jd->ij", (x * since).astype(x.dtype), (chunk.k * until).astype(x.dtype))
        products = jnp.where((later > earlier) & ((later ^ earlier) >> level == 1), across, products)
    return products


def one_chunk(memory: Memory, chunk: DeltaInputs, terms: ChunkTerms) -> tuple[Memory, Float[Array, "size value_dim"]]:
    """The same as `one_token` for each in turn, from five matmuls."""
    dtype, added = chunk.q.dtype, chunk.v
    rounded = memory.astype(dtype)

    def read(x: Array) -> Array:
        return einsum("ik,kv->iv", (x * terms.decay_in).astype(dtype), rounded)

    if terms.corrections is not None:
        added = einsum("ij,jv->iv", terms.corrections, (chunk.v - read(chunk.k)).astype(dtype)).astype(dtype)
    out = read(chunk.q) + einsum("ij,jv->iv", terms.scores, added)
    left = (chunk.k * terms.decay_out).astype(dtype)
    return memory * terms.decay_in[-1][:, None] + einsum("ki,iv->kv", left.T, added), out.astype(dtype)


def _unit_lower_inverse(matrix: Float[Array, "size size"], how: lax.Precision) -> Float[Array, "size size"]:
    """The inverse of a matrix with ones on its diagonal and `matrix` below it.

    Each round joins pairs of inverted blocks on the diagonal. A series of powers would be shorter, but its terms grow
    past float32's digits when a chunk repeats one key.
    """
    place = jnp.arange(len(matrix), dtype=jnp.int32)
    row, column = place[:, None], place[None, :]

    def corners(level: int) -> Array:
        """What lies between two neighbouring blocks of 2**level."""
        return jnp.where((row > column) & ((row ^ column) >> level == 1), matrix, 0.0)

    inverse = (row == column).astype(jnp.float32) - corners(0)
    for level in range(1, len(matrix).bit_length() - 1):
        inverse -= jnp.dot(jnp.dot(inverse, corners(level), precision=how), inverse, precision=how)
    return inverse


def over_sequence(tokens: DeltaInputs, starts: Bool[Array, " length"]) -> Float[Array, "length heads value_dim"]:
    """With no cache, and differentiable. The memory is emptied before each token that `starts` marks."""
    length, heads, key_dim = tokens.q.shape
    size = min(_CHUNK, 1 << (length - 1).bit_length())

    def in_chunks(x: Array) -> Array:
        padded = jnp.pad(x, [(0, -length % size)] + [(0, 0)] * (x.ndim - 1))
        return padded.reshape(-1, size, *x.shape[1:]).swapaxes(1, 2)

    @jax.checkpoint  # The gradient keeps only each chunk's first memory.
    def add_chunk(memories: Array, chunk: tuple[DeltaInputs, ChunkTerms]) -> tuple[Array, Array]:
        return jax.vmap(one_chunk)(memories, *chunk)

    log_decay = jnp.where(starts[:, None, None], _FORGET, tokens.log_decay)
    chunks = jax.tree.map(in_chunks, tokens._replace(log_decay=log_decay))
    terms = jax.checkpoint(jax.vmap(jax.vmap(chunk_terms)))(chunks)
    _, out = lax.scan(add_chunk, jnp.zeros((heads, key_dim, tokens.v.shape[2]), jnp.float32), (chunks, terms))
    return out.swapaxes(1, 2).reshape(-1, *tokens.v.shape[1:])[:length]


class DeltaProblem(NamedTuple):
    """The shape of one head's memory, whether each of its rows has a decay of its own, and whether there is a beta."""

    key_dim: int
    value_dim: int
    decays_rows: bool = False
    corrects: bool = True

    def gates(self, log_decay: Array, beta: Array) -> tuple[Array, Array | None]:
        """The last two of `DeltaInputs`, from arrays of `[tokens, heads, key_dim]`."""
        return log_decay if self.decays_rows else log_decay[..., :1], beta[..., 0] if self.corrects else None


class GatedDeltaRule(Kernel):
    """The interface of the rule in an engine step."""

    def update(
        self,
        tokens: DeltaInputs,
        pool: Float[Array, "rows heads key_dim value_dim"],
        slots: Int[Array, " sequences"],
        batch: PagedBatch,
        stores: Bool[Array, " sequences"] | None = None,
    ) -> tuple[Float[Array, "tokens heads value_dim"], Array]:
        """The packed tokens' results, and the pool with each sequence's memory brought up to date in its slot.

        A sequence that starts in this step has a memory of zeros, whatever its slot holds. Padding may get anything.

        Args:
            stores: Where it is false, the sequence gets its results, but its slot is left as it was.
        """
        raise NotImplementedError


class Xla(GatedDeltaRule):
    """All the sequences that have one new token at once, and then a loop over the others' chunks."""

    def update(
        self, tokens: DeltaInputs, pool: Array, slots: Array, batch: PagedBatch, stores: Array | None = None
    ) -> tuple[Array, Array]:
        lens = batch.query_lens
        firsts, single = jnp.cumsum(lens) - lens, lens == 1
        targets = slots if stores is None else jnp.where(stores, slots, -1)
        memories = take(pool, jnp.where(single & (batch.kv_lens > 1), slots, -1))
        memories, out = jax.vmap(jax.vmap(one_token))(memories, jax.tree.map(lambda x: take(x, firsts), tokens))
        pool = _put(pool, jnp.where(single, targets, -1), memories)
        if batch.decode_only:
            return out, pool
        out = _put(jnp.zeros_like(tokens.v), jnp.where(single, firsts, -1), out)

        longer = dataclasses.replace(batch, query_lens=jnp.where(single, 0, lens))
        blocks = query_blocks(longer, len(out), _CHUNK)

        def add_chunk(i: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            (out, pool, memory), sequence, position = carry, blocks.sequence[i], blocks.first_position[i]
            done = position - (batch.kv_lens - lens)[sequence]
            rows = jnp.where(jnp.arange(_CHUNK) < blocks.length[i], firsts[sequence] + done + jnp.arange(_CHUNK), -1)
            chunk = jax.tree.map(lambda x: take(x, rows).swapaxes(0, 1), tokens)
            memory = jnp.where(done > 0, memory, jnp.where(position > 0, pool[slots[sequence]], 0))
            memory, results = jax.vmap(one_chunk)(memory, chunk, jax.vmap(chunk_terms)(chunk))
            return _put(out, rows, results.swapaxes(0, 1)), _put(pool, targets[sequence], memory), memory

        return lax.fori_loop(0, (blocks.length > 0).sum(), add_chunk, (out, pool, jnp.zeros_like(pool[0])))[:2]


def _put(x: Array, rows: Array, values: Array) -> Array:
    return x.at[rows].set(values, mode="drop", wrap_negative_indices=False)


def update_memories(
    tokens: DeltaInputs,
    pool: Float[Array, "rows heads key_dim value_dim"],
    slots: Int[Array, " sequences"],
    batch: PagedBatch,
    kernels: Kernels,
    stores: Bool[Array, " sequences"] | None = None,
) -> tuple[Float[Array, "tokens heads value_dim"], Array]:
    """As `GatedDeltaRule.update`, with zeros for padding."""
    problem = DeltaProblem(pool.shape[2], pool.shape[3], tokens.log_decay.shape[2] > 1, tokens.beta is not None)
    workload = workload_for(problem, len(tokens.q), pool.shape[1], tokens.q.dtype, batch.decode_only)
    kernel = kernels.pick(trial_for(problem), tokens.q.dtype, problem, workload)
    out, pool = kernel.update(tokens, pool, slots, batch, stores)
    return zero_padding(out, batch), pool


def workload_for(problem: DeltaProblem, tokens: int, heads: int, dtype: np.dtype, decode_only: bool) -> Workload:
    """A token for each sequence, or one prompt."""
    timed = size_class(tokens)
    tokens = min(timed, _MOST_TIMED_SEQUENCES) if decode_only else timed
    sequences = tokens if decode_only else 1

    def inputs(seed: Array) -> tuple[DeltaInputs, Array, Array]:
        q, k = normal(seed, dtype, 2, tokens, heads, problem.key_dim) * problem.key_dim**-0.5
        v, gates = normal(seed, dtype, tokens, heads, problem.value_dim), jnp.ones(q.shape)
        pool = normal(seed, jnp.float32, sequences, heads, problem.key_dim, problem.value_dim)
        new = DeltaInputs(q, k, v, *problem.gates(-0.1 * gates, 0.5 * gates))
        return new, pool, jnp.full(sequences, tokens // sequences)

    def run(kernel: GatedDeltaRule, _: tuple, inputs: tuple[DeltaInputs, Array, Array]) -> tuple[Array, Array]:
        new, pool, lens = inputs
        return kernel.update(
            new, pool, jnp.arange(sequences), PagedBatch(lens[:, None], lens, lens + 1, 1, decode_only)
        )

    case = f"{heads}x{trial_for(problem).case}-{'decode' if decode_only else 'mixed'}"
    return Workload("gated_delta", case, timed, dtype, problem, run, inputs)


@functools.cache
def trial_for(problem: DeltaProblem) -> Trial:
    case = "{}x{}".format(*problem) + "-by-row" * problem.decays_rows + "-uncorrected" * (not problem.corrects)
    return Trial("gated_delta", case, functools.partial(_trial, problem), problem)


def _trial(problem: DeltaProblem, kernel: GatedDeltaRule, dtype: np.dtype) -> list[Array]:
    """A decode step and a mixed one. Each has a sequence that starts, one that is not stored, and padding."""
    rng, heads = np.random.default_rng(0), 2
    slots, cached = np.array([[3, 0, 1, -1], [0, 5, 9, 0]], np.int32)

    @functools.partial(jax.jit, static_argnums=3)
    def step(tokens: DeltaInputs, pool: Array, lens: Array, decode_only: bool) -> tuple[Array, Array]:
        batch = PagedBatch(lens[:, None], lens, lens + cached, page_size=1, decode_only=decode_only)
        out, pool = kernel.update(tokens, pool, jnp.asarray(slots), batch, jnp.asarray(slots != 1))
        return zero_padding(out, batch), pool

    results = []
    for lens, count in (([1, 1, 1, 0], 4), ([37, 1, 70, 0], 112)):
        q, k = (rng.normal(size=(2, count, heads, problem.key_dim)) * problem.key_dim**-0.5).astype(dtype)
        v = rng.normal(size=(count, heads, problem.value_dim)).astype(dtype)
        decay, beta = rng.uniform(0.8, 1, (2, *q.shape)).astype(np.float32)
        pool = rng.normal(size=(4, heads, problem.key_dim, problem.value_dim)).astype(np.float32)
        tokens = DeltaInputs._make([q, k, v, *problem.gates(np.log(decay), beta)])
        results += step(tokens, pool, np.array(lens, np.int32), count == 4)
    return results


TRIALS = {
    "128x128": trial_for(DeltaProblem(128, 128)),
    "by_row": trial_for(DeltaProblem(128, 128, decays_rows=True)),
    "uncorrected": trial_for(DeltaProblem(128, 64, corrects=False)),
}
