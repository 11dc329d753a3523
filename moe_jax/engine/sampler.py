"""Choosing each sequence's next token, on the device."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from moe_jax.engine.params import MAX_LOGPROBS

_GREEDY_BELOW = 1e-5


class Draws(NamedTuple):
    """Each sequence's sampling values. A row of zeros is greedy."""

    temperature: Float[Array, " sequences"]
    top_k: Int[Array, " sequences"]  # 0 for all.
    top_p: Float[Array, " sequences"]
    key: UInt32[Array, "sequences 2"]
    step: Int[Array, " sequences"]  # Tokens drawn so far: the noise depends on nothing else but the key.
    wants_logprobs: Bool[Array, " sequences"]


class Samples(NamedTuple):
    """`tokens` is -1 where the logits are not finite. The other fields are zero unless some row asked for them."""

    tokens: Int[Array, " sequences"]
    logprob: Float[Array, " sequences"]
    rank: Int[Array, " sequences"]
    top_logprobs: Float[Array, "sequences top"]
    top_tokens: Int[Array, "sequences top"]


@jax.named_scope("sample")
def sample(logits: Float[Array, "sequences vocab"], draws: Draws) -> Samples:
    peak = logits.max(-1, keepdims=True)
    likeliest = logits.argmax(-1).astype(jnp.int32)
    random = draws.temperature >= _GREEDY_BELOW
    drawn = lax.cond(random.any(), lambda: _draw(logits - peak, draws, random), lambda: likeliest)
    tokens = jnp.where(random, drawn, likeliest)

    def report() -> tuple[Array, ...]:
        logprobs = jax.nn.log_softmax(logits)
        chosen = jnp.take_along_axis(logprobs, tokens[:, None], 1)
        rank = (logprobs > chosen).sum(-1, dtype=jnp.int32) + 1
        return chosen[:, 0], rank, *lax.top_k(logprobs, min(MAX_LOGPROBS, logits.shape[1]))

    details = lax.cond(draws.wants_logprobs.any(), report, lambda: jax.tree.map(jnp.zeros_like, jax.eval_shape(report)))
    return Samples(jnp.where(jnp.isfinite(logits).all(-1), tokens, -1), *details)


def _draw(logits: Array, draws: Draws, random: Array) -> Array:
    """The Gumbel-max trick, over the tokens that top-k and then top-p leave."""
    logits /= jnp.maximum(draws.temperature, _GREEDY_BELOW)[:, None]
    logits = _keep_best(logits, jnp.ones_like(logits), draws.top_k, random & (draws.top_k > 0))
    probs = jnp.exp(logits)
    logits = _keep_best(logits, probs, draws.top_p * probs.sum(-1), random & (draws.top_p < 1))

    def noise(key: Array, step: Array) -> Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(key, impl="threefry2x32"), step)
        return jax.random.gumbel(key, logits.shape[1:], jnp.float32)

    return (logits + jax.vmap(noise)(draws.key, draws.step)).argmax(-1).astype(jnp.int32)


def _keep_best(logits: Array, mass: Array, needed: Array, active: Array) -> Array:
    """Keep the best tokens that together hold the `needed` mass, with any that tie with the last of them.

    The cut is found by bisection, one bit at a time: 31 sums cost far less than sorting a vocabulary.
    """

    def cut() -> Array:
        # No logit is above zero, and the bits of a float that is not negative order like the float.
        gap = lax.bitcast_convert_type(jnp.abs(logits), jnp.int32)

        def next_bit(i: Array, bound: Array) -> Array:
            trial = bound | (1 << (30 - i))
            return jnp.where(jnp.where(gap < trial[:, None], mass, 0).sum(-1) < needed, trial, bound)

        bound = lax.fori_loop(0, 31, next_bit, jnp.zeros(len(logits), jnp.int32))
        return jnp.where(active[:, None] & (gap > bound[:, None]), -jnp.inf, logits)

    return lax.cond(active.any(), cut, lambda: logits)
