"""The log-probabilities that requests ask for, of drawn tokens and of a prompt's."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from moe_jax.engine.frontend.outputs import Logprob
from moe_jax.engine.frontend.params import MAX_LOGPROBS
from moe_jax.engine.runner.graphs import named_jit, step_options
from moe_jax.engine.runner.tables import shares
from moe_jax.models.decoder import Model, score

_SCORED_AT_ONCE = 64  # Tokens per rank whose logits are computed together, for prompt logprobs.
_BLOCK = 128  # Tokens of the vocabulary.


class Logprobs(NamedTuple):
    """For each row of logits, the log-probability and rank of one token, and the likeliest tokens."""

    logprob: Float[Array, " rows"]
    rank: Int[Array, " rows"]
    top_logprobs: Float[Array, "rows top"]
    top_tokens: Int[Array, "rows top"]

    def entry(self, row: int, token: int, count: int) -> dict[int, Logprob]:
        """Build a row's logprobs entry on the host: `token` and the `count` likeliest tokens."""
        best = zip(self.top_tokens[row, :count].tolist(), self.top_logprobs[row, :count].tolist(), strict=True)
        own = {token: Logprob(float(self.logprob[row]), int(self.rank[row]))}
        return own | {other: Logprob(value, rank) for rank, (other, value) in enumerate(best, 1)}


def logprobs_of(logits: Float[Array, "rows vocab"], tokens: Int[Array, " rows"]) -> Logprobs:
    logprobs = jax.nn.log_softmax(logits)
    chosen = jnp.take_along_axis(logprobs, tokens[:, None], 1, mode="clip")
    rank = (logprobs > chosen).sum(-1, dtype=jnp.int32) + 1
    return Logprobs(chosen[:, 0], rank, *largest(logprobs, min(MAX_LOGPROBS, logits.shape[1])))


def largest(x: Float[Array, "rows vocab"], count: int) -> tuple[Float[Array, "rows count"], Int[Array, "rows count"]]:
    """`lax.top_k`, for which a GPU would sort all of `x`. Only the blocks with the largest peaks can hold any."""
    rows, size = x.shape
    if size <= count * _BLOCK:
        return lax.top_k(x, count)
    blocks = jnp.pad(x, [(0, 0), (0, -size % _BLOCK)], constant_values=-jnp.inf).reshape(rows, -1, _BLOCK)
    best = jnp.sort(lax.top_k(blocks.max(2), count)[1])  # In order, so that ties still go to the lower id.
    values, places = lax.top_k(jnp.take_along_axis(blocks, best[:, :, None], 1, mode="clip").reshape(rows, -1), count)
    return values, jnp.take_along_axis(best, places // _BLOCK, 1, mode="clip") * _BLOCK + places % _BLOCK


def lower_scorer(model: Model, hidden: Any) -> jax.stages.Lowered:
    """The program `(the model's leaves, a step's hidden states, the token after each) -> Logprobs`."""
    partition, (weights, structure) = model.runtime.partition, jax.tree.flatten(model)

    def run(weights: list[Array], *args: Array) -> Logprobs:
        return partition.automatic(_score, partition.spec("tokens"))(jax.tree.unflatten(structure, weights), *args)

    tokens = len(hidden) // partition.size("tokens")
    program = named_jit(
        run, f"score_{tokens}", step_options(partition.device), out_shardings=partition.sharding("tokens")
    )
    return program.lower(weights, hidden, shares(partition, tokens))


def _score(model: Model, hidden: Float[Array, "tokens hidden"], targets: Int[Array, " tokens"]) -> Logprobs:
    """Compute the targets' `Logprobs` in small chunks of tokens, so that the whole step's logits never exist."""
    partition = model.runtime.partition
    by_rank, by_chunk, count = partition.spec("tokens"), partition.spec(None, "tokens"), partition.size("tokens")
    tokens = len(hidden) // count
    size = min(tokens, _SCORED_AT_ONCE)

    def cut(x: Array) -> Array:
        return jnp.pad(x, [(0, -tokens % size)] + [(0, 0)] * (x.ndim - 1)).reshape(-1, size, *x.shape[1:])

    def join(x: Array) -> Array:
        return x.reshape(-1, *x.shape[2:])[:tokens]

    def one_chunk(chunk: tuple[Array, Array]) -> Logprobs:
        return partition.per_rank(logprobs_of, by_rank, by_rank)(score(model, chunk[0]), chunk[1])

    chunks = partition.per_rank(functools.partial(jax.tree.map, cut), by_rank, by_chunk)((hidden, targets))
    return partition.per_rank(functools.partial(jax.tree.map, join), by_chunk, by_rank)(lax.map(one_chunk, chunks))
