"""One block of the decoder."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from moe_jax.models.attention import Attention
from moe_jax.models.config import AttentionConfig, ModelConfig
from moe_jax.models.context import Context
from moe_jax.models.latent_attention import LatentAttention
from moe_jax.models.linear import MLP
from moe_jax.models.norms import RMSNorm
from moe_jax.moe.layer import MoE, MoEAux
from moe_jax.moe.weights import WeightMaker


class Block(nnx.Module):
    """Attention, then either `moe` or, in a dense block, `mlp`. The other is None."""

    def __init__(self, config: ModelConfig, index: int, maker: WeightMaker, num_slots: int | None) -> None:
        hidden, dense = config.hidden_size, index in config.dense_layers
        self.residual_scale = config.residual_scale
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


@jax.jit  # Blocks of one kind have one tree structure, so they are traced once.
def run_block(
    block: Block, x: Array, context: Context, pages: Any, routes: Array | None
) -> tuple[Array, Any, MoEAux | None]:
    with jax.named_scope("attention"):
        update, pages = block.attention(block.attention_norm(x), context, pages)
        x = _add(x, update, block.residual_scale)
    if block.moe is not None:
        with jax.named_scope("moe"):
            update, aux = block.moe(block.mlp_norm(x), mask=context.real, routed_experts=routes, return_aux=True)
    else:
        assert block.mlp is not None
        with jax.named_scope("mlp"):
            update, aux = block.mlp(block.mlp_norm(x)), None
    return _add(x, update, block.residual_scale), pages, aux


rerun_block = jax.checkpoint(run_block)


def _add(x: Array, update: Array, scale: float) -> Array:
    return (x + update.astype(jnp.float32) * scale).astype(x.dtype)  # A bfloat16 product would round the scale.
