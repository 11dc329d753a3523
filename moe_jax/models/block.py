"""One block of the decoder."""

from typing import Any, NamedTuple

import jax
from flax import nnx
from jaxtyping import Array, Float, Int

from moe_jax.kernels.add_norm import add, add_and_norm
from moe_jax.models.attention import Attention
from moe_jax.models.config import AttentionConfig, ModelConfig
from moe_jax.models.context import Context
from moe_jax.models.latent_attention import LatentAttention
from moe_jax.models.linear import MLP
from moe_jax.models.norms import RMSNorm
from moe_jax.moe.layer import MoE, MoEAux
from moe_jax.moe.weights import WeightMaker


class Residual(NamedTuple):
    """The residual stream, and an update that is still to be added to it.

    A block leaves its last update to the next block, where the sum and the norm of it are one pass over memory.
    """

    stream: Float[Array, "tokens hidden"]
    update: Float[Array, "tokens hidden"] | None = None

    def total(self, scale: float) -> Float[Array, "tokens hidden"]:
        return self.stream if self.update is None else add(self.stream, self.update, scale)


class Block(nnx.Module):
    """Attention, then either `moe` or, in a dense block, `mlp`. The other is None."""

    def __init__(self, config: ModelConfig, index: int, maker: WeightMaker, num_slots: int | None) -> None:
        hidden, dense = config.hidden_size, index in config.dense_layers
        self.runtime, self.residual_scale = maker.runtime, config.residual_scale
        self.attention_norm = RMSNorm(hidden, config.norm_eps, maker)
        mixer = config.mixer_of(index)
        self.attention = (
            Attention(mixer, hidden, config.window_of(index), config.norm_eps, maker)
            if isinstance(mixer, AttentionConfig)
            else LatentAttention(mixer, hidden, maker)
        )
        self.mlp_norm = RMSNorm(hidden, config.norm_eps, maker)
        self.mlp = MLP(hidden, config.dense_width, config.moe.activation, maker) if dense else None
        self.moe = None if dense else MoE(config.moe, rngs=maker.rngs, runtime=maker.runtime, num_slots=num_slots)

    def __call__(
        self,
        residual: Residual,
        context: Context,
        state: Any = None,
        routes: Int[Array, "tokens k"] | None = None,
    ) -> tuple[Residual, Any, MoEAux | None]:
        """The new residual, the mixer's `state` with these tokens in it, and what was routed.

        Args:
            state: The arrays that hold what the mixer declares, or None with no cache.
            routes: Expert ids to replay.
        """
        with jax.named_scope("attention"):
            stream, normed = self._add_and_norm(residual, self.attention_norm)
            update, state = self.attention(normed, context, state)
        with jax.named_scope("mlp" if self.moe is None else "moe"):
            stream, normed = self._add_and_norm(Residual(stream, update), self.mlp_norm)
            if self.moe is None:
                assert self.mlp is not None
                update, aux = self.mlp(normed), None
            else:
                update, aux = self.moe(normed, mask=context.real, routed_experts=routes, return_aux=True)
        return Residual(stream, update), state, aux

    def _add_and_norm(self, residual: Residual, norm: RMSNorm) -> tuple[Array, Array]:
        if residual.update is None:
            return residual.stream, norm(residual.stream)
        return add_and_norm(
            residual.stream,
            residual.update,
            norm.weight[...],
            scale=self.residual_scale,
            eps=norm.eps,
            kernels=self.runtime.kernels,
            partition=self.runtime.partition,
        )
