"""The multi-token prediction (MTP) layer that some checkpoints have beside their blocks."""

import dataclasses
import math

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from moe_jax.models.block import Block
from moe_jax.models.config import GatedStreams, ModelConfig
from moe_jax.models.layers import Linear, decoder_norm
from moe_jax.models.mixers.context import Context
from moe_jax.models.mixers.state import State
from moe_jax.models.residual import Residual, input_norm, make_connection
from moe_jax.moe.weights import WeightMaker


class DraftLayer(nnx.Module):
    """The MTP layer: from a position's hidden state and the next token, the state that predicts the one after.

    It uses its model's embeddings and head. The hidden state has had its final norm, and is joined to the embedding by
    `join`. But where a model `drafts_from_streams`, it is the residual streams, and the embedding is added to each.
    """

    def __init__(self, config: ModelConfig, maker: WeightMaker) -> None:
        hidden, has_streams = config.hidden_size, config.drafts_from_streams
        own = dataclasses.replace(config.with_draft_layer(), residual=config.residual if has_streams else None)
        normed_together = math.prod(own.stream_shape) if isinstance(own.residual, GatedStreams) else hidden
        self.runtime = maker.runtime
        self.embedding_norm = decoder_norm(hidden, own, maker)
        self.hidden_norm = decoder_norm(normed_together, own, maker)
        self.join = None if has_streams else Linear(2 * hidden, hidden, maker)
        self.from_embedding = Linear(hidden, hidden, maker) if has_streams else None
        self.from_stream = Linear(hidden, hidden, maker) if has_streams else None
        self.block = Block(own, config.num_layers, maker, None)
        self.head_connection = make_connection(own, maker, None, is_first=False)
        self.norm = input_norm(own, maker)

    def __call__(
        self,
        hidden: Float[Array, "tokens ... hidden"],
        embeds: Float[Array, "tokens hidden"],
        context: Context,
        state: State,
    ) -> tuple[Float[Array, "tokens ... hidden"], State]:
        """The hidden state for the next draft, and the layer's part of the cache."""
        embeds = self.embedding_norm(embeds)
        normed = self.hidden_norm(hidden.reshape(-1, self.hidden_norm.scale.size))
        if self.join is not None:
            x = self.join(jnp.concatenate([embeds, normed], -1))
        else:
            assert self.from_embedding is not None
            assert self.from_stream is not None
            streams = self.from_stream(normed.reshape(-1, embeds.shape[1])).reshape(hidden.shape)
            x = streams + self.from_embedding(embeds)[:, None]
        x = jnp.where(jnp.expand_dims(context.real, range(1, x.ndim)), x, 0)
        residual, state, _ = self.block.step(Residual(x), context, state)
        x = residual.summed(self.block.residual_scale).stream
        return self._normed(x) if self.head_connection is None else x, state

    def for_head(self, hidden: Float[Array, "tokens ... hidden"]) -> Float[Array, "tokens hidden"]:
        """What the model's head reads of a hidden state that this layer returned."""
        return hidden if self.head_connection is None else self._normed(self.head_connection.read(Residual(hidden)))

    def _normed(self, x: Array) -> Array:
        return x if self.norm is None else self.norm(x)
