"""`Model`, the one decoder that every family configures, its calls, and a packed batch's way through its blocks."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from moe_jax.errors import MoEJaxError, check_choice, check_positive
from moe_jax.kernels.pairing import take
from moe_jax.models.block import Block, NextRouter, block_in
from moe_jax.models.config import ModelConfig
from moe_jax.models.inputs import ARRAY_NAMES, CallInputs, checked_inputs
from moe_jax.models.layers import TokenTable
from moe_jax.models.mixers.context import Context, Noise, Sequences
from moe_jax.models.mixers.state import State, pages_in
from moe_jax.models.residual import Residual, input_norm, make_connection
from moe_jax.models.scoring import Logits, sum_over_vocabulary
from moe_jax.models.stack import Layer, rerun_layers, run_layer
from moe_jax.models.vision import Vision
from moe_jax.moe.checks import as_array, nan_unless_flags
from moe_jax.moe.layer import ModelAux, MoEAux
from moe_jax.moe.offload import ExpertCache
from moe_jax.moe.routing import Router
from moe_jax.moe.runtime import Runtime
from moe_jax.moe.weights import WeightMaker, apply_changes, first_places, shared_again, summary, with_changes
from moe_jax.sharding import Layout
from moe_jax.sharding.partition import leading_spec


@dataclasses.dataclass(frozen=True)
class Origin:
    """The identity of the checkpoint that a model's weights came from, and where it kept each of them.

    Attributes:
        digest: A hash of the tensors that were read.
        sampled_digest: A hash of their first bytes, which training checkpoints store as `base`.
        places: For each weight's path, the family's `Stored` that this checkpoint uses.
        hub_id: The checkpoint's id, if it came from the hub.
    """

    digest: str
    sampled_digest: str
    places: Mapping[str, Any] = dataclasses.field(compare=False, repr=False)
    hub_id: str | None = None


class Model(nnx.Module):
    """A causal language model. `moe_jax.load` and `moe_jax.create` make one.

    Attributes:
        config: The architecture and its sizes.
        layers: The blocks. `layers[i].moe` is an `MoE` for each `i` in `moe_layer_ids`. Any module that is called as
            `module(x, context)` may take a block's place.
        head_connection: With several residual streams, what makes one of them for the head.
        vision: Its vision tower, if it has one.
        unroll: Whether a call with `remat` compiles every block. If not, like blocks share one loop, which compiles far
            sooner, but copies each block's weights as it comes to it. None, the default, unrolls only on a CPU.
        folder: Where it was loaded from, and where `LLM` finds its tokenizer.
        config_json: The text of its `config.json`, if that is not the one in `folder`.
        model_type: Its family's name.
        lora: The rank, alpha and targets of its adapters, if it has any.
    """

    def __init__(self, config: ModelConfig, runtime: Runtime, rngs: nnx.Rngs, num_slots: int | None = None) -> None:
        maker = WeightMaker(runtime, rngs)
        self.config, self.runtime, tied = config, runtime, config.tie_embeddings
        self.embedding = TokenTable(config.vocab_size, config.hidden_size, maker, is_head=tied)
        self.layers = nnx.List([Block(config, i, maker, num_slots) for i in range(config.num_layers)])
        self.head_connection = make_connection(config, maker, None, is_first=False)
        self.norm = input_norm(config, maker)
        self.head = None if tied else TokenTable(config.vocab_size, config.hidden_size, maker, is_head=True)
        self.vision = None if config.vision is None else Vision(config.vision, config.hidden_size, maker)
        self.unroll: bool | None = None
        self.folder: Path | None = None
        self.config_json: str | None = None
        self.origin: Origin | None = None
        self.model_type: str | None = None
        self.lora: tuple[int, float, tuple[str, ...]] | None = None

    @property
    def layout(self) -> Layout:
        return self.runtime.layout

    @property
    def moe_layer_ids(self) -> tuple[int, ...]:
        return self.config.moe_layer_ids

    def __call__(
        self,
        input_ids: Int[ArrayLike, "batch length"] | None = None,
        *,
        attention_mask: ArrayLike | None = None,
        positions: Int[ArrayLike, "batch length"] | None = None,
        segment_ids: Int[ArrayLike, "batch length"] | None = None,
        routed_experts: Int[ArrayLike, "batch length moe_layers k"] | None = None,
        inputs_embeds: Float[ArrayLike, "batch length hidden"] | None = None,
        pixel_values: Float[ArrayLike, "patches 3 side side"] | None = None,
        image_grid_thw: Int[ArrayLike, "images 3"] | None = None,
        return_aux: bool = False,
        remat: bool = False,
        noise_key: Array | None = None,
    ) -> Any:
        """Float32 logits `[batch, length, vocab]`, with no cache. Differentiable.

        Args:
            attention_mask: Zero for padding, on either side. Padding is not attended to, routed or counted.
            positions: For the rotary embedding. 0, 1, 2, ... by default.
            segment_ids: For packed sequences: a token attends only to its own segment. -1 marks padding too.
            routed_experts: Expert ids to replay, as in `aux.ids`.
            inputs_embeds: In place of the table's rows for `input_ids`. A family's embedding scale still applies.
            pixel_values: The images' patches, as transformers' processor gives them. The rows that they make replace
                the image tokens in `input_ids`, in order.
            image_grid_thw: For each image, 1 and its rows and columns of patches.
            return_aux: Also return a `MoEAux` over the MoE layers: `ids` is `[batch, length, moe_layers, k]`, and
                `counts` is `[moe_layers, experts]`.
            remat: For the gradient, keep only each block's input, and compute the rest again.
            noise_key: For training: apply the config's `router_jitter_noise` and `attention_dropout` with this random
                key, or with one for each row.
        """
        given = input_ids, attention_mask, positions, segment_ids, routed_experts, inputs_embeds
        inputs = self._checked(given, pixel_values, image_grid_thw, noise_key)
        return _forward(self, inputs, "logits", return_aux, remat)

    def log_probs(
        self,
        input_ids: Int[ArrayLike, "batch length"],
        *,
        attention_mask: ArrayLike | None = None,
        positions: Int[ArrayLike, "batch length"] | None = None,
        segment_ids: Int[ArrayLike, "batch length"] | None = None,
        routed_experts: Int[ArrayLike, "batch length moe_layers k"] | None = None,
        inputs_embeds: Float[ArrayLike, "batch length hidden"] | None = None,
        pixel_values: Float[ArrayLike, "patches 3 side side"] | None = None,
        image_grid_thw: Int[ArrayLike, "images 3"] | None = None,
        return_aux: bool = False,
        remat: bool = False,
        noise_key: Array | None = None,
        temperature: float = 1.0,
    ) -> Any:
        """Each next token's log-probability, `[batch, length - 1]`, without ever holding all the logits.

        It is zero where either token is padding, where the two are in different segments, and for an image's tokens.
        The logits are divided by `temperature` first, as a sampler divides them. The other arguments are a call's.
        """
        given = input_ids, attention_mask, positions, segment_ids, routed_experts, inputs_embeds
        inputs = self._checked(given, pixel_values, image_grid_thw, noise_key)
        if not isinstance(temperature, jax.Array):
            check_positive("temperature", temperature)
        return _forward(self, inputs, "log_probs", return_aux, remat, temperature)

    def hidden_states(self, input_ids: Int[ArrayLike, "batch length"] | None = None, **inputs: Any) -> Array:
        """`[layers + 1, batch, length, hidden]`: the embeddings, and then each block's output, with no final norm.

        Several residual streams are made one, as they are for the head.

        Args:
            **inputs: A call's other arrays, such as `attention_mask`.
        """
        for name in inputs:
            check_choice("argument", name, (*ARRAY_NAMES[1:], "pixel_values", "image_grid_thw"))
        given = input_ids, *map(inputs.get, ARRAY_NAMES[1:])
        images = inputs.get("pixel_values"), inputs.get("image_grid_thw")
        return _forward(self, self._checked(given, *images, None), "hidden")

    def unembed(self, hidden: Float[ArrayLike, "... hidden"]) -> Float[Array, "... vocab"]:
        """Logits, through the final norm and the head. From an earlier block's output, they are the logit lens."""
        if (x := as_array("hidden", hidden)).shape[-1:] != (self.config.hidden_size,):
            raise MoEJaxError(f"hidden has shape {x.shape}, but its last axis must be {self.config.hidden_size} long.")
        return _unembed(self, x)

    def __repr__(self) -> str:
        config, moe = self.config, self.config.moe
        return summary(
            self,
            model_type=self.model_type,
            layers=f"{config.num_layers} ({len(self.moe_layer_ids)} with experts), {config.hidden_size} wide",
            experts=f"{moe.top_k} of {moe.num_experts}, {moe.intermediate_size} wide" if self.moe_layer_ids else None,
            layout=self.layout,
            dtype=self.runtime.dtype,
            lora=self.lora,
        )

    __str__ = __repr__

    def _checked(self, given: tuple, *others: Any) -> CallInputs:
        return checked_inputs(self.config, self.vision, given, *others, built_in_routers=has_built_in_routers(self))


def has_built_in_routers(model: Model) -> bool:
    return all(type(block.moe.router) is Router for block in map(block_in, model.layers) if block and block.moe)


def deferred_logits(
    model: Model, input_ids: Int[ArrayLike, "batch length"], *, remat: bool = False, **inputs: Any
) -> tuple[Logits, ModelAux | None]:
    """A call that stops before the head, for `sum_over_vocabulary`. The aux is None if the model has no MoE layer.

    Args:
        **inputs: A call's other arrays, such as `segment_ids` and `noise_key`.
    """
    given, has_aux = (input_ids, *map(inputs.get, ARRAY_NAMES[1:])), bool(model.moe_layer_ids)
    result = _forward(model, model._checked(given, None, None, inputs.get("noise_key")), "normed", has_aux, remat)
    normed, aux = result if has_aux else (result, None)
    return logits_of(model, normed), aux


type _Wanted = Literal["logits", "log_probs", "hidden", "normed"]


def _forward(
    model: Model, inputs: CallInputs, wanted: _Wanted, aux: bool = False, remat: bool = False, temperature: Any = 1.0
) -> Any:
    """Run the model for the `wanted` output. Changes to the state of a user's own modules are written back."""
    result, changes = _run(model, inputs, temperature, wanted, aux, remat, first_places(model))
    apply_changes(model, changes)
    return result


@functools.partial(jax.jit, static_argnums=(3, 4, 5, 6))
def _run(
    model: Model, inputs: CallInputs, temperature: Any, wanted: _Wanted, return_aux: bool, remat: bool, sharing: tuple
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
        token_ids = pack(ids) if model.config.reads_token_ids else None
        context = Sequences(pack(positions), pack(real), partition.pad_tokens(segments), token_ids=token_ids)
        if inputs.inputs_embeds is None:
            x = embed(model, pack(ids), context.real)
        else:
            x = as_stream(model, pack(inputs.inputs_embeds), context.real)
        is_text = real
        if inputs.image_rows is not None and model.config.vision:
            is_text = real & (ids != model.config.vision.image_token_id)
            x = _with_images(x, pack(real & ~is_text), inputs.image_rows)

        routes = None if inputs.routed_experts is None else pack(inputs.routed_experts)
        places, streams = [Place(context)] * len(model.layers), [x]
        if inputs.noise_key is not None and model.config.has_noise:
            keys = inputs.noise_key if inputs.noise_key.ndim else jax.random.split(inputs.noise_key, batch)
            seeds = pack(jax.vmap(lambda key: jax.random.bits(key, (length, len(places), 2)))(keys))
            rates = model.config.router_jitter, model.config.attention_dropout
            noises = (Noise(own[:, 0], own[:, 1], *rates) for own in seeds.swapaxes(0, 1))
            places = [Place(context._replace(noise=noise)) for noise in noises]
        keep = streams.append if wanted == "hidden" else None
        residual, _, auxes = run_blocks(model, x, places, [], routes, remat=remat, keep=keep)
        x = for_head(model, residual)
        if wanted == "hidden":
            return nan_unless_flags(jnp.stack([unpack(stream) for stream in streams]), inputs.attention_mask)
        if wanted == "log_probs":
            follows = is_text[:, 1:] & real[:, :-1] & (segments[:, 1:] == segments[:, :-1])
            logits, nexts = logits_of(model, unpack(final_norm(model, x))), jnp.roll(ids, -1, 1)
            result = sum_over_vocabulary(_log_prob_of, [logits], nexts, temperature=temperature)
            result = jnp.where(follows, result[:, :-1], 0)
        elif wanted == "normed":
            result = unpack(final_norm(model, x))
        else:
            result = unpack(score(model, x))
        result = nan_unless_flags(result, inputs.attention_mask)
        if not return_aux:
            return result
        aux = ModelAux.of(auxes)
        return result, ModelAux._make([*jax.tree.map(unpack, aux[:4]), *aux[4:]])

    spec = leading_spec(inputs.input_ids, 2)
    specs = (spec, ModelAux._make([spec] * 4 + [partition.spec()] * 2)) if return_aux else spec
    return partition.automatic(run, (jax.P(None, *spec) if wanted == "hidden" else specs, jax.P()))(model, inputs)


def _log_prob_of(vocabulary: Int[Array, " vocab"], log_probs: Array, ids: Int[Array, " tokens"]) -> Array:
    return jnp.where(ids[:, None] == vocabulary, log_probs, 0)


@jax.jit
def _unembed(model: Model, x: Array) -> Array:
    partition = model.runtime.partition

    def run(model: Model, x: Array) -> Array:
        rows = x.reshape(-1, x.shape[-1]).astype(model.runtime.dtype)
        return score(model, partition.pad_tokens(rows))[: len(rows)].reshape(*x.shape[:-1], model.config.vocab_size)

    return partition.automatic(run, leading_spec(x, x.ndim - 1))(model, x)


def _with_images(x: Float[Array, "tokens hidden"], is_image: Bool[Array, " tokens"], rows: Array) -> Array:
    """`x`, with `rows` in place of the image tokens. A wrong count gives NaN, since traced ids cannot raise."""
    x = jnp.where(is_image[:, None], take(rows, jnp.cumsum(is_image) - 1).astype(x.dtype), x)
    return jnp.where(is_image.sum() == len(rows), x, jnp.nan)


def embed(model: Model, ids: Int[Array, " tokens"], real: Bool[Array, " tokens"]) -> Float[Array, "tokens hidden"]:
    return as_stream(model, model.embedding.embed(jnp.where(real, ids, 0)), real)


def as_stream(model: Model, rows: Float[Array, "tokens hidden"], real: Bool[Array, " tokens"]) -> Array:
    """The first block's input, from embeddings."""
    x = rows.astype(jnp.float32) * model.config.embedding_scale
    return jnp.where(real[:, None], x, 0).astype(model.runtime.dtype)  # The native kernels skip rows of zeros.


class Place(NamedTuple):
    """A layer's context, and which of the cache's buffers have its pages and its `SequenceState`, if any do."""

    context: Context
    pages: int | None = None
    arrays: int | None = None

    def state_in(self, cache: Sequence[Any]) -> State:
        fields = {} if self.pages is None else cache[self.pages]._asdict()
        fields |= {} if self.arrays is None else cache[self.arrays]
        return {name: array for name, array in fields.items() if array is not None}

    def store(self, state: State, cache: list[Any]) -> None:
        if self.pages is not None:
            cache[self.pages] = pages_in(state)
        if self.arrays is not None:
            cache[self.arrays] = {name: state[name] for name in cache[self.arrays]}


def as_residual(config: ModelConfig, x: Float[Array, "tokens hidden"]) -> Residual:
    """Each residual stream starts as the embeddings."""
    several = len(config.stream_shape) > 1
    return Residual(jnp.broadcast_to(x[:, None], (len(x), *config.stream_shape)) if several else x)


def for_head(model: Model, residual: Residual) -> Float[Array, "tokens hidden"]:
    """What the head reads of the residual stream, before the final norm."""
    residual = residual.summed(model.config.residual_scale)
    return residual.stream if model.head_connection is None else model.head_connection.read(residual)


def for_draft_layer(model: Model, residual: Residual) -> Float[Array, "tokens ... hidden"]:
    """The hidden state that a `DraftLayer` takes, from the last block's residual."""
    if model.config.drafts_from_streams:
        return residual.summed(model.config.residual_scale).stream
    return final_norm(model, for_head(model, residual))


def run_blocks(
    model: Model,
    x: Float[Array, "tokens hidden"],
    places: Sequence[Place],
    cache: Sequence[Any],
    routes: Int[Array, "tokens moe_layers k"] | None = None,
    *,
    remat: bool = False,
    keep: Callable[[Array], None] | None = None,
) -> tuple[Residual, list[Any], list[MoEAux]]:
    """A packed batch's embeddings through every block: the last residual, the new cache, and each MoE layer's routing.

    `keep` is given each block's output. If the model's experts are offloaded, the cache ends with their `ExpertCache`.
    `remat` is for a call with no cache and no `keep`.
    """
    config, cache, residual = model.config, list(cache), as_residual(model.config, x)
    replayed = {} if routes is None else dict(zip(config.moe_layer_ids, jnp.unstack(routes, axis=1), strict=True))
    each = enumerate(zip(model.layers, places, strict=True))
    layers = [Layer(module, place.context, replayed.get(index)) for index, (module, place) in each]
    if remat:
        unroll = model.runtime.kernels.on_cpu if model.unroll is None else model.unroll
        residual, auxes = rerun_layers(layers, residual, unroll=unroll)
    else:
        auxes, following = [], {}
        if config.residual is None and not config.block_scales:
            # An update of zeros gives the first block the same input structure as the others, so they share one trace.
            residual = residual._replace(update=jnp.zeros_like(x))
        if cache and isinstance(cache[-1], ExpertCache):
            residual, following = residual._replace(experts=cache.pop()), _next_routers(model)
        for index, (layer, place) in enumerate(zip(layers, places, strict=True)):
            given = place.state_in(cache), config.residual_scale, following.get(index)
            residual, state, aux = run_layer(layer, residual, *given)
            place.store(state, cache)
            auxes.append(aux)
            if keep:
                keep(for_head(model, residual))
    routed = [auxes[index] or _nothing_routed(model, len(x)) for index in config.moe_layer_ids]
    return residual, cache if residual.experts is None else [*cache, residual.experts], routed


def _next_routers(model: Model) -> dict[int, NextRouter]:
    routers = [block.next_router() for block in model.layers if block.moe]
    return dict(zip(model.moe_layer_ids, routers[1:], strict=False))


def score(model: Model, x: Float[Array, "tokens hidden"]) -> Float[Array, "tokens vocab"]:
    """Logits, from the last block's output."""
    return score_normed(model, final_norm(model, x))


def final_norm(model: Model, x: Float[Array, "tokens hidden"]) -> Float[Array, "tokens hidden"]:
    return x if model.norm is None else model.norm(x)


def logits_of(model: Model, normed: Float[Array, "... hidden"]) -> Logits:
    head = model.embedding if model.head is None else model.head
    return Logits(head, normed, model.config.logit_scale, model.config.logit_cap)


def score_normed(model: Model, x: Float[Array, "tokens hidden"]) -> Float[Array, "tokens vocab"]:
    return logits_of(model, x).computed()[:, : model.embedding.size]


def _nothing_routed(model: Model, tokens: int) -> MoEAux:
    """An empty `MoEAux`, for an MoE layer that a user's module has left out."""
    moe = model.config.moe
    scores, counts = jnp.zeros((tokens, moe.num_experts)), jnp.zeros(moe.num_experts, jnp.int32)
    ids = jnp.full((tokens, moe.top_k), -1, jnp.int32)
    return MoEAux(ids, jnp.zeros(ids.shape), scores, scores, counts, jnp.zeros(model.runtime.layout.ep, jnp.int32))
