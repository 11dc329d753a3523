"""Every round of a split in one Triton program. The reference explains the arithmetic."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array

from moe_jax.kernels.split import LEVELLING_ROUNDS, MOST_ASSIGNING_ROUNDS, Split
from moe_jax.kernels.triton_calls import Pointer, launch, load_rows, power_of_two, store_rows


@dataclasses.dataclass(frozen=True)
class _SplitPlan:
    """The sizes that the kernels are compiled for."""

    experts: int
    ranks: int
    expert_lanes: int
    rank_lanes: int
    rounds: int


class Triton(Split):
    """The same searches, each in one launch."""

    backend = "triton"

    def level(self, fixed: Array, counts: Array, holds: Array) -> Array:
        return self._launch(moe_split, LEVELLING_ROUNDS, holds.shape, holds, fixed, counts)

    def assign(self, fixed: Array, costs: Array, holds: Array, start: Array) -> Array:
        return self._launch(moe_split_whole, MOST_ASSIGNING_ROUNDS, start.shape, holds, fixed, costs, start)

    def _launch(self, kernel: Any, rounds: int, shape: tuple[int, ...], holds: Array, *vectors: Array) -> Array:
        experts, ranks = holds.shape
        plan = _SplitPlan(experts, ranks, power_of_two(experts), power_of_two(ranks), rounds)
        out, warps = jax.ShapeDtypeStruct(shape, jnp.int32), min(16, max(1, plan.expert_lanes * plan.rank_lanes // 256))
        return launch(kernel, (1,), self.target, holds, *vectors, out, plan, warps=warps)[0]


@triton.jit
def _read(holders: Pointer, by_rank: Pointer, by_expert: Pointer, plan: tl.constexpr) -> tuple:
    """The indices of the experts and of the ranks, then the three arrays, padded with zeros."""
    expert, rank = tl.arange(0, plan.expert_lanes), tl.arange(0, plan.rank_lanes)
    holds = load_rows(holders, expert, expert < plan.experts, rank, plan.ranks) != 0
    fixed = tl.load(by_rank + rank, mask=rank < plan.ranks, other=0)
    return expert, rank, holds, fixed, tl.load(by_expert + expert, mask=expert < plan.experts, other=0)


@triton.jit
def _shares(log_weight: tl.tensor, holds: tl.tensor) -> tl.tensor:
    keys = tl.where(holds, log_weight[None, :], -1e30)
    weights = tl.exp(keys - tl.max(keys, 1)[:, None])
    return tl.where(holds, weights / tl.sum(weights, 1)[:, None], 0.0)


@triton.jit
def moe_split(holders: Pointer, by_rank: Pointer, by_expert: Pointer, out: Pointer, plan: tl.constexpr) -> None:
    expert, rank, holds, fixed, counts = _read(holders, by_rank, by_expert, plan)
    floor, tokens = fixed.to(tl.float32), counts.to(tl.float32)[:, None]
    mean = tl.maximum(tl.sum(floor) + tl.sum(tokens), 1.0) / plan.ranks
    log_weight = tl.zeros_like(floor)
    for _ in range(plan.rounds):
        load = floor + tl.sum(_shares(log_weight, holds) * tokens, 0)
        log_weight -= 1.5 * tl.log(tl.clamp(load / mean, 0.25, 4.0))
    running = tl.cumsum((_shares(log_weight, holds) * 2**24).to(tl.int32), 1)
    total = tl.max(running, 1)[:, None]
    ends = (running.to(tl.float32) / tl.maximum(total, 1).to(tl.float32) * tokens + 0.5).to(tl.int32)
    ends = tl.where(running == total, counts[:, None], tl.minimum(ends, counts[:, None]))
    store_rows(out, expert, expert < plan.experts, rank, plan.ranks, ends)


@triton.jit
def moe_split_whole(
    holders: Pointer, by_rank: Pointer, by_expert: Pointer, start: Pointer, out: Pointer, plan: tl.constexpr
) -> None:
    expert, rank, holds, fixed, costs = _read(holders, by_rank, by_expert, plan)
    place = tl.load(start + expert, mask=expert < plan.experts, other=0)
    rounds, moved = tl.zeros([], tl.int32), tl.full([], 1, tl.int32)
    while (moved > 0) & (rounds < plan.rounds):
        is_source = rank[None, :] == place[:, None]
        load = (fixed + tl.sum(tl.where(is_source, costs[:, None], 0), 0))[None, :]
        holders_load = tl.where(holds, load, 2**31 - 1)
        least = tl.min(holders_load, 1)
        target = tl.min(tl.where(holders_load == least[:, None], rank[None, :], plan.rank_lanes), 1)
        gains = (costs > 0) & (tl.sum(tl.where(is_source, load, 0), 1) - least > costs)
        involves = gains[:, None] & (is_source | (rank[None, :] == target[:, None]))
        first = tl.min(tl.where(involves, expert[:, None], plan.expert_lanes), 0)
        moves = tl.sum((expert[:, None] == first[None, :]).to(tl.int32), 1) == 2
        place, rounds, moved = tl.where(moves, target, place), rounds + 1, tl.sum(moves.to(tl.int32))
    tl.store(out + expert, place, mask=expert < plan.experts)
