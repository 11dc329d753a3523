"""The compiled programs behind a model's methods, which run whole sequences with no cache."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from moe_jax.errors import MoEJaxError
from moe_jax.kernels.pairing import take
from moe_jax.models.inputs import CallInputs
from moe_jax.models.mixers.context import Noise, Sequences
from moe_jax.models.stack import as_stream, embed, run_blocks, score
from moe_jax.moe.checks import nan_unless_flags
from moe_jax.moe.layer import ModelAux
from moe_jax.moe.weights import apply_changes, first_places, shared_again, with_changes
from moe_jax.sharding.partition import leading_spec

if TYPE_CHECKING:
    from moe_jax.models.decoder import Model

SCORED_AT_ONCE = 512  # Tokens on a rank.


def _log_probs(
    model: Model, x: Float[Array, "tokens hidden"], ids: Int[Array, "batch length"], temperature: Any
) -> Float[Array, "batch length"]:
    """The log-probability of each of `ids`, computed a few positions of every row at a time, so no token moves rank."""
    partition, (batch, length) = model.runtime.partition, ids.shape
    size = min(length, max(1, SCORED_AT_ONCE * partition.size("tokens") // batch))

    def cut(x: Array) -> Array:
        padded = jnp.pad(x.reshape(batch, length, -1), [(0, 0), (0, -length % size), (0, 0)])
        chunks = padded.reshape(batch, -1, size, padded.shape[2]).swapaxes(0, 1)
        return partition.constrain(chunks.reshape(len(chunks), batch * size, -1), None, "tokens")

    def one_chunk(chunk: tuple[Array, Array]) -> Array:
        logits = score(model, chunk[0]) / temperature
        return jnp.where(chunk[1] == jnp.arange(logits.shape[1]), logits, 0).sum(1) - jax.nn.logsumexp(logits, 1)

    # The gradient computes each chunk's logits again, unless they are the only ones.
    chunks = jax.lax.map(one_chunk if size == length else jax.checkpoint(one_chunk), (cut(x), cut(ids)))
    return chunks.reshape(-1, batch, size).swapaxes(0, 1).reshape(batch, -1)[:, :length]


type _Wanted = Literal["logits", "log_probs", "hidden"]


def forward(
    model: Model,
    inputs: CallInputs,
    wanted: _Wanted,
    return_aux: bool = False,
    remat: bool = False,
    temperature: Any = 1.0,
) -> Any:
    """Run the model for the `wanted` output. Changes to the state of a user's own modules are written back."""
    result, changes = _forward(model, inputs, wanted, return_aux, remat, first_places(model), temperature)
    apply_changes(model, changes)
    return result


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5))
def _forward(
    model: Model,
    inputs: CallInputs,
    wanted: _Wanted,
    return_aux: bool,
    remat: bool,
    sharing: tuple[int, ...],
    temperature: Any,
) -> Any:
    if len(model.layers) != model.config.num_layers:
        raise MoEJaxError("A model's layers may be wrapped or replaced, but none may be added or removed.")
    if return_aux and not model.moe_layer_ids:
        raise MoEJaxError(
            "return_aux has nothing to return: the model has no MoE layer, or is cut off before its first."
        )
    partition = model.runtime.partition
    batch, length = inputs.input_ids.shape

    def pack(x: Array) -> Array:
        padded = partition.pad_tokens(x)  # Whole sequences, so that each stays on one rank.
        return partition.constrain(padded.reshape(-1, *x.shape[2:]), "tokens")

    def unpack(x: Array) -> Array:
        return x.reshape(-1, length, *x.shape[1:])[:batch]

    @with_changes
    def run(model: Model, inputs: CallInputs) -> Any:
        model = shared_again(model, sharing)
        ids, real = inputs.input_ids.astype(jnp.int32), inputs.real
        positions = jnp.broadcast_to(jnp.arange(length), ids.shape) if inputs.positions is None else inputs.positions
        segments = jnp.zeros_like(ids) if inputs.segment_ids is None else inputs.segment_ids
        context = Sequences(pack(positions), pack(real), partition.pad_tokens(segments))
        if inputs.inputs_embeds is None:
            x = embed(model, pack(ids), context.real)
        else:
            x = as_stream(model, pack(inputs.inputs_embeds), context.real)
        is_text = real
        if inputs.image_rows is not None and model.config.vision:
            is_text = real & (ids != model.config.vision.image_token_id)
            x = _with_images(x, pack(real & ~is_text), inputs.image_rows)

        routes = None if inputs.routed_experts is None else pack(inputs.routed_experts)
        places, streams = [(context, 0)] * len(model.layers), [x]
        if inputs.noise_key is not None and model.config.has_noise:
            keys = inputs.noise_key if inputs.noise_key.ndim else jax.random.split(inputs.noise_key, batch)
            seeds = pack(jax.vmap(lambda key: jax.random.bits(key, (length, len(places), 2)))(keys))
            rates = model.config.router_jitter, model.config.attention_dropout
            places = [(context._replace(noise=Noise(own[:, 0], own[:, 1], *rates)), 0) for own in seeds.swapaxes(0, 1)]
        keep = streams.append if wanted == "hidden" else None
        x, _, auxes = run_blocks(model, x, places, [None], routes, remat=remat, keep=keep)
        if wanted == "hidden":
            return nan_unless_flags(jnp.stack([unpack(stream) for stream in streams]), inputs.attention_mask)
        if wanted == "log_probs":
            follows = is_text[:, 1:] & real[:, :-1] & (segments[:, 1:] == segments[:, :-1])
            nexts = partition.pad_tokens(jnp.pad(jnp.where(follows, ids[:, 1:], 0), [(0, 0), (0, 1)]))
            result = jnp.where(follows, _log_probs(model, x, nexts, temperature)[:batch, :-1], 0)
        else:
            result = unpack(score(model, x))
        result = nan_unless_flags(result, inputs.attention_mask)
        if not return_aux:
            return result
        by_token = jax.tree.map(lambda *layers: unpack(jnp.stack(layers, 1)), *(aux[:4] for aux in auxes))
        totals = jax.tree.map(lambda *layers: jnp.stack(layers), *(aux[4:] for aux in auxes))
        return result, ModelAux(*by_token, *totals)

    spec = leading_spec(inputs.input_ids, 2)
    specs = (spec, ModelAux._make([spec] * 4 + [partition.spec()] * 2)) if return_aux else spec
    return partition.automatic(run, (jax.P(None, *spec) if wanted == "hidden" else specs, jax.P()))(model, inputs)


@jax.jit
def unembed(model: Model, x: Array) -> Array:
    partition = model.runtime.partition

    def run(model: Model, x: Array) -> Array:
        rows = x.reshape(-1, x.shape[-1]).astype(model.runtime.dtype)
        return score(model, partition.pad_tokens(rows))[: len(rows)].reshape(*x.shape[:-1], model.config.vocab_size)

    return partition.automatic(run, leading_spec(x, x.ndim - 1))(model, x)


def _with_images(x: Float[Array, "tokens hidden"], is_image: Bool[Array, " tokens"], rows: Array) -> Array:
    """`x`, with `rows` in place of the image tokens. A wrong count gives NaN, since traced ids cannot raise."""
    x = jnp.where(is_image[:, None], take(rows, jnp.cumsum(is_image) - 1).astype(x.dtype), x)
    return jnp.where(is_image.sum() == len(rows), x, jnp.nan)
