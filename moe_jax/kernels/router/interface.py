"""What a router computes from its logits, and what a backend implements to do it."""

import dataclasses
from typing import Literal

from jaxtyping import Array, Float, Int

from moe_jax.kernels.table import Kernel


@dataclasses.dataclass(frozen=True)
class Rule:
    """The routing fields of `MoEConfig`, which documents and checks them."""

    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    renormalize: bool = True
    num_groups: int = 1
    top_k_groups: int = 1
    scale: float = 1.0

    @property
    def grouped(self) -> bool:
        return self.top_k_groups < self.num_groups

    def ranks_by_logit(self, biased: bool) -> bool:
        """Softmax keeps the order of the logits, which cannot tie by underflowing."""
        return self.scoring == "softmax" and not biased and not self.grouped


# Keeps 0 / 0 out of renormalised sigmoid scores, as in DeepSeek-V3.
GUARD = 1e-20
# Every candidate's key is at least this, so that -inf can mean "not a candidate".
LOWEST_KEY = -1e38


class Router(Kernel):
    def route(
        self, logits: Float[Array, "tokens experts"], bias: Float[Array, " experts"] | None, rule: Rule
    ) -> tuple[Int[Array, "tokens k"], Float[Array, "tokens k"]]:
        raise NotImplementedError
