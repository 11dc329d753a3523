"""Sinkhorn's iteration in Triton, with the matrices in registers through all its rounds."""

import dataclasses

import triton
import triton.language as tl

from moe_jax.kernels.sinkhorn import Matrices, Sinkhorn, SinkhornProblem
from moe_jax.kernels.triton_calls import Pointer, launch, like, power_of_two

_VALUES_AT_ONCE = 256


@dataclasses.dataclass(frozen=True)
class _SinkhornPlan:
    """The compiled sizes. A program takes `at_once` of the `tokens`, with `size` rounded up to `lanes`."""

    tokens: int
    at_once: int
    lanes: int
    size: int
    rounds: int
    eps: float


class Triton(Sinkhorn):
    """All the rounds in one launch."""

    backend = "triton"

    def balance(self, logits: Matrices, problem: SinkhornProblem) -> Matrices:
        lanes = power_of_two(problem.size)
        plan = _SinkhornPlan(len(logits), max(1, _VALUES_AT_ONCE // lanes**2), lanes, *problem)
        grid = (triton.cdiv(plan.tokens, plan.at_once),)
        return launch(moe_sinkhorn, grid, self.target, logits, like(logits), plan, warps=1)[0]


@triton.jit
def moe_sinkhorn(logits: Pointer, out: Pointer, plan: tl.constexpr) -> None:
    token = (tl.program_id(0).to(tl.int64) * plan.at_once + tl.arange(0, plan.at_once))[:, None, None]
    row, column = tl.arange(0, plan.lanes)[None, :, None], tl.arange(0, plan.lanes)[None, None, :]
    exists = (token < plan.tokens) & (row < plan.size) & (column < plan.size)
    place = (token * plan.size + row) * plan.size + column
    x = tl.where(column < plan.size, tl.load(logits + place, mask=exists, other=0), -float("inf"))
    x = tl.exp(x - tl.max(x, 2, keep_dims=True))
    x = tl.where(exists, x / tl.sum(x, 2, keep_dims=True) + plan.eps, 0.0)
    for turn in range(plan.rounds):
        if turn > 0:
            x = tl.where(exists, x / (tl.sum(x, 2, keep_dims=True) + plan.eps), 0.0)
        x = tl.where(exists, x / (tl.sum(x, 1, keep_dims=True) + plan.eps), 0.0)
    tl.store(out + place, x, mask=exists)
