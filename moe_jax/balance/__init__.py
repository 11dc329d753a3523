"""Expert-parallel load balancing (EPLB): count experts' tokens, plan a placement, and move the weights to it."""

from moe_jax.balance.files import read_placement, read_statistics, write_placement
from moe_jax.balance.moving import apply, placement_of
from moe_jax.balance.placement import Placement
from moe_jax.balance.planner import plan
from moe_jax.balance.statistics import accumulate, imbalance, split

__all__ = [
    "Placement",
    "accumulate",
    "apply",
    "imbalance",
    "placement_of",
    "plan",
    "read_placement",
    "read_statistics",
    "split",
    "write_placement",
]
