"""`MoEConfig`: what a layer computes."""

import dataclasses
import math
from typing import Literal, get_args

from moe_jax.errors import MoEJaxError, check_choice, check_count, check_positive, divisors
from moe_jax.kernels.activation import activation_named
from moe_jax.kernels.router import MAX_EXPERTS, Rule, Scoring


@dataclasses.dataclass(frozen=True)
class MoEConfig:
    """The sizes and routing of one layer. The defaults are top-k, then a softmax over the chosen logits.

    Attributes:
        hidden_size: The width of the input and output.
        intermediate_size: The inner width of one expert.
        num_experts: Routed experts, at most 1,024.
        top_k: Experts for each token.
        scoring: How logits become scores: `softmax`, `sigmoid`, or `sqrtsoftplus` for the square root of softplus.
        renormalize: Scale each token's chosen scores to sum to one.
        selection_bias: Keep a bias for each expert that is added to the scores for choosing, but not for weighting.
        num_groups: Cut the experts into this many consecutive groups, each with a score.
        top_k_groups: Choose experts only from this many of the best groups.
        routed_scaling_factor: Multiplies the weights, after any renormalising.
        shared_intermediate_size: The total inner width of the shared experts, which every token uses. 0 for none.
        activation: `silu` (SwiGLU), `gelu_tanh` (GeGLU) gpt-oss's `clamped_swiglu`, `situ`, or `relu2`, which has no
            gate. `silu:10` clips the gate and up projections' results at 10, and `situ:4:25` gives their two limits.
        router_bias: Add a learned bias to the logits.
        expert_bias: Add learned biases to the routed experts' projections.
        group_score: A group's score is the sum of its two best experts' with `top2`, and its best one's with `max`.
        shared_gate: Weight the shared experts' output by the sigmoid of a learned map of the input.
        latent_size: The routed experts work in a space of this width, so narrower rows travel to them.
        latent_norm_eps: If given, an RMS norm with this epsilon comes before their sum is widened again.
        expert_scales: Multiply each chosen weight by a learned factor for its expert.
    """

    hidden_size: int
    intermediate_size: int
    num_experts: int
    top_k: int
    _: dataclasses.KW_ONLY
    scoring: Scoring = "softmax"
    renormalize: bool = True
    selection_bias: bool = False
    num_groups: int = 1
    top_k_groups: int = 1
    routed_scaling_factor: float = 1.0
    shared_intermediate_size: int = 0
    activation: str = "silu"
    router_bias: bool = False
    expert_bias: bool = False
    group_score: Literal["top2", "max"] = "top2"
    shared_gate: bool = False
    latent_size: int | None = None
    latent_norm_eps: float | None = None
    expert_scales: bool = False

    @property
    def routed_size(self) -> int:
        """The width of a routed expert's input and output."""
        return self.latent_size or self.hidden_size

    @property
    def projections(self) -> tuple[str, ...]:
        """The names of an expert's matrices."""
        return ("gate", "up", "down") if activation_named(self.activation).is_gated else ("up", "down")

    def __post_init__(self) -> None:
        for name in ("hidden_size", "intermediate_size", "num_experts", "top_k", "num_groups", "top_k_groups"):
            check_count(name, getattr(self, name))
        check_count("shared_intermediate_size", self.shared_intermediate_size, minimum=0)
        for name in ("renormalize", "selection_bias", "router_bias", "expert_bias", "shared_gate", "expert_scales"):
            if not isinstance(getattr(self, name), bool):
                raise MoEJaxError(f"{name} must be True or False, not {getattr(self, name)!r}.")
        check_choice("scoring", self.scoring, get_args(Scoring))
        check_choice("group_score", self.group_score, ("top2", "max"))
        if self.shared_gate and not self.shared_intermediate_size:
            raise MoEJaxError("shared_gate needs shared experts. Give a shared_intermediate_size.")
        activation_named(self.activation)
        if self.latent_size is not None:
            check_count("latent_size", self.latent_size)
        if self.latent_norm_eps is not None:
            check_positive("latent_norm_eps", self.latent_norm_eps)
            if self.latent_size is None:
                raise MoEJaxError("latent_norm_eps needs a latent space. Give a latent_size.")
        check_positive("routed_scaling_factor", self.routed_scaling_factor)

        experts, groups, kept = self.num_experts, self.num_groups, self.top_k_groups
        if experts > MAX_EXPERTS:
            raise MoEJaxError(f"num_experts = {experts} is above the limit of {MAX_EXPERTS}.")
        if self.top_k > experts:
            raise MoEJaxError(f"top_k = {self.top_k} is more than num_experts. Choose at most {experts}.")
        if experts % groups:
            raise MoEJaxError(
                f"num_groups = {groups} does not divide num_experts = {experts}. Choose from: {divisors(experts)}."
            )
        if kept > groups:
            raise MoEJaxError(f"top_k_groups = {kept} is more than num_groups. Choose at most {groups}.")
        if self.top_k > kept * experts // groups:
            raise MoEJaxError(
                f"top_k = {self.top_k} is more than the {kept * experts // groups} experts in top_k_groups = {kept} of "
                f"num_groups = {groups}. Lower top_k, or keep {math.ceil(self.top_k * groups / experts)} groups."
            )


def routing_rule(config: MoEConfig) -> Rule:
    return Rule(
        top_k=config.top_k,
        scoring=config.scoring,
        renormalize=config.renormalize,
        num_groups=config.num_groups,
        top_k_groups=config.top_k_groups,
        scale=float(config.routed_scaling_factor),
        group_score=config.group_score,
    )
