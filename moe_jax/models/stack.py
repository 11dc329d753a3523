"""`BlockStack`, the decoder's weights, and a packed batch's way through them: embedding, blocks and logits."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Bool, Float, Int

from moe_jax.errors import MoEJaxError
from moe_jax.models.block import Block, BlockContext, Residual
from moe_jax.models.config import ModelConfig
from moe_jax.models.layers import TokenTable, decoder_norm
from moe_jax.models.mixers.context import Context
from moe_jax.moe.layer import MoEAux
from moe_jax.moe.weights import WeightMaker, apply_changes, with_changes


class BlockStack(nnx.Module):
    """The decoder's modules, in the order that a token meets them. `Model` adds the methods that users call."""

    def __init__(self, config: ModelConfig, maker: WeightMaker, num_slots: int | None) -> None:
        self.config, self.runtime, tied = config, maker.runtime, config.tie_embeddings
        self.embedding = TokenTable(config.vocab_size, config.hidden_size, maker, is_head=tied)
        self.layers = nnx.List([Block(config, i, maker, num_slots) for i in range(config.num_layers)])
        self.norm = decoder_norm(config.hidden_size, config, maker)
        self.head = None if tied else TokenTable(config.vocab_size, config.hidden_size, maker, is_head=True)


def embed(model: BlockStack, ids: Int[Array, " tokens"], real: Bool[Array, " tokens"]) -> Float[Array, "tokens hidden"]:
    return as_stream(model, model.embedding.embed(jnp.where(real, ids, 0)), real)


def as_stream(model: BlockStack, rows: Float[Array, "tokens hidden"], real: Bool[Array, " tokens"]) -> Array:
    """The first block's input, from embeddings."""
    x = rows.astype(jnp.float32) * model.config.embedding_scale
    return jnp.where(real[:, None], x, 0).astype(model.runtime.dtype)  # The native kernels skip rows of zeros.


def run_blocks(
    model: BlockStack,
    x: Float[Array, "tokens hidden"],
    places: Sequence[tuple[Context, int]],
    cache: Sequence[Any],
    routes: Int[Array, "tokens moe_layers k"] | None = None,
    *,
    remat: bool = False,
    keep: Callable[[Array], None] | None = None,
) -> tuple[Float[Array, "tokens hidden"], list[Any], list[MoEAux]]:
    """A packed batch's embeddings through every block: its hidden states, the new cache, and each MoE layer's routing.

    `places` has each block's context, and which of the cache's buffers it uses. `keep` is given each block's output.
    """
    # An update of zeros gives the first block the same input structure as the others, so they share one trace.
    run, residual = (_rerun_block, Residual(x)) if remat else (_run_block, Residual(x, jnp.zeros_like(x)))
    cache, auxes = list(cache), list[MoEAux]()
    scale, moe_layers = model.config.residual_scale, set(model.config.moe_layer_ids)
    for index, (layer, (context, buffer)) in enumerate(zip(model.layers, places, strict=True)):
        replayed = routes[:, len(auxes)] if routes is not None and index in moe_layers else None
        if type(layer) is Block:
            (residual, cache[buffer], aux), changes = run(layer, residual, context, cache[buffer], replayed)
        else:
            run_own = jax.checkpoint(_run_callers_module) if remat else _run_callers_module
            summed = Residual(residual.total(scale), chosen=residual.chosen)
            (residual, cache[buffer], aux), changes = run_own(layer, summed, context, cache[buffer], replayed)
        apply_changes(layer, changes)
        if index in moe_layers:
            auxes.append(aux or _nothing_routed(model, len(x)))
        if keep:
            keep(residual.total(scale))
    return residual.total(scale), cache, auxes


def score(model: BlockStack, x: Float[Array, "tokens hidden"]) -> Float[Array, "tokens vocab"]:
    """Logits, from the last block's output."""
    return score_normed(model, model.norm(x))


@jax.named_scope("head")
def score_normed(model: BlockStack, x: Float[Array, "tokens hidden"]) -> Float[Array, "tokens vocab"]:
    head = model.embedding if model.head is None else model.head
    return head(x, jnp.float32)[:, : head.size] * model.config.logit_scale


@jax.jit  # Blocks of one kind have one tree structure, so they are traced once.
@with_changes
def _run_block(block: Block, residual: Residual, *args: Any) -> tuple[Residual, Any, MoEAux | None]:
    return block.step(residual, *args)


@jax.custom_jvp
def _finish_gradients_together(inputs: Any) -> Any:
    """The identity. In the backward pass, no gradient of `inputs` is used until all of them have been computed.

    Otherwise XLA puts off the weights' gradients to the end of the step, and holds every block's activations for them.
    """
    return inputs


@functools.partial(_finish_gradients_together.defjvp, symbolic_zeros=True)
def _barrier_on_tangents(primals: tuple[Any], tangents: tuple[Any]) -> tuple[Any, Any]:
    """A frozen weight's tangent stays a symbolic zero, so that its gradient is never computed."""
    leaves, structure = jax.tree.flatten(tangents[0])
    held = iter(lax.optimization_barrier([leaf for leaf in leaves if not isinstance(leaf, SymbolicZero)]))
    leaves = [leaf if isinstance(leaf, SymbolicZero) else next(held) for leaf in leaves]
    return primals[0], jax.tree.unflatten(structure, leaves)


@jax.checkpoint
def _rerun_block(block: Block, residual: Residual, *args: Any) -> tuple[tuple[Residual, Any, MoEAux | None], Any]:
    """Run a block under remat. Its last update is added here, so that one array is saved for each block, not two."""
    block, residual = _finish_gradients_together((block, residual))
    (residual, state, aux), changes = _run_block(block, residual, *args)
    return (Residual(residual.total(block.residual_scale), chosen=residual.chosen), state, aux), changes


@with_changes
def _run_callers_module(
    module: Any, residual: Residual, context: Context, state: Any, routes: Array | None
) -> tuple[Residual, Any, MoEAux | None]:
    """Run a user's module in a block's place. `residual` must have no pending update."""
    given = BlockContext(context, state, routes, residual.chosen)
    x = module(residual.stream, given)
    if getattr(x, "shape", None) != residual.stream.shape:
        raise MoEJaxError(f"A {type(module).__name__} in a block's place must return an array of its input's shape.")
    return Residual(x.astype(residual.stream.dtype), chosen=given.chosen), given.state, given.aux


def _nothing_routed(model: BlockStack, tokens: int) -> MoEAux:
    """An empty `MoEAux`, for an MoE layer that a user's module has left out."""
    moe = model.config.moe
    scores, counts = jnp.zeros((tokens, moe.num_experts)), jnp.zeros(moe.num_experts, jnp.int32)
    ids = jnp.full((tokens, moe.top_k), -1, jnp.int32)
    return MoEAux(ids, jnp.zeros(ids.shape), scores, scores, counts, jnp.zeros(model.runtime.layout.ep, jnp.int32))
