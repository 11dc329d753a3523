"""The fused router in Triton: one program takes one token from its logits to its ids and weights."""

import dataclasses

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array

from moe_jax.kernels import router
from moe_jax.kernels.router import LeftOut, Rule, TopK
from moe_jax.kernels.triton_calls import Pointer, launch, power_of_two

_NO_ID = tl.constexpr(2**30)
_GUARD, _LOWEST_KEY, _OFF, _BELOW_ANY_SCORE = map(
    tl.constexpr, (router.GUARD, router.LOWEST_KEY, router.OFF, router.BELOW_ANY_SCORE)
)


@dataclasses.dataclass(frozen=True)
class _RouterPlan:
    """The compiled sizes. Experts lie on a grid of `groups` by `members`. Lanes are rounded up to powers of two."""

    groups: int
    members: int
    k: int
    group_lanes: int
    member_lanes: int
    k_lanes: int
    kept_groups: int
    sums_two: bool
    softmax: bool
    sqrt_softplus: bool
    by_logit: bool
    renormalize: bool
    scale: float


class Triton(TopK):
    """The choice and the weights in one launch."""

    backend = "triton"

    def route(
        self, logits: Array, bias: Array | None, rule: Rule, left_out: LeftOut | None = None
    ) -> tuple[Array, Array]:
        (tokens, experts), groups = logits.shape, rule.num_groups if rule.grouped else 1
        members = experts // groups
        plan = _RouterPlan(
            groups,
            members,
            rule.top_k,
            group_lanes=power_of_two(groups),
            member_lanes=power_of_two(members),
            k_lanes=power_of_two(rule.top_k),
            kept_groups=rule.top_k_groups,
            sums_two=rule.sums_two(members),
            softmax=rule.scoring == "softmax",
            sqrt_softplus=rule.scoring == "sqrtsoftplus",
            by_logit=rule.ranks_by_logit(bias is not None),
            renormalize=rule.renormalize,
            scale=float(rule.scale),
        )
        out = (jax.ShapeDtypeStruct((tokens, rule.top_k), dtype) for dtype in (jnp.int32, jnp.float32))
        operands = logits, bias, *(left_out or (None, None)), *out, plan
        warps = max(1, plan.group_lanes * plan.member_lanes // 512)
        ids, weights = launch(moe_router, (tokens,), self.target, *operands, warps=warps)
        return ids, weights


@triton.jit
def moe_router(
    all_logits: Pointer,
    bias: Pointer,
    disabled: Pointer,
    real_tokens: Pointer,
    all_ids: Pointer,
    all_weights: Pointer,
    plan: tl.constexpr,
) -> None:
    token, group, member = (
        tl.program_id(0).to(tl.int64),
        tl.arange(0, plan.group_lanes),
        tl.arange(0, plan.member_lanes),
    )
    exists = (group < plan.groups)[:, None] & (member < plan.members)[None, :]
    expert = tl.where(exists, group[:, None] * plan.members + member[None, :], _NO_ID)
    logits = tl.load(all_logits + token * (plan.groups * plan.members) + expert, mask=exists, other=-float("inf"))
    sway = tl.zeros_like(logits) if bias is None else tl.load(bias + expert, mask=exists, other=0).to(tl.float32)
    if disabled is not None:  # As `switch_off`.
        off = tl.load(disabled + expert, mask=exists, other=0) > 0
        logits, sway = tl.where(off, _OFF, logits), tl.where(off, _BELOW_ANY_SCORE if bias is None else _OFF, sway)
    if plan.sqrt_softplus:
        scores = tl.sqrt_rn(_softplus(logits))
    else:
        scores = _softmax(logits) if plan.softmax else tl.sigmoid(logits)
    keys = logits if plan.by_logit else scores + sway
    keys = tl.where(exists, tl.where(keys > _LOWEST_KEY, keys, _LOWEST_KEY), -float("inf"))  # NaN too.
    if plan.groups > 1:
        keys = tl.where(_best_groups(keys, group, member, plan)[:, None], keys, -float("inf"))

    values = logits if plan.softmax and plan.renormalize else scores
    choice = tl.arange(0, plan.k_lanes)
    ids, weights = tl.full([plan.k_lanes], 0, tl.int32), tl.full([plan.k_lanes], 0, tl.float32)
    for j in range(plan.k):
        best = tl.min(tl.where(keys == tl.max(keys), expert, _NO_ID))
        ids = tl.where(choice == j, best, ids)
        weights = tl.where(choice == j, tl.sum(tl.where(expert == best, values, 0.0)), weights)
        keys = tl.where(expert == best, -float("inf"), keys)
    if plan.renormalize and plan.softmax:
        weights = _softmax(tl.where(choice < plan.k, weights, -float("inf")))
    elif plan.renormalize:
        weights /= tl.sum(weights) + _GUARD
    if real_tokens is not None:
        routed = tl.load(real_tokens + token) != 0
        ids, weights = tl.where(routed, ids, -1), tl.where(routed, weights, 0.0)
    tl.store(all_ids + token * plan.k + choice, ids, mask=choice < plan.k)
    tl.store(all_weights + token * plan.k + choice, weights * plan.scale, mask=choice < plan.k)


@triton.jit
def _softmax(x: tl.tensor) -> tl.tensor:
    shifted = tl.exp(x - tl.max(x))
    return shifted / tl.sum(shifted)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """`log(1 + small)` would lose the digits of a small number, so that has a series."""
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small * (1 / 4 - small / 5))))
    return tl.maximum(x, 0.0, tl.PropagateNan.ALL) + tl.where(small < 0.0625, series, tl.log(1 + small))


@triton.jit
def _best_groups(keys: tl.tensor, group: tl.tensor, member: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    """Which groups have the largest scores."""
    totals = tl.max(keys, 1)
    if plan.sums_two:
        first = tl.min(tl.where(keys == totals[:, None], member[None, :], _NO_ID), 1)
        totals += tl.max(tl.where(member[None, :] == first[:, None], -float("inf"), keys), 1)
    left = totals
    for _ in range(plan.kept_groups):
        left = tl.where(group == tl.min(tl.where(left == tl.max(left), group, _NO_ID)), -float("inf"), left)
    return left != totals
