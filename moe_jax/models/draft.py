"""The multi-token prediction (MTP) layer that DeepSeek-V3's and GLM's checkpoints carry after their last block."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from moe_jax.models.block import Block, Residual
from moe_jax.models.config import ModelConfig
from moe_jax.models.layers import Linear, RMSNorm
from moe_jax.models.mixers.context import Context
from moe_jax.moe.weights import WeightMaker


class DraftLayer(nnx.Module):
    """The MTP layer: from a position's hidden state and the next token, the state that predicts the one after.

    The layer uses its model's embeddings and head. Hidden states, in and out, have had their final norm.
    """

    def __init__(self, config: ModelConfig, maker: WeightMaker) -> None:
        hidden, eps = config.hidden_size, config.norm_eps
        self.runtime = maker.runtime
        self.embedding_norm, self.hidden_norm = RMSNorm(hidden, eps, maker), RMSNorm(hidden, eps, maker)
        self.join = Linear(2 * hidden, hidden, maker)
        self.block = Block(config, config.num_layers, maker, None)
        self.norm = RMSNorm(hidden, eps, maker)

    def __call__(
        self,
        hidden: Float[Array, "tokens hidden"],
        embedded: Float[Array, "tokens hidden"],
        context: Context,
        state: Any,
    ) -> tuple[Float[Array, "tokens hidden"], Any]:
        x = self.join(jnp.concatenate([self.embedding_norm(embedded), self.hidden_norm(hidden)], -1))
        residual, state, _ = self.block.step(Residual(jnp.where(context.real[:, None], x, 0)), context, state)
        return self.norm(residual.total(self.block.residual_scale)), state
