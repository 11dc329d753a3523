"""From router logits to each token's experts and their weights."""

import dataclasses
import functools
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from moe_jax.kernels.backend import Kernels
from moe_jax.kernels.table import Kernel
from moe_jax.kernels.timing import Workload, normal, size_class
from moe_jax.kernels.trust import Trial

MAX_EXPERTS = 1024  # The Triton kernel holds one token's scores in registers.
Scoring = Literal["softmax", "sigmoid", "sqrtsoftplus"]


@dataclasses.dataclass(frozen=True)
class Rule:
    """The routing fields of `MoEConfig`, which documents and checks them."""

    top_k: int
    scoring: Scoring = "softmax"
    renormalize: bool = True
    num_groups: int = 1
    top_k_groups: int = 1
    scale: float = 1.0
    group_score: Literal["top2", "max"] = "top2"

    @property
    def grouped(self) -> bool:
        return self.top_k_groups < self.num_groups

    def sums_two(self, members: int) -> bool:
        """Whether a group of so many experts is scored by its best two, and not by its best."""
        return self.group_score == "top2" and members > 1

    def ranks_by_logit(self, biased: bool) -> bool:
        """Softmax keeps the order of the logits, which cannot tie by underflowing."""
        return self.scoring == "softmax" and not biased and not self.grouped


# Keeps 0 / 0 out of renormalised sigmoid scores, as in DeepSeek-V3.
GUARD = 1e-20
# Every candidate's key is at least this, so that -inf can mean "not a candidate".
LOWEST_KEY = -1e38
OFF = -1e30  # A disabled expert's logit.
BELOW_ANY_SCORE = -1e-30  # It changes no sum of scores.


class LeftOut(NamedTuple):
    """The experts and the tokens that routing must pass over."""

    disabled: Float[Array, " experts"]  # 1 for an expert that is switched off.
    real: Bool[Array, " tokens"]  # False for padding.


def switch_off(logits: Array, bias: Array | None, disabled: Array, rule: Rule) -> tuple[Array, Array | None]:
    """Logits and a selection bias with which no disabled expert is chosen."""
    if bias is not None:  # A score of zero could still win by its bias.
        bias = jnp.where(disabled > 0, OFF, bias)
    elif not rule.ranks_by_logit(biased=False):  # Or tie with a score that has underflowed.
        bias = jnp.where(disabled > 0, BELOW_ANY_SCORE, jnp.float32(0))
    return jnp.where(disabled > 0, OFF, logits), bias


class TopK(Kernel):
    """The interface of choosing each token's experts from its logits."""

    def route(
        self,
        logits: Float[Array, "tokens experts"],
        bias: Float[Array, " experts"] | None,
        rule: Rule,
        left_out: LeftOut | None = None,
    ) -> tuple[Int[Array, "tokens k"], Float[Array, "tokens k"]]:
        """No disabled expert is chosen, and padding gets ids of -1 and weights of 0."""
        raise NotImplementedError


class Xla(TopK):
    """The reference, by `lax.top_k`."""

    def route(
        self, logits: Array, bias: Array | None, rule: Rule, left_out: LeftOut | None = None
    ) -> tuple[Array, Array]:
        if left_out is not None:
            logits, bias = switch_off(logits, bias, left_out.disabled, rule)
        ids = choose(logits, bias, rule)
        if left_out is not None:
            ids = jnp.where(left_out.real[:, None], ids, -1)
        return ids, weigh(logits, ids, rule)


def scores(logits: Float[Array, "tokens experts"], rule: Rule) -> Float[Array, "tokens experts"]:
    if rule.scoring == "sqrtsoftplus":  # A root of zero, as a disabled expert's is, would have an infinite gradient.
        squares = jax.nn.softplus(logits)
        return jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))
    return jax.nn.softmax(logits) if rule.scoring == "softmax" else jax.nn.sigmoid(logits)


def choose(
    logits: Float[Array, "tokens experts"], bias: Float[Array, " experts"] | None, rule: Rule
) -> Int[Array, "tokens k"]:
    """The best experts, best first. `top_k` gives ties to the lower index."""
    keys = logits if rule.ranks_by_logit(bias is not None) else scores(logits, rule)
    if bias is not None:
        keys += bias
    keys = jnp.where(keys > LOWEST_KEY, keys, LOWEST_KEY)  # NaN too.
    keys = jnp.where(keys == 0, 0.0, keys)  # `top_k` would rank 0.0 above -0.0.
    if rule.grouped:
        groups = keys.reshape(len(keys), rule.num_groups, -1)
        group_keys = lax.top_k(groups, 2 if rule.sums_two(groups.shape[2]) else 1)[0].sum(-1)
        kept = (lax.top_k(group_keys, rule.top_k_groups)[1][:, :, None] == jnp.arange(rule.num_groups)).any(1)
        keys = jnp.where(kept[:, :, None], groups, -jnp.inf).reshape(keys.shape)
    return lax.top_k(keys, rule.top_k)[1]


def weigh(logits: Float[Array, "tokens experts"], ids: Int[Array, "tokens k"], rule: Rule) -> Float[Array, "tokens k"]:
    """The weights of the given experts, from their unbiased scores. An id of -1 gets none."""
    routed = ids >= 0

    def pick(values: Array) -> Array:
        return jnp.take_along_axis(values, jnp.maximum(ids, 0), 1, mode="clip")

    if rule.scoring == "softmax" and rule.renormalize:
        weights = jax.nn.softmax(jnp.where(routed, pick(logits), LOWEST_KEY))
    else:
        weights = jnp.where(routed, pick(scores(logits, rule)), 0)
        if rule.renormalize:
            weights = _normalized(weights)
    return jnp.where(routed, weights * rule.scale, 0)


@jax.custom_jvp
def _normalized(weights: Array) -> Array:
    return weights / (weights.sum(-1, keepdims=True) + GUARD)


@_normalized.defjvp
def _normalized_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # The quotient rule would square the denominator, and GUARD squared underflows.
    (weights,), (change,) = primals, tangents
    shares = _normalized(weights)
    return shares, (change - shares * change.sum(-1, keepdims=True)) / (weights.sum(-1, keepdims=True) + GUARD)


def route(
    logits: Float[Array, "tokens experts"],
    bias: Float[Array, " experts"] | None,
    rule: Rule,
    kernels: Kernels,
    left_out: LeftOut | None = None,
) -> tuple[Int[Array, "tokens k"], Float[Array, "tokens k"]]:
    """Each token's experts, best first, and their weights. `bias` sways the choice but not the weights.

    A row's ids are distinct and in range whatever its logits, and ties go to the lower id.
    """
    trial = trial_for(logits.shape[1], rule, bias is not None)
    workload = workload_for(trial, len(logits), logits.shape[1], rule, bias is not None)
    return route_with(kernels.pick(trial, jnp.float32, workload=workload), rule, logits, bias, left_out)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def route_with(
    kernel: TopK, rule: Rule, logits: Array, bias: Array | None, left_out: LeftOut | None
) -> tuple[Array, Array]:
    return kernel.route(logits, bias, rule, left_out)


@route_with.defjvp
def _route_jvp(kernel: TopK, rule: Rule, primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    logits, _, left_out = primals
    ids, weights = route_with(kernel, rule, *primals)

    def weights_of(logits: Array) -> Array:
        return weigh(logits if left_out is None else switch_off(logits, None, left_out.disabled, rule)[0], ids, rule)

    _, change = jax.jvp(weights_of, (logits,), (tangents[0],))
    return (ids, weights), (np.zeros(ids.shape, jax.dtypes.float0), change)


@functools.cache
def trial_for(experts: int, rule: Rule, biased: bool) -> Trial:
    """The kernel is compiled for its count of experts and its rule, so the trial has the same."""

    def run(kernel: TopK, dtype: np.dtype) -> tuple[Array, Array]:
        rng = np.random.default_rng(0)
        logits = rng.normal(size=(16, experts)).astype(dtype)
        logits[0] = 0  # Ties.
        bias = rng.normal(-1, 0.1, experts).astype(dtype) if biased else None
        left_out = LeftOut(jnp.float32(np.arange(experts) == rule.top_k), jnp.arange(len(logits)) != 1)
        return jax.jit(kernel.route, static_argnums=2)(logits, bias, rule, left_out)

    fields = "-".join(map(str, (experts, *dataclasses.astuple(rule), biased)))
    return Trial("router", fields, run, dtype="float32")


def workload_for(trial: Trial, tokens: int, experts: int, rule: Rule, biased: bool) -> Workload:
    tokens = size_class(tokens)

    def inputs(seed: Array) -> tuple[Array, Array | None]:
        """The logits are coarse, so that two scores either tie or differ by more than their rounding."""
        return jnp.round(4 * normal(seed, jnp.float32, tokens, experts)) / 4, jnp.zeros(experts) if biased else None

    def run(kernel: TopK, _: tuple, inputs: tuple[Array, Array | None]) -> tuple[Array, Array]:
        return kernel.route(*inputs, rule)

    return Workload("router", trial.case, tokens, jnp.float32, None, run, inputs)


TRIALS = {
    "softmax": trial_for(120, Rule(6), biased=False),
    "grouped": trial_for(120, Rule(6, "sigmoid", num_groups=6, top_k_groups=3, scale=2.5), biased=True),
    "sqrtsoftplus": trial_for(120, Rule(6, "sqrtsoftplus", scale=1.5), biased=True),
}
