"""One block of the decoder."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from moe_jax.errors import MoEJaxError
from moe_jax.kernels.add_norm import add_and_norm
from moe_jax.kernels.pairing import take
from moe_jax.models.config import ModelConfig
from moe_jax.models.layers import MLP, RMSNorm, decoder_norm
from moe_jax.models.mixers import config as kinds
from moe_jax.models.mixers.compressed import CompressedAttention
from moe_jax.models.mixers.context import Context, Sequences
from moe_jax.models.mixers.gqa import Attention
from moe_jax.models.mixers.linear_attention import KDA, GatedDelta, Mamba2
from moe_jax.models.mixers.mla import LatentAttention
from moe_jax.models.mixers.state import State
from moe_jax.models.ngrams import NgramEmbedding
from moe_jax.models.residual import Connection, DepthAttention, Residual, Write, input_norm, make_connection
from moe_jax.moe.checks import as_array
from moe_jax.moe.layer import MoE, MoEAux
from moe_jax.moe.offload import OffloadedMoE
from moe_jax.moe.weights import WeightMaker
from moe_jax.sharding.partition import leading_spec


class Constant(nnx.Variable):
    """A stored number that is not trained."""


class TokenRoutes(nnx.Variable):
    """Each token id's experts. They are held as floats, so that `jax.grad` accepts a whole model."""


class NextRouter(NamedTuple):
    """The next MoE block's way to its experts. The stream changes little in a block, so it can guess early."""

    norm: RMSNorm | None
    router: Any
    token_routes: nnx.Variable | None

    def guess(self, x: Float[Array, "tokens hidden"], context: Context) -> Int[Array, "tokens k"]:
        if self.token_routes is not None:
            return _routes_by_token(self.token_routes, context)
        return self.router(x if self.norm is None else self.norm(x), mask=context.real).ids


def _routes_by_token(table: nnx.Variable, context: Context) -> Int[Array, "tokens k"]:
    assert context.token_ids is not None
    return take(table[...], jnp.where(context.real, context.token_ids, -1), -1).astype(jnp.int32)


@dataclasses.dataclass
class BlockContext:
    """A block's inputs and outputs other than the residual stream. A module that wraps a block just passes it on."""

    tokens: Context
    state: State = dataclasses.field(default_factory=dict)
    routes: Int[Array, "tokens k"] | None = None
    chosen: Int[Array, "tokens top_k"] | None = None
    earlier: tuple[Array, ...] = ()
    aux: MoEAux | None = None


class Block(nnx.Module):
    """One decoder layer: any `ngrams`, then `attention` of any kind, then `moe` or a dense `mlp` or both.

    A part that the block lacks is None.
    """

    def __init__(self, config: ModelConfig, index: int, maker: WeightMaker, num_slots: int | None) -> None:
        self.runtime, self.residual_scale, self.stream_shape = maker.runtime, config.residual_scale, config.stream_shape
        has_mixer, has_mlp = config.mixer_of(index) is not None, index not in config.mixer_only_layers
        has_moe, by_token = has_mlp and index not in config.dense_layers, index in config.token_routed_layers
        has_both = has_moe and config.mlp_beside_experts

        def norm_if(is_there: bool) -> RMSNorm | None:
            return decoder_norm(config.hidden_size, config, maker) if is_there else None

        ngrams = config.ngrams_of(index)
        self.ngrams = NgramEmbedding(ngrams, config, maker) if ngrams else None
        self.attention_connection = make_connection(config, maker, index, is_first=True) if has_mixer else None
        self.attention_norm = input_norm(config, maker) if has_mixer else None
        self.attention = _make_mixer(config, index, maker)
        self.attention_post_norm = norm_if(has_mixer and config.post_norms)

        self.mlp_connection = make_connection(config, maker, index, is_first=not has_mixer) if has_mlp else None
        self.mlp_norm = input_norm(config, maker) if has_mlp else None
        is_dense = has_both or (has_mlp and not has_moe)
        self.mlp = MLP(config.hidden_size, config.dense_width, config.moe.activation, maker) if is_dense else None
        moe = dataclasses.replace(config.moe, selection_bias=False) if by_token else config.moe
        self.moe = MoE(moe, rngs=maker.rngs, runtime=maker.runtime, num_slots=num_slots) if has_moe else None
        table = (config.vocab_size, moe.top_k), (None, None)
        self.token_routes = maker.vector(*table, exact=True, holder=TokenRoutes, draw="routes") if by_token else None
        self.moe_norm, self.router_norm, self.dense_post_norm, self.moe_post_norm = (
            norm_if(has_both) for _ in range(4)
        )
        self.mlp_post_norm = norm_if(has_mlp and config.post_norms)
        self.scale = maker.vector((1,), (None,), fill=1, holder=Constant) if config.block_scales else None

    def __call__(
        self, x: Float[Array, "... hidden"], context: BlockContext | None = None
    ) -> Float[Array, "... hidden"]:
        """The residual stream after this block.

        Called alone, a block takes `[batch, length, hidden]`. In a model, it gets `[tokens, hidden]` and a `context`.
        Several residual streams have an axis of their own, before the last.
        """
        if context is None:
            return _alone(self, as_array("x", x))
        residual = Residual(x, chosen=context.chosen, earlier=context.earlier)
        residual, context.state, context.aux = self.step(residual, context.tokens, context.state, context.routes)
        context.chosen, context.earlier = residual.chosen, residual.earlier
        return residual.summed(self.residual_scale).stream

    def step(
        self,
        residual: Residual,
        context: Context,
        state: State,
        routes: Int[Array, "tokens k"] | None = None,
        following: NextRouter | None = None,
    ) -> tuple[Residual, State, MoEAux | None]:
        """The new residual, the layer's part of the cache updated with these tokens, and the MoE layer's routing.

        Args:
            routes: Expert ids to replay.
            following: With offloaded experts, it guesses which to read ahead.
        """
        aux = None
        if self.ngrams is not None:
            with jax.named_scope("ngrams"):
                residual = residual.summed(self.residual_scale)
                stream, state = self.ngrams(residual.stream, context, state)
                residual = residual._replace(stream=stream)
        if self.attention is not None:
            with jax.named_scope("attention"):
                _, normed, write = self._read(residual, self.attention_connection, self.attention_norm)
                update, state, chosen = self.attention(normed, context._replace(chosen=residual.chosen), state)
                residual = write(_through(self.attention_post_norm, update))._replace(chosen=chosen)
        if self.moe is not None or self.mlp is not None:
            with jax.named_scope("mlp" if self.moe is None else "moe"):
                residual, aux = self._feed_forward(residual, context, routes, following)
        if self.scale is not None:
            residual = residual.summed(self.residual_scale)
            residual = residual._replace(stream=(residual.stream * self.scale[...]).astype(residual.stream.dtype))
        return residual, state, aux

    def _read(
        self, residual: Residual, connection: Connection | None, norm: RMSNorm | None
    ) -> tuple[Array, Array, Write]:
        """A sublayer's input before its norm and after it, and the function that takes its output."""
        if connection is not None:
            x, write = connection(residual.summed(self.residual_scale))
            return x, _through(norm, x), write
        assert norm is not None
        if residual.update is None:
            x, normed = residual.stream, norm(residual.stream)
        else:
            x, normed = add_and_norm(
                residual.stream,
                residual.update,
                norm.scale,
                scale=self.residual_scale,
                eps=norm.eps,
                kernels=self.runtime.kernels,
                partition=self.runtime.partition,
            )
        return x, normed, lambda update: residual._replace(stream=x, update=update)

    def _feed_forward(
        self, residual: Residual, context: Context, routes: Array | None, following: NextRouter | None
    ) -> tuple[Residual, MoEAux | None]:
        x, normed, write = self._read(residual, self.mlp_connection, self.mlp_norm)
        dense, experts = None if self.mlp is None else self.mlp(normed), residual.experts
        if self.moe is None:
            return write(_through(self.mlp_post_norm, dense)), None

        for_router = None
        if self.moe_norm is not None and self.router_norm is not None:
            normed, for_router = self.moe_norm(x), self.router_norm(x) * x.shape[1] ** -0.5
        if routes is None and self.token_routes is not None:
            routes = _routes_by_token(self.token_routes, context)
        if experts is not None:
            assert isinstance(self.moe, OffloadedMoE)
            guess = following and functools.partial(following.guess, x, context)
            update, aux, experts = self.moe.through(experts, normed, context.real, routes, for_router, guess)
        else:
            if isinstance(context, Sequences) and context.noise:
                normed = context.noise.jittered(normed)
            given = {} if for_router is None else {"router_input": for_router}
            update, aux = self.moe(normed, mask=context.real, routed_experts=routes, return_aux=True, **given)
        if dense is not None:
            update = _through(self.dense_post_norm, dense) + _through(self.moe_post_norm, update)
        return write(_through(self.mlp_post_norm, update))._replace(experts=experts), aux

    def next_router(self) -> NextRouter:
        assert self.moe is not None
        return NextRouter(self.router_norm or self.mlp_norm, self.moe.router, self.token_routes)


def _through(norm: RMSNorm | None, x: Any) -> Array:
    return x if norm is None else norm(x)


@jax.jit
def _alone(block: Block, x: Array) -> Array:
    partition, shape = block.runtime.partition, block.stream_shape
    if x.shape[2:] != shape or not x.size:
        raise MoEJaxError(f"A block takes an array of shape [batch, length, {str(list(shape))[1:]}, not {x.shape}.")
    needs = {
        "attends to the keys that an earlier one chose": getattr(block.attention, "borrows_keys", False),
        "reads the tokens' ids": block.ngrams is not None or block.token_routes is not None,
        "attends to earlier blocks' streams": isinstance(
            block.attention_connection or block.mlp_connection, DepthAttention
        ),
    }
    if need := next((text for text, is_so in needs.items() if is_so), None):
        raise MoEJaxError(f"This block {need}, so it cannot be called alone.")

    def run(block: Block, x: Array) -> Array:
        padded = partition.pad_tokens(x.astype(block.runtime.dtype))
        real = (jnp.arange(len(padded)) < len(x)).repeat(x.shape[1])
        context = Sequences(jnp.arange(len(real)) % x.shape[1], real, jnp.zeros(padded.shape[:2], jnp.int32))
        return block(padded.reshape(-1, *shape), BlockContext(context)).reshape(padded.shape)[: len(x)]

    return partition.automatic(run, leading_spec(x, 2))(block, x)


def _make_mixer(config: ModelConfig, layer: int, maker: WeightMaker) -> Any:
    """A layer's attention (its mixer): a module that is called as `module(x, context, state)` for a `Mixed`."""
    match mixer := config.mixer_of(layer):
        case kinds.AttentionConfig():
            return Attention(mixer, config, config.window_of(layer), maker)
        case kinds.LatentAttentionConfig():
            return LatentAttention(mixer, config, maker)
        case kinds.CompressedAttentionConfig():
            return CompressedAttention(mixer, config, maker)
        case kinds.GatedDeltaConfig():
            return GatedDelta(mixer, config, maker)
        case kinds.KDAConfig():
            return KDA(mixer, config, maker)
        case kinds.Mamba2Config():
            return Mamba2(mixer, config, maker)


def block_in(layer: nnx.Module) -> Block | None:
    """The `Block` that a model's layer is or wraps, or None if a user's module has replaced it."""
    if isinstance(layer, Block):
        return layer
    return next((module for _, module in nnx.iter_modules(layer) if isinstance(module, Block)), None)


def moe_in(layer: nnx.Module) -> MoE | None:
    return None if (block := block_in(layer)) is None else block.moe
