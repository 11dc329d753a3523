"""One block of the decoder, and the multi-token prediction (MTP) layer that some checkpoints have after their last."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from moe_jax.errors import MoEJaxError
from moe_jax.kernels.add_norm import add, add_and_norm
from moe_jax.models.config import AttentionConfig, GatedDeltaConfig, LatentAttentionConfig, ModelConfig
from moe_jax.models.layers import MLP, Linear, RMSNorm, decoder_norm
from moe_jax.models.mixers.context import Context, Sequences
from moe_jax.models.mixers.gqa import Attention
from moe_jax.models.mixers.linear_attention import GatedDelta
from moe_jax.models.mixers.mla import LatentAttention
from moe_jax.moe.checks import as_array
from moe_jax.moe.layer import MoE, MoEAux
from moe_jax.moe.offload import ExpertCache, OffloadedMoE
from moe_jax.moe.weights import WeightMaker
from moe_jax.sharding.partition import leading_spec


class Residual(NamedTuple):
    """The residual stream, and an update that is still to be added to it.

    A block leaves its last update to the next block, where the sum and the norm of it are one pass over memory.
    `chosen` has the keys that a sparse-attention indexer chose, if the next block may need them. `experts` is the cache
    that all the blocks share, if their experts are offloaded.
    """

    stream: Float[Array, "tokens hidden"]
    update: Float[Array, "tokens hidden"] | None = None
    chosen: Int[Array, "tokens top_k"] | None = None
    experts: ExpertCache | None = None

    def total(self, scale: float) -> Float[Array, "tokens hidden"]:
        return self.stream if self.update is None else add(self.stream, self.update, scale)


class NextRouter(NamedTuple):
    """The next MoE block's router, with its norm. The stream changes little in a block, so it can guess early."""

    norm: RMSNorm
    router: Any

    def guess(self, stream: Float[Array, "tokens hidden"], real: Array) -> Int[Array, "tokens k"]:
        return self.router(self.norm(stream), mask=real).ids


@dataclasses.dataclass
class BlockContext:
    """A block's inputs and outputs other than the residual stream. A module that wraps a block just passes it on."""

    tokens: Context
    state: Any = None
    routes: Int[Array, "tokens k"] | None = None
    chosen: Int[Array, "tokens top_k"] | None = None
    aux: MoEAux | None = None


class Block(nnx.Module):
    """One decoder layer: `attention` of any kind, then `moe` or, in a dense block, `mlp`. The other is None."""

    def __init__(self, config: ModelConfig, index: int, maker: WeightMaker, num_slots: int | None) -> None:
        hidden, dense = config.hidden_size, index in config.dense_layers
        self.runtime, self.residual_scale = maker.runtime, config.residual_scale
        self.attention_norm = decoder_norm(hidden, config, maker)
        self.attention = _make_mixer(config, index, maker)
        self.mlp_norm = decoder_norm(hidden, config, maker)
        self.mlp = MLP(hidden, config.dense_width, config.moe.activation, maker) if dense else None
        self.moe = None if dense else MoE(config.moe, rngs=maker.rngs, runtime=maker.runtime, num_slots=num_slots)

    def __call__(
        self, x: Float[Array, "... hidden"], context: BlockContext | None = None
    ) -> Float[Array, "... hidden"]:
        """The residual stream after this block.

        Called alone, a block takes `[batch, length, hidden]`. In a model, it gets `[tokens, hidden]` and a `context`.
        """
        if context is None:
            return _alone(self, as_array("x", x))
        residual, context.state, context.aux = self.step(
            Residual(x, chosen=context.chosen), context.tokens, context.state, context.routes
        )
        context.chosen = residual.chosen
        return residual.total(self.residual_scale)

    def step(
        self,
        residual: Residual,
        context: Context,
        state: Any,
        routes: Int[Array, "tokens k"] | None = None,
        following: NextRouter | None = None,
    ) -> tuple[Residual, Any, MoEAux | None]:
        """The new residual, the attention's `state` updated with these tokens, and the MoE layer's routing.

        Args:
            state: The layer's KV cache pages or recurrent state, or None with no cache.
            routes: Expert ids to replay.
            following: With offloaded experts, it guesses which to read ahead.
        """
        experts = residual.experts
        with jax.named_scope("attention"):
            stream, normed = self._add_and_norm(residual, self.attention_norm)
            update, state, chosen = self.attention(normed, context._replace(chosen=residual.chosen), state)
        with jax.named_scope("mlp" if self.moe is None else "moe"):
            stream, normed = self._add_and_norm(Residual(stream, update), self.mlp_norm)
            if self.moe is None:
                assert self.mlp is not None
                update, aux = self.mlp(normed), None
            elif experts is not None:
                assert isinstance(self.moe, OffloadedMoE)
                guess = following and functools.partial(following.guess, stream, context.real)
                update, aux, experts = self.moe.through(experts, normed, context.real, guess)
            else:
                if isinstance(context, Sequences) and context.noise:
                    normed = context.noise.jittered(normed)
                update, aux = self.moe(normed, mask=context.real, routed_experts=routes, return_aux=True)
        return Residual(stream, update, chosen, experts), state, aux

    def _add_and_norm(self, residual: Residual, norm: RMSNorm) -> tuple[Array, Array]:
        if residual.update is None:
            return residual.stream, norm(residual.stream)
        return add_and_norm(
            residual.stream,
            residual.update,
            norm.scale,
            scale=self.residual_scale,
            eps=norm.eps,
            kernels=self.runtime.kernels,
            partition=self.runtime.partition,
        )


@jax.jit
def _alone(block: Block, x: Array) -> Array:
    partition, hidden = block.runtime.partition, block.attention_norm.weight.shape[0]
    if x.ndim != 3 or x.shape[2] != hidden or not x.size:
        raise MoEJaxError(f"A block takes an array of shape [batch, length, {hidden}], not {x.shape}.")
    if isinstance(block.attention, LatentAttention) and block.attention.config.shared_top_k:
        raise MoEJaxError("This block attends to the keys that an earlier one chose, so it cannot be called alone.")

    def run(block: Block, x: Array) -> Array:
        padded = partition.pad_tokens(x.astype(block.runtime.dtype))
        real = (jnp.arange(len(padded)) < len(x)).repeat(x.shape[1])
        context = Sequences(jnp.arange(len(real)) % x.shape[1], real, jnp.zeros(padded.shape[:2], jnp.int32))
        return block(padded.reshape(-1, hidden), BlockContext(context)).reshape(padded.shape)[: len(x)]

    return partition.automatic(run, leading_spec(x, 2))(block, x)


def _make_mixer(config: ModelConfig, layer: int, maker: WeightMaker) -> Any:
    """A layer's attention (its mixer): a module that is called as `module(x, context, state)` for a `Mixed`."""
    match mixer := config.mixer_of(layer):
        case AttentionConfig():
            return Attention(mixer, config, config.window_of(layer), maker)
        case LatentAttentionConfig():
            return LatentAttention(mixer, config.hidden_size, maker)
        case GatedDeltaConfig():
            return GatedDelta(mixer, config.hidden_size, config.norm_eps, maker)


def block_in(layer: nnx.Module) -> Block | None:
    """The `Block` that a model's layer is or wraps, or None if a user's module has replaced it."""
    if isinstance(layer, Block):
        return layer
    return next((module for _, module in nnx.iter_modules(layer) if isinstance(module, Block)), None)


def moe_in(layer: nnx.Module) -> MoE | None:
    return None if (block := block_in(layer)) is None else block.moe


class DraftLayer(nnx.Module):
    """The MTP layer: from a position's hidden state and the next token, the state that predicts the one after.

    DeepSeek-V3 and GLM have one. It uses its model's embeddings and head. Hidden states have had their final norm.
    """

    def __init__(self, config: ModelConfig, maker: WeightMaker) -> None:
        hidden, eps = config.hidden_size, config.norm_eps
        self.runtime = maker.runtime
        self.embedding_norm, self.hidden_norm = RMSNorm(hidden, eps, maker), RMSNorm(hidden, eps, maker)
        self.join = Linear(2 * hidden, hidden, maker)
        self.block = Block(config, config.num_layers, maker, None)
        self.norm = RMSNorm(hidden, eps, maker)

    def __call__(
        self, hidden: Float[Array, "tokens hidden"], embeds: Float[Array, "tokens hidden"], context: Context, state: Any
    ) -> tuple[Float[Array, "tokens hidden"], Any]:
        x = self.join(jnp.concatenate([self.embedding_norm(embeds), self.hidden_norm(hidden)], -1))
        residual, state, _ = self.block.step(Residual(jnp.where(context.real[:, None], x, 0)), context, state)
        return self.norm(residual.total(self.block.residual_scale)), state
