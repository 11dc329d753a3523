"""Sums over the vocabulary, such as a token's log-probability or a divergence, that never hold all the logits."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from moe_jax.models.layers import TokenTable
from moe_jax.moe.weights import specs_in_use
from moe_jax.sharding import Partition

SCORED_AT_ONCE = 512  # The tokens on a rank whose logits are held at once.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Logits:
    """Logits that have not been computed yet: a model's head, and its input `x`, after the final norm."""

    head: TokenTable
    x: Float[Array, "... hidden"]
    scale: float = dataclasses.field(metadata={"static": True})
    cap: float | None = dataclasses.field(metadata={"static": True})

    @jax.named_scope("head")
    def computed(self) -> Float[Array, "tokens rows"]:
        """The logits of flat tokens, with those of the rows that pad the head."""
        logits = self.head(self.x, jnp.float32) * self.scale
        return logits if self.cap is None else self.cap * jnp.tanh(logits / self.cap)


def sum_over_vocabulary(
    terms: Callable[..., Float[Array, "tokens vocab"]],
    logits: Sequence[Logits],
    *per_token: Array,
    temperature: float | Array = 1.0,
) -> Float[Array, "batch length"]:
    """For each token, the sum of `terms(ids, *log_probs, *per_token)` over the vocabulary. For use under `automatic`.

    `terms` is given a few tokens and a part of the vocabulary at a time: that part's `ids`, and each model's
    log-probabilities for it. Each rank loops over its own tokens, so the head's gradient is summed over the ranks once.

    Args:
        logits: Of models with one layout and one size of vocabulary. Their `x` is `[batch, length, hidden]`.
        per_token: Arrays of `[batch, length]`.
    """
    partition, size = logits[0].head.runtime.partition, logits[0].head.size
    batch, length = logits[0].x.shape[:2]

    def on_rank(heads: list[TokenTable], temperature: Array, xs: list[Array], others: list[Array]) -> Array:
        def one_chunk(chunk: tuple[list[Array], list[Array]]) -> Array:
            own = [
                dataclasses.replace(one, head=head, x=x) for one, head, x in zip(logits, heads, chunk[0], strict=True)
            ]
            scores = [one.computed() / temperature for one in own]
            ids = partition.rank("dense") * scores[0].shape[1] + jnp.arange(scores[0].shape[1])
            log_probs = [_log_softmax(one, ids < size, partition) for one in scores]
            return lax.psum(terms(ids, *log_probs, *chunk[1]).sum(1, where=ids < size), partition.axes("dense"))

        if (tokens := len(xs[0])) <= SCORED_AT_ONCE:
            return one_chunk((xs, others))

        def cut(x: Array) -> Array:
            padded = jnp.pad(x, [(0, -tokens % SCORED_AT_ONCE)] + [(0, 0)] * (x.ndim - 1))
            return padded.reshape(-1, SCORED_AT_ONCE, *x.shape[1:])

        # The gradient computes each chunk's logits again.
        return lax.map(jax.checkpoint(one_chunk), jax.tree.map(cut, (xs, others))).ravel()[:tokens]

    def flat(x: Array) -> Array:
        return partition.pad_tokens(x).reshape(-1, *x.shape[2:])

    heads, by_token = [one.head for one in logits], partition.spec("tokens")
    run = partition.per_rank(on_rank, (specs_in_use(heads, partition), jax.P(), by_token, by_token), by_token)
    sums = run(heads, jnp.float32(temperature), [flat(one.x) for one in logits], list(map(flat, per_token)))
    return sums.reshape(-1, length)[:batch]


def _log_softmax(
    scores: Float[Array, "tokens vocab"], is_real: Bool[Array, " vocab"], partition: Partition
) -> Float[Array, "tokens vocab"]:
    """This rank's part of the log-softmax over a vocabulary that several ranks share."""
    axes, real = partition.axes("dense"), jnp.where(is_real, scores, -jnp.inf)
    top = lax.pmax(lax.stop_gradient(real).max(1, keepdims=True), axes)
    log_total = jnp.log(lax.psum(jnp.exp(real - top).sum(1, keepdims=True), axes))
    return jnp.where(is_real, scores - top - log_total, 0)
