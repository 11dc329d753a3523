"""`create`: a new model from a config's fields, initialised as transformers would."""

import hashlib
import json
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from moe_jax.checkpoint.copying import rows_of
from moe_jax.checkpoint.load import LoadOptions, make_runtime
from moe_jax.checkpoint.memory import check_gpu_room, check_room
from moe_jax.checkpoint.reading.ngrams import table_paths
from moe_jax.checkpoint.reading.source import Source, source_of_fields
from moe_jax.checkpoint.skeleton import Site, check_seed, draw_ngram_tables, place, random_routes, sites, skeleton
from moe_jax.checkpoint.spelling import check_spelling
from moe_jax.errors import MoEJaxError, check_choice
from moe_jax.models.decoder import Model, Origin
from moe_jax.models.families.family import noting_keys
from moe_jax.models.lora import is_added
from moe_jax.models.parts import with_parts
from moe_jax.moe.weights import for_each_expert
from moe_jax.sharding import Layout

_OPTIONS = ("activations", "kernels", "exchange", "moe_max_num_tokens", "num_slots", "replica_split")


def create(
    fields: Mapping[str, Any],
    *,
    parts: Mapping[str, Any] | None = None,
    seed: int = 0,
    layout: Layout | str | None = None,
    dtype: DTypeLike = "auto",
    param_dtype: DTypeLike | None = None,
    **options: Any,
) -> Model:
    """A model to train from scratch. Each weight is made in its shards, and its values do not depend on the layout.

    Args:
        fields: What a `config.json` holds. A missing key has its family's default, and an unknown one is refused.
            Matrices are drawn from a normal distribution of width `initializer_range`, and are never quantised.
        parts: What to add to the family: `residual`, `indexer`, `linear_attention`, `ngrams` or `experts`.
        dtype: The compute type. `auto` is the fields' own, or else float32.
        **options: `load`'s `activations`, `kernels`, `exchange`, `moe_max_num_tokens`, `num_slots` and `replica_split`.
    """
    check_seed(seed)
    for name in options:
        check_choice("option", name, _OPTIONS)
    text = as_json(fields) if parts is None else as_json(with_parts(json.loads(as_json(fields)), parts))
    with noting_keys() as read:
        source = source_of_fields(json.loads(text))
    check_spelling(json.loads(text), read)
    source.fields["torch_dtype"] = source.fields.get("torch_dtype") or "float32"
    loading = LoadOptions(layout=layout, dtype=dtype, param_dtype=param_dtype, **options)
    runtime = make_runtime(source, loading)
    model = skeleton(source.config, runtime, None, loading.num_slots)
    runtime.check_devices()
    check_room(model)
    check_gpu_room(place(model))
    for number, site in enumerate(sites(model)):
        site.variable.set_value(first_value(model, site, source, jax.random.fold_in(jax.random.key(seed), number)))
    draw_ngram_tables(model, seed, source.fields.number("initializer_range", default=0.02))
    describe(model, source, text, f"seed {seed}")
    return model


def describe(model: Model, source: Source, config_json: str, history: str, parent: Model | None = None) -> None:
    """Give a model that came from no checkpoint a config, tensor names and a digest.

    The digest covers `history`, a text of how the model was made, and the digest of any `parent`.
    """
    paths = [site.path for site in sites(model) if not site.path.startswith("vision.") and not is_added(site.path)]
    paths += [path for index, block in enumerate(model.layers) if block.ngrams for path in table_paths(index)]
    places = {path: source.family.new_place(path, source.config) for path in paths}
    starts = [
        f"{parent.origin and getattr(parent.origin, name)} " if parent else "" for name in ("digest", "sampled_digest")
    ]
    digest, sampled = (hashlib.sha256((config_json + start + history).encode()).hexdigest()[:12] for start in starts)
    model.origin = Origin(digest, sampled, places)
    model.config_json, model.model_type, model.folder = config_json, source.fields["model_type"], source.folder


def first_value(model: Model, site: Site, source: Source, key: jax.Array) -> jax.Array:
    """The initial value of a weight, as transformers would draw it. `site` must hold its shape and sharding."""
    like, metadata = site.variable.get_value(), site.variable.get_metadata()
    spread = 1.0 if site.path == "vision.positions" else source.fields.number("initializer_range", default=0.02)

    def made(fn: Callable[..., jax.Array], *args: object) -> jax.Array:
        make = jax.jit(fn, static_argnums=(0, 1), out_shardings=like.sharding)
        return jax.block_until_ready(make(like.shape, like.dtype, *args))

    if (draw := metadata.get("draw")) == "routes":
        return random_routes(site, key)
    if draw in ("log_rates", "step_biases"):
        return made(_log_rates if draw == "log_rates" else _step_biases, key)
    if "fill" in metadata and draw is None:
        return made(_constant, metadata["fill"])
    if site.path in ("embedding.weight", "head.weight"):
        padding = source.fields.get("pad_token_id") if site.path == "embedding.weight" else None
        return made(_table, key, spread, model.config.vocab_size, padding if type(padding) is int else -1)
    return made(_normal, key, spread, rows_of(model, site))


def as_json(fields: object) -> str:
    if not isinstance(fields, Mapping):
        raise MoEJaxError(f"create takes a config's fields as a dict, not a {type(fields).__name__}.")
    try:
        return json.dumps(dict(fields))
    except (TypeError, ValueError, RecursionError) as error:
        raise MoEJaxError(f"The fields must be what a config.json can hold: {error}.") from None


def _constant(shape: tuple[int, ...], dtype: jnp.dtype, value: float) -> jax.Array:
    return jnp.full(shape, value, dtype)


def _normal(
    shape: tuple[int, ...], dtype: jnp.dtype, key: jax.Array, spread: float, experts: np.ndarray | None = None
) -> jax.Array:
    each = shape if experts is None else shape[1:]
    return for_each_expert(lambda key: (spread * jax.random.normal(key, each)).astype(dtype), key, experts)


def _table(shape: tuple[int, ...], dtype: jnp.dtype, key: jax.Array, spread: float, size: int, pad: int) -> jax.Array:
    """A random embedding table, with zeros for the padding token and for the rows that were added for the layout."""
    row = jnp.arange(shape[0])[:, None]
    return jnp.where((row < size) & (row != pad), _normal(shape, dtype, key, spread), 0)


def _log_rates(shape: tuple[int, ...], dtype: jnp.dtype, key: jax.Array) -> jax.Array:
    return jnp.log(jax.random.uniform(key, shape, dtype, 0.01, 16))


def _step_biases(shape: tuple[int, ...], dtype: jnp.dtype, key: jax.Array) -> jax.Array:
    """Their softplus is from 0.001 to 0.1, evenly in its logarithm."""
    return jnp.log(jnp.expm1(jnp.exp(jax.random.uniform(key, shape, dtype, np.log(1e-3), np.log(0.1)))))
